"""Writing CSV files, and users' text in them."""

import csv
from collections.abc import Iterable

from .storage import PathLike, replacing


def write_csv(path: PathLike, rows: Iterable[Iterable[object]]) -> None:
    with replacing(path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(map(inert, row) for row in rows)


def inert(cell: object) -> object:
    """A spreadsheet would run a cell that looks like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
