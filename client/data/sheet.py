"""Finding the table in a CSV file: its delimiter, its header, and the rows under them."""

import csv
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from statistics import median_high
from typing import NamedTuple

from ...protos.errors import BadFile, EmptyBatch
from .numbers import is_number
from .options import DataOptions, option

_HEAD_ROWS = 100


class Record(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class Sheet:
    """`names` is None without a header. `body` has rows of one width, and `head` is a copy of the first few."""

    names: list[str] | None
    head: list[Record]
    body: Iterator[Record]
    delimiter: str


@contextmanager
def open_sheet(path: Path, options: DataOptions) -> Iterator[Sheet]:
    """It warns at the end of the lines that held something, but were no rows."""
    passed: list[int] = []
    try:
        with path.open(encoding=options.encoding or "utf-8-sig", newline="") as file:
            yield _found(file, options, str(path), passed)
    except UnicodeError as error:
        raise BadFile(
            f"{path} is not {options.encoding or 'UTF-8'} text ({error}); save it as UTF-8, "
            f"or set {option('encoding')}, for example to cp1252 or utf-16"
        ) from None
    if passed:
        warnings.warn(
            f"{path}: passed over {len(passed):,} of its lines as titles, comments or repeats of the header, "
            f"the first being line {min(passed)}",
            stacklevel=1,
        )


def _found(lines: Iterator[str], options: DataOptions, source: str, passed: list[int]) -> Sheet:
    """The numbers of lines that are passed over go to `passed`, as the body is read."""
    top = list(islice(lines, _HEAD_ROWS))
    declared = None
    # Excel's way to name the delimiter.
    if top and (match := re.match(r'"?sep=(.)', top[0], re.IGNORECASE)):
        declared, top[0] = match[1], "\n"
    delimiter = "\t" if options.delimiter == "tab" else options.delimiter or declared or _delimiter(top)
    records = _records(chain(top, lines), delimiter, source, passed)
    head = list(islice(records, _HEAD_ROWS))
    if head:
        titles = _titles(head)
        passed.extend(record.line for record in head[:titles])
        head = head[titles:]
    header = head.pop(0) if head and _has_header(head, options, source) else None
    if not head:
        raise EmptyBatch(f"{source} has no rows")
    width = _extent(header.cells) if header else median_high(_extent(record.cells) for record in head)
    names = [cell.strip() for cell in header.cells[:width]] if header else None
    first = list(_even(head, width, header, source, passed))
    return Sheet(names, first, chain(first, _even(records, width, header, source, passed)), delimiter)


def _delimiter(lines: list[str]) -> str:
    """The comma comes last, since the numbers in a file of another kind may hold commas."""
    bare = [re.sub(r'"[^"]*"', "", line.strip("\r\n")) for line in lines]
    counts = {mark: sum(mark in line for line in bare) for mark in "\t;|,"}
    if "," in "".join(bare) and all(not re.search(r"[^,\s]\s*\t\s*[^,\s]", line) for line in bare):
        del counts["\t"]  # these tabs only pad cells
    return next((mark for mark, count in counts.items() if count and 2 * count > max(counts.values())), ",")


def _records(lines: Iterable[str], delimiter: str, source: str, passed: list[int]) -> Iterator[Record]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                if _is_comment(cells):
                    passed.append(line)
                else:
                    yield Record(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise BadFile(f"{source}, line {line} is not CSV ({error}); look for a quote that is out of place") from None


def _is_comment(cells: list[str]) -> bool:
    # With more cells, it may be numpy's header, or a row that starts with Excel's #N/A.
    return cells[0].startswith("# ") and _filled(cells) == 1


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _extent(cells: list[str]) -> int:
    return max(i for i, cell in enumerate(cells) if cell.strip()) + 1


def _titles(head: list[Record]) -> int:
    """How many rows stand above the table. They are narrower than it is, and start with text."""
    usual = median_high(_filled(record.cells) for record in head[len(head) // 2 :])
    for i, (_, cells) in enumerate(head):
        # A header leaves the cell over an index empty.
        wide = _filled(cells) + (not cells[0].strip()) >= usual
        above_data = i + 1 < len(head) and 2 * sum(map(is_number, head[i + 1].cells)) >= usual
        numeric = is_number(cells[0]) or 2 * sum(map(is_number, cells)) > _filled(cells)
        if wide or numeric or (above_data and _filled(cells) > max(1, usual // 2)):
            return i
    return 0


def _has_header(head: list[Record], options: DataOptions, source: str) -> bool:
    """Whether the first row has text where the rows under it have numbers."""
    if options.header is not None:
        return options.header
    (line, cells), below = head[0], [record.cells for record in head[1:9]]
    numeric = [j for j in range(len(cells)) if any(j < len(row) and is_number(row[j]) for row in below)]
    over_numbers = [cells[j].strip() for j in numeric if cells[j].strip()] if below else cells
    numbers = [cell for cell in over_numbers if is_number(cell)]
    # pandas calls columns that have no names 0, 1, 2.
    counts = len(numbers) > 1 and numbers == [str(i) for i in range(len(numbers))]
    if not numbers or (counts and (len(numbers) < len(over_numbers) or not cells[0].strip())):
        return True
    if counts or (below and len(numbers) < len(over_numbers)):
        text = next((cell for cell in over_numbers if not is_number(cell)), numbers[0])
        raise BadFile(
            f"{source}, line {line} holds {text!r}, and may be the header or a row of data; set {option('header')}"
        )
    return False


def _even(
    records: Iterable[Record], width: int, header: Record | None, source: str, passed: list[int]
) -> Iterator[Record]:
    for record in records:
        line, cells = record
        # Files that were joined with cat repeat their header.
        if header and cells == header.cells:
            passed.append(line)
            continue
        if len(cells) < width or any(map(str.strip, cells[width:])):
            model = f"the header on line {header.line} has" if header else "most rows have"
            raise BadFile(
                f"{source}, line {line} has {_extent(cells)} cells, starting with {cells[0][:60]!r}, but {model} "
                f"{width}; correct or remove the line, or set {option('delimiter')}"
            )
        yield record if len(cells) == width else Record(line, cells[:width])
