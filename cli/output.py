"""Results go to stdout, as text or as one JSON object. All else goes to stderr."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import typer


def say(text: str) -> None:
    typer.echo(printable(text), err=True)


def printable(text: str) -> str:
    """Names come from files and servers, and must not steer the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "?", text)


def result(fields: Mapping[str, Any], as_json: bool, text: str | None = None) -> None:
    if as_json:
        # JSON has no NaN or infinity.
        typer.echo(json.dumps(json.loads(json.dumps(fields, default=str), parse_constant=lambda _: None)))
    else:
        typer.echo(printable(table(fields) if text is None else text))


def table(fields: Mapping[str, Any]) -> str:
    width = max(map(len, fields))
    return "\n".join(f"{name.replace('_', ' '):{width}}  {_shown(value)}" for name, value in fields.items())


def columns(rows: Sequence[Sequence[Any]]) -> str:
    cells = [[f"{cell:,}" if isinstance(cell, int) else str(cell) or "-" for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligns = [">" if any(isinstance(cell, int) for cell in column) else "<" for column in zip(*rows, strict=True)]
    lines = ["  ".join(f"{c:{a}{w}}" for c, a, w in zip(row, aligns, widths, strict=True)) for row in cells]
    return "\n".join(line.rstrip() for line in lines)


def _shown(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return {None: "-", True: "yes", False: "no"}[value]
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= abs(value) < math.inf else f"{value:.4g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def require_writable(path: Path, force: bool, inputs: Iterable[str | Path | None]) -> None:
    """Before any work is done, and paid for."""
    from ..protos.errors import BadFile

    if path.is_dir() or not path.parent.is_dir():
        raise BadFile(f"cannot write {path}: " + ("it is a folder" if path.is_dir() else "its folder does not exist"))
    if path.exists() and any(given and Path(given).exists() and path.samefile(given) for given in inputs):
        raise BadFile(f"{path} would be written, but it is one of this command's inputs; choose another --out")
    if path.exists() and not force:
        raise BadFile(f"{path} exists; choose another name, or add --force to replace it")
