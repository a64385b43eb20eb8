"""What an estimator measures: a loss on one batch, behind an oracle or in a local function."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch

from ..core.probes import WeightCoordinates, WeightProbes

Parameters = Mapping[str, torch.Tensor]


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
        with torch.no_grad():
            base = float(self.function())
            plus = torch.tensor(list(self._losses(parameters, probes, mu)), dtype=torch.float64)
            minus = torch.tensor(list(self._losses(parameters, probes, -mu)), dtype=torch.float64) if central else base
        return base, plus - minus

    def _losses(self, parameters: Parameters, probes: WeightProbes, mu: float) -> Iterator[float]:
        if isinstance(probes, WeightCoordinates):
            for name, indices in probes.indices.items():
                parameter = parameters[name]
                places = torch.stack(torch.unravel_index(indices, parameter.shape or (1,)), 1).tolist()
                for place in places:
                    yield self._moved([(parameter[tuple(place)] if parameter.ndim else parameter, mu)])
            return
        for number in range(len(probes)):
            moves = [(parameters[name], name) for name in probes.scales]
            one = slice(number, number + 1)
            yield self._moved([(x, mu * probes.vectors(one, name, x.shape, x.device)[0].to(x)) for x, name in moves])

    def _moved(self, moves: list[tuple[torch.Tensor, torch.Tensor | float]]) -> float:
        """Values are put back from copies: subtracting the probe again would let them drift."""
        kept = [view.clone() for view, _ in moves]
        try:
            for view, move in moves:
                view.add_(move)
            return float(self.function())
        finally:
            for (view, _), values in zip(moves, kept, strict=True):
                view.copy_(values)


def as_objective(objective: Objective | Callable[[], torch.Tensor | float]) -> Objective:
    return objective if isinstance(objective, Objective) else LocalLoss(objective)
