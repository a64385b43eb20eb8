"""The one form that all data takes: rows to pick from, ready for the model."""

import hashlib
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from ...core.devices import seeded
from ...protos.errors import EmptyBatch, WrongIndex, WrongShape
from .distances import Distortion
from .options import option

Array: TypeAlias = npt.NDArray[Any]
# Names a row in a message: "iris.csv, line 7".
Where: TypeAlias = Callable[[int], str]


class Batch(NamedTuple):
    """Inputs by name, in the model's own shapes and dtypes; and int64 labels [rows], float targets or None."""

    inputs: dict[str, torch.Tensor]
    targets: torch.Tensor | None

    def at(self, rows: torch.Tensor) -> "Batch":
        targets = None if self.targets is None else self.targets[rows]
        return Batch({name: x[rows] for name, x in self.inputs.items()}, targets)


class Rows(ABC):
    """Data with random access. `as_rows` makes one."""

    source = "the data"
    labelled = True
    random = False  # whether reading a row may draw random numbers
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

    def take(self, indices: torch.Tensor, seed: int | None = None) -> Batch:
        """The rows at `indices`, in that order, for the caller to change. A `seed` fixes any random transforms."""
        chosen = torch.as_tensor(indices).numpy(force=True)
        if not chosen.size:
            raise EmptyBatch(f"no rows of {self.source} were asked for")
        if chosen.ndim != 1 or chosen.dtype.kind not in "iu":
            raise WrongIndex(f"rows are taken by a list of integers, not by {chosen.dtype} of shape {chosen.shape}")
        if (wrong := (chosen < 0) | (chosen >= len(self))).any():
            raise WrongIndex(f"row {chosen[wrong][0]} is outside {self.source}, which has 0 to {len(self) - 1}")
        with repeatable(seed) if self.random and seed is not None else nullcontext():
            return self._read(chosen)

    def distortions(self, indices: Array, name: str) -> list[Distortion]:
        """What reading does to each of these rows of the input `name`. Rows that convert or wrap others must say."""
        return [Distortion()] * len(indices)

    @cached_property
    def fingerprint(self) -> str:
        """The same in every process for the same data and options. Of big data, it covers a sample."""
        return digest(len(self), *self._identity())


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


@contextmanager
def repeatable(seed: int) -> Iterator[None]:
    """Shuffles and transforms draw from global generators. This makes them repeat, and leaves those as they were."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        random.seed(seed)
        np.random.seed(seed % (1 << 32))
        with seeded(seed):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
