"""Data that can only be iterated. It is read once into temporary files, which give it random access."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ...core.description import Description
from ...protos.errors import EmptyBatch, WrongShape
from .arrays import ArrayRows
from .distances import Distortion
from .fields import split
from .items import Collator
from .options import DataOptions
from .rows import Array, Rows, require_alike
from .spool import spool


class _Spooled(ArrayRows):
    """Rows that were converted before they were stored."""

    recorded: dict[str, list[Distortion]]

    def distortions(self, indices: Array, name: str) -> list[Distortion]:
        return [self.recorded[name][row] for row in indices]


def spooled(chunks: Iterable[Any], model: Description, options: DataOptions, source: str, *, collated: bool) -> Rows:
    """Each chunk is a batch if `collated`, and otherwise a list of items."""

    def place(start: int, row: int) -> str:
        return f"{source}, row {start + row}"

    collator, rows = Collator(model, options).recording(), 0
    shapes: dict[str, tuple[int, ...]] = {}
    targets: list[Array] = []
    with ExitStack() as stack:
        spools = {spec.name: stack.enter_context(spool()) for spec in model.inputs}
        for chunk in chunks:
            where = partial(place, rows)
            if collated:
                inputs, target = collator.batch(split(chunk, model, options, where(0)), where)
            else:
                inputs, target = collator.items(
                    [split(item, model, options, where(i)) for i, item in enumerate(chunk)], where
                )
            if rows and (target is not None) != bool(targets):
                raise WrongShape(f"only one of {place(0, 0)} and {where(0)} has a target")
            for name, tensor in inputs.items():
                shape = tuple(tensor.shape[1:])
                require_alike(shape, shapes.setdefault(name, shape), f"input {name!r}", where(0), place(0, 0))
                spools[name].write(tensor.numpy().tobytes())
            if target is not None:
                targets.append(target.copy())
                require_alike(target.shape[1:], targets[0].shape[1:], "y", where(0), place(0, 0))
            rows += len(next(iter(inputs.values())))
        if not rows:
            raise EmptyBatch(f"{source} has no rows")
        arrays = {s.name: spools[s.name].array(np.dtype(s.dtype), (rows, *shapes[s.name])) for s in model.inputs}
    # The inputs are the model's by now, and must not be scaled or turned a second time.
    options = replace(options, scale=None, layout=None, size=None)
    checksums = [each.checksum for each in spools.values()]
    stored = _Spooled(arrays, np.concatenate(targets) if targets else None, model, options, source, checksums=checksums)
    stored.recorded = collator.distortions
    return stored
