"""Telling a model's inputs from its targets, in a tuple, a mapping or an archive."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...core.description import Description
from ...protos.errors import InvalidArgument, UnknownTensor, WrongShape
from .options import DataOptions, listed, option, some
from .rows import Array

LABEL_NAMES = ("y", "label", "labels", "target", "targets", "class")
_INPUT_NAMES = ("x", "image", "images", "img", "pixel_values", "input", "inputs", "features", "data")


class Fields(NamedTuple):
    """One row or many, as the caller holds them: the inputs by the model's names."""

    inputs: dict[str, Any]
    target: Any | None


def split(data: Any, model: Description, options: DataOptions, source: str) -> Fields:
    """Read x, (x, y) or one mapping of both, where x is a value, a mapping, or a tuple in the model's order."""
    names = [spec.name for spec in model.inputs]
    if isinstance(data, Mapping):
        keys, label = pick(list(data), model, options, source)
        return Fields({name: data[key] for name, key in keys.items()}, None if label is None else data[label])
    if not isinstance(data, tuple | list):
        data = (data,)
    if len(data) in (1, 2) and isinstance(data[0], Mapping):
        inputs, rest = split(data[0], model, options, source).inputs, data[1:]
    else:
        nested = len(names) > 1 and len(data) in (1, 2) and isinstance(data[0], tuple | list)
        nested = nested and len(data[0]) == len(names) and not np.isscalar(data[0][0])
        # A tuple of one is the inputs in order too; a list of one is a single row.
        nested = nested or (len(data) > 0 and isinstance(data[0], tuple) and len(data[0]) == len(names) == 1)
        values = [*data[0], *data[1:]] if nested else list(data)
        if len(values) - len(names) not in (0, 1):
            raise WrongShape(f"{source} has {len(values)} parts; the model takes {some(names)}, and then y")
        inputs, rest = dict(zip(names, values, strict=False)), values[len(names) :]
    return Fields(inputs, rest[0] if rest and not options.unlabelled else None)


def pick(
    keys: Sequence[str], model: Description, options: DataOptions, source: str
) -> tuple[dict[str, str], str | None]:
    """The key of each input, and that of the targets."""
    names = [spec.name for spec in model.inputs]
    has = f"{source} has {some(list(keys))}"
    keys = [key for key in keys if not options.ignore or key not in listed(options.ignore)]
    named = listed(options.features) if options.features else names
    if options.label and not options.unlabelled:
        labels = [options.label]
    else:
        labels = [key for key in keys if str(key).casefold() in LABEL_NAMES and key not in named]
    others = [key for key in keys if key not in labels]
    if not options.features and len(names) == 1 and names[0] not in keys:
        named = [key for key in others if str(key).casefold() in _INPUT_NAMES] or others
    if len(named) != len(names) or not set(named) <= set(keys):
        raise UnknownTensor(f"{has}, and the model takes {some(names)}; set {option('features')} to what feeds each")
    inputs = dict(zip(names, named, strict=True))
    if options.unlabelled or not (labels or set(others) - set(named)):
        return inputs, None
    if len(labels) != 1 or labels[0] not in keys:
        raise InvalidArgument(f"{has}; set {option('label')} to the one with the targets, or to 'none'")
    return inputs, labels[0]


def as_array(value: Any, source: str) -> Array:
    """A tensor, a table or nested lists as an array, without a copy where there need be none."""
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    try:
        array = np.asarray(value)
        # pandas holds text, and columns of mixed types, as objects.
        return np.array(array.tolist()) if array.dtype == object else array
    except ValueError:
        raise WrongShape(f"{source} has rows of different shapes; pad them to one") from None
