"""Each kind of work twice: as a query to the oracle, and as plain passes that give the same answer."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol, Self

import torch
import torch.nn.functional as F

from ...client import RemoteModel
from ...core.noise import Noise
from ...core.probes import InputDirections, WeightDirections
from ...core.query import Query
from ...core.signs import signs
from .mix import Coordinates, thinned
from .plain import Plain

Tensor = torch.Tensor
MU, DIRECTION_MU, SIGMA = 5e-3, 1e-3, 0.25
_BATCH = 128  # where a baseline is free to choose


class Work(Protocol):
    """`count` passes over a batch. Where `subtracts`, both ways give differences, which can be held to float64."""

    subtracts: ClassVar[bool]

    @property
    def count(self) -> int: ...

    def some(self, count: int) -> Self:
        """Fewer passes, of the same cost on average."""

    def moves(self, weights: Collection[str]) -> list[str]: ...

    def asked(self, model: RemoteModel, x: Tensor, y: Tensor) -> Tensor: ...

    def passes(self, plain: Plain, x: Tensor, y: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class ByCoordinates:
    coordinates: Coordinates
    subtracts: ClassVar[bool] = True

    @property
    def count(self) -> int:
        return sum(map(len, self.coordinates.values()))

    def some(self, count: int) -> Self:
        return replace(self, coordinates=thinned(self.coordinates, count) if count else {})

    def in_one_tensor(self) -> Self:
        """As many probes, all of the middle one's weight."""
        ((name, index),) = thinned(self.coordinates, 1).items()
        return replace(self, coordinates={name: index.repeat(self.count)})

    def moves(self, weights: Collection[str]) -> list[str]:
        return list(self.coordinates)

    def asked(self, model: RemoteModel, x: Tensor, y: Tensor) -> Tensor:
        return torch.cat([*model.differences(x, y, coordinates=self.coordinates, mu=MU).values()])

    def passes(self, plain: Plain, x: Tensor, y: Tensor) -> Tensor:
        output, again = plain.restarting(x)
        losses = [F.cross_entropy(output, y)]
        for name, indices in self.coordinates.items():
            weight = plain.weights[name]
            for index in places(indices, weight):
                kept = weight[index].clone()
                weight[index] += MU
                losses.append(F.cross_entropy(again(name), y))
                weight[index] = kept
        return _differences(losses)


@dataclass(frozen=True)
class _Counted:
    count: int
    subtracts: ClassVar[bool] = False

    def some(self, count: int) -> Self:
        return replace(self, count=count)

    def moves(self, weights: Collection[str]) -> list[str]:
        return []


class ByDirections(_Counted):
    subtracts = True

    def moves(self, weights: Collection[str]) -> list[str]:
        return list(weights)

    def asked(self, model: RemoteModel, x: Tensor, y: Tensor) -> Tensor:
        found: Tensor = model.differences(x, y, seeds=range(self.count), mu=DIRECTION_MU)
        return found

    def passes(self, plain: Plain, x: Tensor, y: Tensor) -> Tensor:
        return self._passes(plain, x, y, (DIRECTION_MU,))

    def _passes(self, plain: Plain, x: Tensor, y: Tensor, sides: Sequence[float]) -> Tensor:
        """As MeZO does it: the weights are moved in place to each side, and then moved back."""
        losses = [F.cross_entropy(plain(x), y)]
        for seed in range(self.count):
            moves = [(w, signs([seed], name, w.numel(), device=w.device)) for name, w in plain.weights.items()]
            for start, end in itertools.pairwise((0, *sides, 0)):
                for weight, direction in moves:
                    weight.add_(direction.view(weight.shape), alpha=end - start)
                losses += [F.cross_entropy(plain(x), y)] if end else []
        return _differences(losses)


class ByCentralDirections(ByDirections):
    """MeZO's query: both sides of each direction, and their sum held to the tolerance too."""

    def asked(self, model: RemoteModel, x: Tensor, y: Tensor) -> Tensor:
        about = model.description
        probes = WeightDirections(range(self.count), dict.fromkeys(about.tunable, 1.0))
        query = Query({about.inputs[0].name: x}, y, probes=probes, mu=DIRECTION_MU, central=True, curvature=True)
        sides = model.ask(query).differences
        assert sides is not None
        return sides[..., 0]

    def passes(self, plain: Plain, x: Tensor, y: Tensor) -> Tensor:
        return self._passes(plain, x, y, (DIRECTION_MU, -DIRECTION_MU)).view(-1, 2)


@dataclass(frozen=True)
class ByInputs(_Counted):
    input: str
    subtracts = True

    def asked(self, model: RemoteModel, x: Tensor, y: Tensor) -> Tensor:
        probes = InputDirections(self.input, range(self.count))
        found: Tensor = model.differences(x, y, probes=probes, mu=MU, per_row=True)
        return found

    def passes(self, plain: Plain, x: Tensor, y: Tensor) -> Tensor:
        moved = (signs([seed], self.input, x.numel(), device=x.device).view(x.shape) for seed in range(self.count))
        losses = [F.cross_entropy(plain(x), y, reduction="none")]
        return _differences(losses + [F.cross_entropy(plain(x.add(u, alpha=MU)), y, reduction="none") for u in moved])


class Losses(_Counted):
    def asked(self, model: RemoteModel, x: Tensor, y: Tensor) -> Tensor:
        return model.loss(x, y)

    def passes(self, plain: Plain, x: Tensor, y: Tensor) -> Tensor:
        output = torch.cat([plain(part) for part in x.split(_BATCH)]) if self.count else None
        return torch.zeros(0) if output is None else F.cross_entropy(output, y, reduction="none").cpu()


class Votes(_Counted):
    """What certification asks for: labels under Gaussian noise."""

    def asked(self, model: RemoteModel, x: Tensor, y: Tensor) -> Tensor:
        name = model.description.inputs[0].name
        votes = model.ask(Query({name: x}, noise=Noise.of(name, SIGMA, range(len(x)), self.count))).votes
        assert votes is not None
        return votes

    def passes(self, plain: Plain, x: Tensor, y: Tensor) -> Tensor:
        rows = torch.arange(self.count * len(x), device=x.device) % len(x)
        batches = (x[part] for part in rows.split(_BATCH) if len(part))
        labels = [plain(batch.add_(torch.randn_like(batch), alpha=SIGMA)).argmax(1) for batch in batches]
        return torch.cat(labels).cpu() if labels else torch.zeros(0)


def places(indices: Tensor, weight: Tensor) -> Iterator[tuple[int, ...]]:
    """Flat indices as places in a weight, which may lie in memory in any order."""
    return zip(*(axis.tolist() for axis in torch.unravel_index(indices, weight.shape)), strict=True)


def _differences(losses: list[Tensor]) -> Tensor:
    return (torch.stack(losses)[1:] - losses[0]).cpu()
