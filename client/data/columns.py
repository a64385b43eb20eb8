"""Which columns of a table feed the model, and which hold the targets."""

import math
import re
from dataclasses import dataclass

from ...core.description import FREE, Description
from ...protos.errors import InvalidArgument, WrongShape
from .fields import LABEL_NAMES
from .numbers import is_number
from .options import DataOptions, listed, option, some
from .sheet import Sheet

_INDEX = re.compile(r"|#|id|index|idx|row|no\.?|unnamed: 0(\.\d+)?")


@dataclass(frozen=True)
class Columns:
    """Places in a row, counted from 0. `titles` are what messages and options call the columns."""

    titles: list[str]
    inputs: dict[str, list[int]]
    targets: list[int]
    indexed: bool

    @property
    def features(self) -> list[int]:
        return [j for columns in self.inputs.values() for j in columns]


def choose_columns(sheet: Sheet, model: Description, options: DataOptions, source: str) -> Columns:
    width = len(sheet.head[0].cells)
    titles = [name or str(j + 1) for j, name in enumerate(sheet.names or [""] * width)]
    keys = [_key(name) for name in sheet.names or [""] * width]
    sizes = [FREE if FREE in spec.shape else math.prod(spec.shape) for spec in model.inputs]
    if FREE in sizes and len(sizes) > 1:
        raise WrongShape(f"{source}: a table cannot be shared out among inputs of any size; use a .npz file")
    needed = None if FREE in sizes else sum(sizes)

    def find(name: str) -> list[int]:
        return [_find(word, keys, titles, name, source) for word in _words(getattr(options, name), keys)]

    features = find("features") if options.features else []
    if not features and len(sizes) > 1 and set(sizes) == {1} and all(_key(s.name) in keys for s in model.inputs):
        features = [keys.index(_key(spec.name)) for spec in model.inputs]
    ignored = [_key(word) for word in _words(options.ignore, keys)] if options.ignore else []
    free = [j for j in range(width) if j not in features and keys[j] not in ignored and not _is_spare(sheet, keys, j)]
    if options.label and not options.unlabelled:
        targets = find("label")
    else:
        targets = _guess_label(sheet, keys, free, model)
        spare = len(free) if features else len(free) - (needed or 0)
        if not targets and spare > 0 and not options.unlabelled:
            raise InvalidArgument(
                f"{source} has the columns {some(titles)}; set {option('label')} to the name or number of the one "
                "with the targets, or to 'none'"
            )
    features = features or [j for j in free if j not in targets]
    if not features or needed not in (None, len(features)):
        raise WrongShape(
            f"{source} has {len(features)} columns of features ({some([titles[j] for j in features])}), but the model "
            f"takes {needed or 'some'}; set {option('features')} to the columns to use, or check {option('delimiter')}"
        )
    inputs, rest = {}, features
    for spec, size in zip(model.inputs, sizes, strict=True):
        inputs[spec.name], rest = (rest, []) if size == FREE else (rest[:size], rest[size:])
    indexed = _is_spare(sheet, keys, 0) or (0 not in features + targets and is_number(sheet.head[0].cells[0]))
    return Columns(titles, inputs, [] if options.unlabelled else targets, indexed)


def _key(name: str) -> str:
    return " ".join(name.removeprefix("# ").casefold().split())


def _words(text: str, keys: list[str]) -> list[str]:
    # One column's name may itself hold a comma.
    return [text] if _key(text) in keys else listed(text)


def _find(word: str, keys: list[str], titles: list[str], name: str, source: str) -> int:
    found = [j for j, key in enumerate(keys) if word and key == _key(word)]
    if len(found) == 1:
        return found[0]
    if not found and word.isdecimal() and 1 <= int(word) <= len(keys):
        return int(word) - 1
    raise InvalidArgument(
        f"{source} has {len(found) or 'no'} columns {word!r}; set {option(name)} to one of {some(titles)}, "
        f"or to a number from 1 to {len(keys)}"
    )


def _is_spare(sheet: Sheet, keys: list[str], j: int) -> bool:
    """Whether a column is an index or a margin. Unless it is called id, an index comes before the rest."""
    if keys[j] == "id" or (sheet.names is not None and all(_INDEX.fullmatch(key) for key in keys[: j + 1])):
        return True
    return not keys[j] and not any(record.cells[j].strip() for record in sheet.head)


def _guess_label(sheet: Sheet, keys: list[str], free: list[int], model: Description) -> list[int]:
    """The one column that is called a label or, failing that, the one that holds text. Never a column by its place."""
    # Beside an x, a y is as likely a coordinate, unless the two are all there is.
    named = [j for j in free if keys[j] in LABEL_NAMES and not (keys[j] == "y" and "x" in keys and len(free) > 2)]
    if not named and model.classes:
        named = [j for j in free if not any(is_number(record.cells[j]) for record in sheet.head)]
    return named if len(named) == 1 else []
