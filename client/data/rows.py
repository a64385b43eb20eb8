"""The one form that all data takes: rows to pick from, ready for the model."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from ...protos.errors import EmptyBatch, InvalidArgument, WrongIndex, WrongShape
from .options import option, some

Array: TypeAlias = npt.NDArray[Any]
# Names a row in a message: "iris.csv, line 7".
Where: TypeAlias = Callable[[int], str]


class Batch(NamedTuple):
    """Inputs by name, in the model's own shapes and dtypes; and int64 labels [rows], float targets or None."""

    inputs: dict[str, torch.Tensor]
    targets: torch.Tensor | None


class Rows(ABC):
    """Data with random access. `as_rows` makes one."""

    source = "the data"
    labelled = True
    # Names whose order gave the numbers their meaning. Data that is joined must agree on them.
    class_names: Sequence[str] = ()
    feature_names: Sequence[str] = ()

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _read(self, indices: Array) -> Batch:
        """The rows at indices that are known to be valid."""

    @abstractmethod
    def _identity(self) -> Sequence[object]:
        """What the fingerprint is a digest of."""

    def take(self, indices: torch.Tensor) -> Batch:
        """The rows at `indices`, in that order. The tensors are the caller's to change."""
        chosen = torch.as_tensor(indices).numpy(force=True)
        if not chosen.size:
            raise EmptyBatch(f"no rows of {self.source} were asked for")
        if chosen.ndim != 1 or chosen.dtype.kind not in "iu":
            raise WrongIndex(f"rows are taken by a list of integers, not by {chosen.dtype} of shape {chosen.shape}")
        if (wrong := (chosen < 0) | (chosen >= len(self))).any():
            raise WrongIndex(f"row {chosen[wrong][0]} is outside {self.source}, which has 0 to {len(self) - 1}")
        return self._read(chosen)

    @cached_property
    def fingerprint(self) -> str:
        """The same in every process for the same data and options. Of big data, it covers a sample."""
        return digest(len(self), *self._identity())


class Joined(Rows):
    """Several sources, one after another."""

    def __init__(self, parts: Sequence[Rows]) -> None:
        self._parts = parts
        self._starts = np.cumsum([0, *map(len, parts)])
        self.labelled = parts[0].labelled
        for part in parts:
            if part.labelled != self.labelled:
                raise InvalidArgument(
                    f"only one of {parts[0].source} and {part.source} has targets; "
                    f"set {option('label')} to their name, or to 'none' to do without"
                )
        _require_same("classes", [(part.source, list(part.class_names)) for part in parts])
        _require_same("features", [(part.source, list(part.feature_names)) for part in parts])
        self._read(self._starts[:-1])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def _read(self, indices: Array) -> Batch:
        owners = np.searchsorted(self._starts, indices, side="right") - 1
        present = np.unique(owners)
        batches = [self._parts[k]._read(indices[owners == k] - self._starts[k]) for k in present]
        batch = concatenated(batches, lambda i: self._parts[present[i]].source)
        order = torch.from_numpy(np.argsort(np.argsort(owners, kind="stable")))
        inputs = {name: tensor[order] for name, tensor in batch.inputs.items()}
        return Batch(inputs, None if batch.targets is None else batch.targets[order])

    def _identity(self) -> Sequence[object]:
        return [part.fingerprint for part in self._parts]


def concatenated(batches: Sequence[Batch], where: Where) -> Batch:
    """One batch out of several; `where` names each."""
    if len(batches) == 1:
        return batches[0]

    def join(tensors: list[torch.Tensor], what: str) -> torch.Tensor:
        for i, tensor in enumerate(tensors):
            require_alike(tensor.shape[1:], tensors[0].shape[1:], what, where(i), where(0))
        return torch.cat(tensors)

    inputs = {name: join([batch.inputs[name] for batch in batches], f"input {name!r}") for name in batches[0].inputs}
    targets = [batch.targets for batch in batches if batch.targets is not None]
    return Batch(inputs, join(targets, "y") if targets else None)


def require_alike(shape: Sequence[int], first: Sequence[int], what: str, here: str, there: str) -> None:
    if tuple(shape) != tuple(first):
        raise WrongShape(
            f"{here}: {what} has shape {list(shape)}, but {list(first)} in {there}; "
            f"pad sequences to one length, or set {option('size')} for images"
        )


def _require_same(what: str, names: list[tuple[str, list[str]]]) -> None:
    known = [(source, found) for source, found in names if found]
    for source, found in known:
        if found != known[0][1]:
            raise InvalidArgument(
                f"{source} has the {what} {some(found)}, but {known[0][0]} has {some(known[0][1])}; "
                f"set {option(what)} to list them in the model's order"
            )


def digest(*parts: object) -> str:
    """A hash of arrays, and of anything else by its repr."""
    state = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            state.update(f"{part.dtype}{part.shape}".encode())
            state.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        else:
            state.update(repr(part).encode())
    return state.hexdigest()[:32]


def spread(rows: int, most: int) -> Array:
    """Up to `most` evenly spaced rows, the first and the last among them."""
    return np.linspace(0, rows - 1, min(rows, most)).round().astype(np.int64)


def first(mask: Array) -> int:
    """The first row in which a mask is set."""
    return int(mask.reshape(len(mask), -1).any(1).argmax())


def among(where: Where, indices: Sequence[int] | Array) -> Where:
    """Names rows by their place in a selection."""
    return lambda row: where(int(indices[row]))
