"""Rows that are made of other rows."""

from collections.abc import Sequence

import numpy as np
import torch

from ...protos.errors import InvalidArgument
from .distances import Distortion
from .options import option, some
from .rows import Array, Batch, Rows, concatenated


class Joined(Rows):
    """Several sources, one after another."""

    def __init__(self, parts: Sequence[Rows]) -> None:
        self._parts = parts
        self._starts = np.cumsum([0, *map(len, parts)])
        self.labelled, self.random = parts[0].labelled, any(part.random for part in parts)
        for part in parts:
            if part.labelled != self.labelled:
                raise InvalidArgument(
                    f"only one of {parts[0].source} and {part.source} has targets; "
                    f"set {option('label')} to their name, or to 'none' to do without"
                )
        require_same_meaning(parts)
        self._read(self._starts[:-1])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def _read(self, indices: Array) -> Batch:
        owners = np.searchsorted(self._starts, indices, side="right") - 1
        present = np.unique(owners)
        batches = [self._parts[k]._read(indices[owners == k] - self._starts[k]) for k in present]
        batch = concatenated(batches, lambda i: self._parts[present[i]].source)
        return batch.at(torch.from_numpy(np.argsort(np.argsort(owners, kind="stable"))))

    def distortions(self, indices: Array, name: str) -> list[Distortion]:
        owners = np.searchsorted(self._starts, indices, side="right") - 1
        found = {
            k: iter(self._parts[k].distortions(indices[owners == k] - self._starts[k], name)) for k in np.unique(owners)
        }
        return [next(found[k]) for k in owners]

    def _identity(self) -> Sequence[object]:
        return [part.fingerprint for part in self._parts]


class Subset(Rows):
    """Some rows, in the order of a seeded shuffle, of which the first few `indices` tell which."""

    def __init__(self, rows: Rows, indices: Array) -> None:
        self._rows, self._indices, self.source = rows, indices, rows.source
        self.labelled, self.random = rows.labelled, rows.random
        self.class_names, self.feature_names = rows.class_names, rows.feature_names

    def __len__(self) -> int:
        return len(self._indices)

    def _read(self, indices: Array) -> Batch:
        return self._rows.take(torch.from_numpy(self._indices[indices]))

    def distortions(self, indices: Array, name: str) -> list[Distortion]:
        return self._rows.distortions(self._indices[indices], name)

    def _identity(self) -> Sequence[object]:
        return [self._rows.fingerprint, self._indices[:16].tolist()]


class Numbered(Rows):
    """Rows whose targets are their own numbers, from `first`."""

    def __init__(self, rows: Rows, first: int = 0) -> None:
        self._rows, self._first, self.source, self.random = rows, first, rows.source, rows.random
        self.feature_names = rows.feature_names

    def __len__(self) -> int:
        return len(self._rows)

    def _read(self, indices: Array) -> Batch:
        return Batch(self._rows.take(torch.from_numpy(indices)).inputs, torch.from_numpy(indices).long() + self._first)

    def distortions(self, indices: Array, name: str) -> list[Distortion]:
        return self._rows.distortions(indices, name)

    def _identity(self) -> Sequence[object]:
        return [self._rows.fingerprint]


def require_same_meaning(parts: Sequence[Rows]) -> None:
    """Of data that is used together: a column or a label must stand for the same thing in all of it."""
    require_same_names("classes", [(part.source, part.class_names) for part in parts])
    require_same_names("features", [(part.source, part.feature_names) for part in parts])


def require_same_names(what: str, names: Sequence[tuple[str, Sequence[str]]]) -> None:
    """`what` is the option that settles them. Each source has its names, or none."""
    known = [(source, list(found)) for source, found in names if found]
    for source, found in known:
        if found != known[0][1]:
            raise InvalidArgument(
                f"{source} has the {what} {some(found)}, but {known[0][0]} has {some(known[0][1])}; "
                f"set {option(what)} to list them in the model's order"
            )
