"""Probes as descriptions: each kind knows its size and its vectors, so both ends expand it alike."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from .chunks import at_once
from .devices import to_device
from .signs import signs


@dataclass(frozen=True)
class WeightCoordinates:
    """One probe for each flat index, tensor by tensor."""

    indices: Mapping[str, torch.Tensor]

    def __len__(self) -> int:
        return sum(index.numel() for index in self.indices.values())

    def by_tensor(self, values: torch.Tensor) -> dict[str, torch.Tensor]:
        """Share out [probes, ...] among the tensors."""
        return dict(zip(self.indices, values.split([len(index) for index in self.indices.values()]), strict=True))


@dataclass(frozen=True)
class WeightDirections:
    """One probe for each seed. It moves each named tensor by its scale times seeded signs.

    With a `rank`, a tensor of m rows of n values, both more than the rank, moves by left·right/√rank instead: left is
    [m, rank] signs from the probe's seed, and right is [rank, n] signs from `factor_seed`, the same for all probes.
    No `scales` stands for those of the model's description.
    """

    seeds: Sequence[int]
    scales: Mapping[str, float]
    rank: int = 0
    factor_seed: int = 0

    def __len__(self) -> int:
        return len(self.seeds)

    def vectors(self, probes: slice, name: str, shape: Sequence[int], device: torch.device) -> torch.Tensor:
        """[probes, *shape]: the named tensor's part of some of the directions."""
        if (count := self.freedom(shape)) == math.prod(shape):
            return signs(self.seeds[probes], name, count, scale=self.scales[name], device=device).view(-1, *shape)
        return self._expanded(signs(self.seeds[probes], name, count, device=device), name, shape)

    def combined(self, sizes: Sequence[float], name: str, shape: Sequence[int], device: torch.device) -> torch.Tensor:
        """Σ sizes[i] · direction i, for the named tensor."""
        count = self.freedom(shape)
        total, some = torch.zeros(count, dtype=torch.float32, device=device), at_once(count)
        weights = to_device(torch.tensor(sizes, dtype=torch.float32), device)
        for start in range(0, len(self), some):
            part = signs(self.seeds[start : start + some], name, count, device=device)
            total.addmv_(part.T, weights[start : start + some])
        return self._expanded(total[None], name, shape)[0]

    def freedom(self, shape: Sequence[int]) -> int:
        """How many signs a direction has in a tensor of this shape."""
        return shape[0] * self.rank if 0 < self.rank < min(shape[0], math.prod(shape[1:])) else math.prod(shape)

    def _expanded(self, free: torch.Tensor, name: str, shape: Sequence[int]) -> torch.Tensor:
        if free.shape[1] == math.prod(shape):
            return (free * self.scales[name]).view(-1, *shape)
        right = signs([self.factor_seed], f"{name}/right", self.rank * math.prod(shape[1:]), device=free.device)
        left = free.reshape(-1, self.rank) * (self.scales[name] / math.sqrt(self.rank))
        return (left @ right.reshape(self.rank, -1)).view(-1, *shape)


@dataclass(frozen=True)
class InputCoordinates:
    """One probe for each flat index into a row."""

    input: str
    indices: torch.Tensor

    def __len__(self) -> int:
        return self.indices.numel()

    def vectors(self, probes: slice, batch: torch.Tensor, first_row: int = 0) -> torch.Tensor:
        """[probes, 1, *row]: the same vector for every row."""
        index = to_device(self.indices[probes], batch.device)
        moved = torch.arange(batch[0].numel(), device=batch.device) == index[:, None]
        return moved.float().view(-1, 1, *batch.shape[1:])


@dataclass(frozen=True)
class InputDirections:
    """One probe for each seed: seeded signs over the whole batch, so that each row has its own direction."""

    input: str
    seeds: Sequence[int]
    first_row: int = 0

    def __len__(self) -> int:
        return len(self.seeds)

    def vectors(self, probes: slice, batch: torch.Tensor, first_row: int = 0) -> torch.Tensor:
        """[probes, rows, *row], for a batch that may be the rows from `first_row` of a larger one."""
        start = (self.first_row + first_row) * batch[0].numel()
        moved = signs(self.seeds[probes], self.input, batch.numel(), start=start, device=batch.device)
        return moved.reshape(-1, *batch.shape)


@dataclass(frozen=True)
class InputCosines:
    """The orthonormal DCT-II vectors with the lowest `frequencies` along each axis of a row, in row-major order."""

    input: str
    frequencies: Sequence[int]

    def __len__(self) -> int:
        return math.prod(self.frequencies)

    def vectors(self, probes: slice, batch: torch.Tensor, first_row: int = 0) -> torch.Tensor:
        """[probes, 1, *row]: the same vector for every row."""
        numbers = torch.arange(*probes.indices(len(self)))
        vectors = torch.ones(len(numbers), 1, device=batch.device)
        for axis, size in enumerate(batch.shape[1:]):
            frequency = (numbers // math.prod(self.frequencies[axis + 1 :]) % self.frequencies[axis])[:, None].double()
            wave = (math.pi / size * frequency * (torch.arange(size) + 0.5)).cos()
            wave = to_device((wave * ((1 + (frequency > 0)) / size).sqrt()).to(vectors.dtype), batch.device)
            vectors = vectors[..., None] * wave.view(len(numbers), *[1] * (axis + 1), size)
        return vectors


@dataclass(frozen=True)
class InputBasis:
    """The caller's own vectors, [probes, *row]."""

    input: str
    basis: torch.Tensor

    def __len__(self) -> int:
        return len(self.basis)

    def vectors(self, probes: slice, batch: torch.Tensor, first_row: int = 0) -> torch.Tensor:
        """[probes, 1, *row]: the same vector for every row."""
        return to_device(self.basis[probes, None], batch.device)


WeightProbes = WeightCoordinates | WeightDirections
InputProbes = InputCoordinates | InputDirections | InputCosines | InputBasis
Probes = WeightProbes | InputProbes
