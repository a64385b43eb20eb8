"""CSV files, read once into a temporary file of numbers."""

import re
from array import array
from collections.abc import Sequence
from itertools import islice
from operator import itemgetter
from pathlib import Path

import numpy as np

from ...core.description import Description
from ...protos.errors import BadFile, WrongLabel
from .arrays import ArrayRows
from .columns import Columns, choose_columns
from .numbers import Numbers
from .options import DataOptions
from .rows import Array, first
from .sheet import Record, Sheet, open_sheet
from .spool import spool

# Rows that are held for long set the garbage collector off, which then takes a third of the time.
_CHUNK_ROWS, _CHUNK_CELLS = 256, 1 << 16
_MISSING = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL", "?", "-")
_SUMMARY = re.compile(r"(grand |sub)?totals?|sum|mean|average", re.IGNORECASE)


def read_csv(path: Path, model: Description, options: DataOptions) -> ArrayRows:
    with open_sheet(path, options) as sheet:
        return _read(sheet, model, options, str(path))


def _read(sheet: Sheet, model: Description, options: DataOptions, source: str) -> ArrayRows:
    columns = choose_columns(sheet, model, options, source)
    features, numbers = columns.features, Numbers(options.decimal, sheet.delimiter)
    # A classifier's one column of labels stays text, since it may hold names.
    as_text = bool(model.classes) and len(columns.targets) == 1
    numeric = features + ([] if as_text else columns.targets)
    line_numbers, targets = array("q"), []
    size = min(_CHUNK_ROWS, 1 + _CHUNK_CELLS // len(columns.titles))
    with spool() as stored:
        while chunk := list(islice(sheet.body, size)):
            if columns.indexed:
                _refuse_summaries(chunk, source)
            values = _numbers(chunk, numeric, columns, numbers, source)
            stored.write(values[:, : len(features)].tobytes())
            targets.append(_labels(chunk, columns, source) if as_text else values[:, len(features) :].copy())
            line_numbers.extend(record.line for record in chunk)
        table = stored.array(np.dtype(np.float64), (len(line_numbers), len(features)))
    parts = np.split(table, np.cumsum([len(each) for each in columns.inputs.values()])[:-1], axis=1)
    rows = ArrayRows(
        dict(zip(columns.inputs, parts, strict=True)),
        np.concatenate(targets) if columns.targets else None,
        model,
        options,
        source,
        where=lambda row: f"{source}, line {line_numbers[row]}",
        checksums=[stored.checksum],
        table=True,
    )
    if sheet.names and not options.features:
        rows.feature_names = [columns.titles[j].casefold() for j in features]
    return rows


def _numbers(chunk: Sequence[Record], chosen: list[int], columns: Columns, numbers: Numbers, source: str) -> Array:
    def where(i: int, j: int) -> str:
        return f"{source}, line {chunk[i].line}, column {columns.titles[chosen[j]]!r}"

    adjacent = chosen == list(range(chosen[0], chosen[-1] + 1))
    pick = itemgetter(slice(chosen[0], chosen[-1] + 1)) if adjacent else itemgetter(*chosen)
    return numbers([pick(record.cells) for record in chunk], where)


def _labels(chunk: Sequence[Record], columns: Columns, source: str) -> Array:
    (j,) = columns.targets
    labels = np.array([cells[j].strip() for _, cells in chunk])
    if (missing := np.isin(labels, _MISSING)).any():
        line, cells = chunk[first(missing)]
        raise WrongLabel(
            f"{source}, line {line}, column {columns.titles[j]!r} holds {cells[j]!r} for a label; "
            "fill it in, or remove the row"
        )
    return labels


def _refuse_summaries(chunk: Sequence[Record], source: str) -> None:
    """Nothing else reads an index column, so a row of totals would pass for data."""
    for line, cells in chunk:
        if _SUMMARY.fullmatch(cells[0].strip().rstrip(":")):
            raise BadFile(f"{source}, line {line} starts with {cells[0]!r}, so it is no row of data; remove it")
