"""Numbers as people write them in a table: 1.5, 1,5, 1 234,5 and −1.5."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain

import numpy as np

from ...protos.errors import BadFile
from .options import option
from .rows import Array

_SPELLINGS = str.maketrans({"−": "-", "\u00a0": " ", "\u202f": " ", "\u2009": " ", "'": " ", "’": " "})
_LIKE_A_NUMBER = re.compile(r"[+-]?(\d[\d., ]*|[.,]\d+)([eE][+-]?\d+)?")
# 1.234 is a little over one in London, and over a thousand in Berlin.
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_OTHER = {".": ",", ",": "."}
_NUMBER = {
    mark: re.compile(rf"[+-]?(\d*|[1-9]\d{{0,2}}([{other} ]\d{{3}})+)([{mark}]\d*)?([eE][+-]?\d+)?")
    for mark, other in _OTHER.items()
}
_TRUTH = {"true": 1.0, "false": 0.0}


def is_number(cell: str) -> bool:
    cell = _plain(cell)
    return bool(_LIKE_A_NUMBER.fullmatch(cell)) or cell.casefold() in _TRUTH


class Numbers:
    """Reads the cells of one file, which has one decimal mark: the option's, or the first that is beyond doubt."""

    def __init__(self, decimal: str | None, delimiter: str) -> None:
        self._mark, self._told, self._delimiter = decimal, decimal is not None, delimiter

    def _learn(self, rows: Sequence[Sequence[str]]) -> None:
        for cell in map(_plain, chain.from_iterable(rows)):
            marks = re.findall("[.,]", cell)
            # Where commas part the cells, a point is a decimal point.
            doubtful = _EITHER.fullmatch(cell) and not (marks == ["."] and self._delimiter == ",")
            if marks and not doubtful and marks.count(marks[-1]) == 1 and _NUMBER[marks[-1]].fullmatch(cell):
                self._mark = marks[-1]
                return

    def __call__(self, rows: Sequence[Sequence[str]], where: Callable[[int, int], str]) -> Array:
        """float64 [rows, columns]; `where` names a cell by its row and column."""
        text = "\n".join(map(";".join, rows))
        if self._mark is None and any(mark in text for mark in _OTHER):
            self._learn(rows)
        # NumPy's parser is many times faster, but only the careful way below knows what else a point may be.
        if text.strip() and (self._mark == "." or "." not in text):
            with suppress(ValueError):
                lines = (text.replace(",", ".") if self._mark == "," else text).split("\n")
                # Until a mark turns up, the numbers are whole, and those parse faster still.
                values = np.loadtxt(lines, float if self._mark else np.int64, comments=None, delimiter=";", ndmin=2)
                if values.shape == (len(rows), len(rows[0])) and len(lines) == len(rows):
                    return values.astype(np.float64)
        values = np.empty((len(rows), len(rows[0])))
        for i, row in enumerate(rows):
            for j, cell in enumerate(row):
                try:
                    values[i, j] = self._number(_plain(cell))
                except ValueError as error:
                    raise BadFile(f"{where(i, j)} holds {cell[:60]!r}, {error}") from None
        return values

    def _number(self, cell: str) -> float:
        if cell.casefold() in _TRUTH:
            return _TRUTH[cell.casefold()]
        if not cell:
            raise ValueError("an empty cell; fill it in, or remove the row")
        if not _LIKE_A_NUMBER.fullmatch(cell):
            raise ValueError(f"which is not a number; correct it, or set {option('features')} to the columns to use")
        mark = self._mark or "."
        if _EITHER.fullmatch(cell) and not self._told and (self._mark is None or mark not in cell):
            raise ValueError(f"whose mark may set off decimals or thousands; set {option('decimal')} to '.' or ','")
        if not _NUMBER[mark].fullmatch(cell):
            raise ValueError(
                f"which is no number with the decimal mark {mark!r}; correct it, or set {option('decimal')}"
            )
        return float(cell.replace(_OTHER[mark], "").replace(" ", "").replace(mark, "."))


def _plain(cell: str) -> str:
    return cell.translate(_SPELLINGS).strip()
