"""Rows that lie in arrays, whether in memory or in a file."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ...core.description import Description
from ...protos.errors import EmptyBatch, WrongShape
from .distances import Distortion
from .fields import as_array, split
from .files import FileArray, Stamp
from .inputs import InputFit
from .options import DataOptions
from .rows import Array, Batch, Rows, Where, among, spread
from .targets import TargetFit

# Up to this size, an array is checked and hashed whole; past it, by rows that add up to the sample's size.
_WHOLE_BYTES = 1 << 28
_SAMPLE_BYTES = 1 << 24
_PART_BYTES = 1 << 21


class ArrayRows(Rows):
    """`checksums` identify the inputs where a reader has them for free; `table` is that of `InputFit`."""

    stamp: Stamp | None = None  # of the file that the arrays came from

    def __init__(
        self,
        inputs: Mapping[str, Array | FileArray],
        targets: Array | None,
        model: Description,
        options: DataOptions,
        source: str,
        *,
        where: Where | None = None,
        checksums: Sequence[int] = (),
        table: bool = False,
    ) -> None:
        self.source, self.labelled = source, targets is not None
        self._where = where or (lambda row: f"{source}, row {row}")
        self._inputs, self._checksums, self._settings = inputs, checksums, settings(model, options)
        self._rows = count([*inputs.items(), *([] if targets is None else [("y", targets)])], source)
        self._fits: dict[str, InputFit] = {}
        for spec in model.inputs:
            values = inputs[spec.name]
            self._fits[spec.name] = fit_input = InputFit(values[np.arange(1)], spec, options, source, table)
            for part, place in _checked_parts(values, self._where):
                fit_input.check(part, place)
        self._targets = None
        if targets is not None:
            fit = TargetFit(targets, model, options, self._where)
            self.class_names = fit.inferred
            self._targets = fit(targets, self._where)

    def __len__(self) -> int:
        return self._rows

    def stored(self, indices: Array) -> list[Array]:
        """Give these rows of each input, before any conversion."""
        return [values[indices] for values in self._inputs.values()]

    def _read(self, indices: Array) -> Batch:
        where = among(self._where, indices)
        with self.stamp.unchanged() if self.stamp else nullcontext():
            inputs = {name: fit(self._inputs[name][indices], where) for name, fit in self._fits.items()}
        return Batch(inputs, None if self._targets is None else torch.from_numpy(self._targets[indices]))

    def distortions(self, indices: Array, name: str) -> list[Distortion]:
        return [self._fits[name].distortion] * len(indices)

    def _identity(self) -> Sequence[object]:
        samples = (_sample(values, self._where)[0] for values in self._inputs.values())
        return [self._settings, *(self._checksums or samples), self._targets]


def from_arrays(data: Any, model: Description, options: DataOptions) -> Rows:
    source = "the data"
    fields = split(data, model, options, source)
    inputs = {name: as_array(value, f"input {name!r}") for name, value in fields.inputs.items()}
    return ArrayRows(inputs, None if fields.target is None else as_array(fields.target, "y"), model, options, source)


def count(arrays: Sequence[tuple[str, Array | FileArray]], source: str) -> int:
    """The number of rows, which all the named arrays must share."""
    if any(array.ndim == 0 for _, array in arrays) or len({len(array) for _, array in arrays}) > 1:
        shapes = ", ".join(f"{name} has shape {list(array.shape)}" for name, array in arrays)
        raise WrongShape(f"{source}: {shapes}; each must have the same number of rows")
    if not len(arrays[0][1]):
        raise EmptyBatch(f"{source} has no rows")
    return len(arrays[0][1])


def settings(model: Description, options: DataOptions) -> object:
    """All but the data that decides what rows hold. Where the files lie does not."""
    return model.inputs, model.classes, replace(options, root=None, download=None)


def _checked_parts(values: Array | FileArray, where: Where) -> Iterator[tuple[Array, Where]]:
    """The rows of `_sample`. All of an array in a file are read a part at a time."""
    if isinstance(values, np.ndarray) or values.nbytes > _WHOLE_BYTES:
        yield _sample(values, where)
        return
    for indices in np.array_split(np.arange(len(values)), min(len(values), 1 + values.nbytes // _PART_BYTES)):
        yield values[indices], among(where, indices)


def _sample(values: Array | FileArray, where: Where) -> tuple[Array, Where]:
    if values.nbytes <= _WHOLE_BYTES:
        return values if isinstance(values, np.ndarray) else values[np.arange(len(values))], where
    # Each row may cost a read from the disk, however short it is.
    indices = spread(len(values), min(1024, max(2, _SAMPLE_BYTES * len(values) // values.nbytes)))
    return values[indices], among(where, indices)
