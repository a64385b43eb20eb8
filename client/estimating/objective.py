"""What an estimator measures: a loss on one batch, behind an oracle or in a local function."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar, runtime_checkable

import torch

from ...core.probes import WeightCoordinates, WeightProbes

Parameters = Mapping[str, torch.Tensor]
T = TypeVar("T")


@runtime_checkable
class Objective(Protocol):
    def measure(
        self, parameters: Parameters, probes: WeightProbes, mu: float, central: bool
    ) -> tuple[float, torch.Tensor]:
        """The loss at the parameters, and [probes] differences: from that loss or, if `central`, from that at −μ."""


@dataclass(frozen=True)
class LocalLoss:
    """A function of no arguments that reads the parameters, such as `lambda: F.cross_entropy(net(x), y)`."""

    function: Callable[[], torch.Tensor | float]

    def measure(
        self, parameters: Parameters, probes: WeightProbes, mu: float, central: bool
    ) -> tuple[float, torch.Tensor]:
        base, sides = self.sides(parameters, probes, (mu, -mu) if central else (mu,))
        return base, sides[:, 0] - sides[:, 1] if central else sides[:, 0]

    @torch.no_grad()
    def sides(self, parameters: Parameters, probes: WeightProbes, mus: Sequence[float]) -> tuple[float, torch.Tensor]:
        """The loss, and the differences from it: [probes, mus]."""
        base = float(self.function())
        losses = [probed(parameters, probes, mu, lambda: float(self.function())) for mu in mus]
        return base, torch.tensor(losses, dtype=torch.float64).T - base


@torch.no_grad()
def probed(parameters: Parameters, probes: WeightProbes, mu: float, read: Callable[[], T]) -> list[T]:
    """What `read` gives with the parameters moved by each probe in turn.

    Values are put back from copies: subtracting the probe again would let them drift.
    """
    results = []
    for moves in _moves(parameters, probes, mu):
        kept = [view.clone() for view, _ in moves]
        try:
            for view, move in moves:
                view.add_(move)
            results.append(read())
        finally:
            for (view, _), values in zip(moves, kept, strict=True):
                view.copy_(values)
    return results


def _moves(
    parameters: Parameters, probes: WeightProbes, mu: float
) -> Iterator[list[tuple[torch.Tensor, torch.Tensor | float]]]:
    if isinstance(probes, WeightCoordinates):
        for name, indices in probes.indices.items():
            parameter = parameters[name]
            for place in torch.stack(torch.unravel_index(indices, parameter.shape or (1,)), 1).tolist():
                yield [(parameter[tuple(place)] if parameter.ndim else parameter, mu)]
        return
    for number in range(len(probes)):
        named, one = [(parameters[name], name) for name in probes.scales], slice(number, number + 1)
        yield [(x, mu * probes.vectors(one, name, x.shape, x.device)[0].to(x)) for x, name in named]


def as_objective(objective: Objective | Callable[[], torch.Tensor | float]) -> Objective:
    return objective if isinstance(objective, Objective) else LocalLoss(objective)
