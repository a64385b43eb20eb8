"""What a method moves, and the usual such space: offsets to the tunable tensors."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from ...core.description import Description
from ...core.offset import Offset
from ...core.permissions import how_to_grant
from ...core.plugin import Plugin, summed
from ...core.probes import WeightDirections, WeightProbes
from ...core.query import Answer, Query
from ...protos.errors import InvalidArgument
from ..data import Batch
from ..estimating.calibration import Gauge
from ..estimating.objective import Parameters
from ..model import RemoteModel
from ..training import Setting
from ..training.learner import Tensors

Batches = Callable[[int], Batch]


class Space(Protocol):
    """`scales` is the size of each parameter's values. `largest_mu` is the most that a probe may move one."""

    section: str  # of a checkpoint
    by_description: bool  # whether the oracle makes the probes, so that the parameters stay put during a query
    parameters: Mapping[str, torch.Tensor]
    scales: Mapping[str, float]
    largest_mu: float

    def differences(
        self, model: RemoteModel, batch: Batch, probes: WeightProbes, mu: float, central: bool, per_row: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The losses, [rows], and their differences, [probes, sides, rows or 1], where the parameters now are."""

    def gauge(self, model: RemoteModel, loss: str, batches: Batches) -> Gauge: ...

    def confine(self) -> None:
        """Keep the parameters within the owner's limits."""

    def view(self, model: RemoteModel) -> RemoteModel: ...

    def values(self) -> dict[str, torch.Tensor]: ...

    def load(self, values: Tensors) -> None:
        """No values stand for those of the start."""

    def plugin(self, values: Tensors) -> Plugin: ...


def tunable_sizes(model: Description) -> dict[str, int]:
    if not model.tunable:
        grant = how_to_grant(model, "tuning")
        raise InvalidArgument(f"the owner has made no tensor tunable for you; {grant}. The method front-end needs none")
    return {name: tensor.size for name, tensor in model.tunable.items()}


def dimension(model: Description, space: Space | None) -> int:
    """The values to learn. A method that keeps its offset as seeds has no space."""
    return sum(x.numel() for x in space.parameters.values()) if space else sum(tunable_sizes(model).values())


def coordinate_mu(space: Space) -> float:
    """For a smooth loss. Small weights meet large inputs, so a probe must stay well below them."""
    matrices = [space.scales[name] for name, parameter in space.parameters.items() if parameter.ndim > 1]
    return max(1e-9, min([5e-3, space.largest_mu, *(scale / 4 for scale in matrices)]))


@dataclass(frozen=True)
class SpaceLoss:
    """An `Objective` for the space's own parameters."""

    space: Space
    model: RemoteModel
    batch: Batch

    def measure(
        self, parameters: Parameters, probes: WeightProbes, mu: float, central: bool
    ) -> tuple[float, torch.Tensor]:
        losses, sides = self.space.differences(self.model, self.batch, probes, mu, central, per_row=False)
        return float(losses.mean()), across(sides)[:, 0]


def across(sides: torch.Tensor) -> torch.Tensor:
    return Answer(differences=sides).across()


def row_losses(model: RemoteModel, batch: Batch, loss: str) -> torch.Tensor:
    losses = model.ask(Query(batch.inputs, batch.targets, loss, want_losses=True)).losses
    assert losses is not None
    return losses


def _asked(model: RemoteModel, batch: Batch, loss: str, **probing: Any) -> tuple[torch.Tensor, torch.Tensor]:
    answer = model.ask(Query(batch.inputs, batch.targets, loss, want_losses=True, **probing))
    assert answer.losses is not None and answer.differences is not None
    return answer.losses, answer.differences


def weight_gauge(model: RemoteModel, loss: str, batches: Batches) -> Gauge:
    """It sends seeds alone, so it suits a model of any size."""

    def gauge(batch: int, seeds: Sequence[int], mu: float, shift: int | None = None) -> tuple[float, torch.Tensor]:
        view = model if shift is None else model.at(Offset(model.offset.dense).stepped([shift], [mu]))
        probes = WeightDirections(seeds, {})
        losses, sides = _asked(view, batches(batch), loss, probes=probes, mu=mu, central=True, curvature=True)
        return float(losses.mean()), sides[..., 0]

    return gauge


class Weights:
    section, by_description = "offset", True
    gauge = staticmethod(weight_gauge)

    def __init__(self, setting: Setting) -> None:
        self._about, self._loss = setting.model.description, setting.loss
        tunable_sizes(self._about)
        self.parameters: Mapping[str, torch.Tensor] = setting.model.zero_offset()
        self.scales: Mapping[str, float] = self._about.scales
        self.largest_mu, self._start = self._about.limits.weight_probe, setting.model.offset.dense
        self._offset, self._viewed = Offset(), dict[str, torch.Tensor]()

    def differences(
        self, model: RemoteModel, batch: Batch, probes: WeightProbes, mu: float, central: bool, per_row: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return _asked(self.view(model), batch, self._loss, probes=probes, mu=mu, central=central, per_row=per_row)

    def confine(self) -> None:
        if (limit := self._about.limits.offset * (1 - 1e-6)) < math.inf:  # float32 must not round past it
            for parameter in self.parameters.values():
                parameter.detach().clamp_(-limit, limit)

    def view(self, model: RemoteModel) -> RemoteModel:
        """Queries at one place share an `Offset`, which is then copied and hashed once."""
        if not self._viewed or not all(torch.equal(x, self._viewed[name]) for name, x in self.parameters.items()):
            values = self.values()
            self._offset, self._viewed = Offset(summed(self._start, values)), values
        return model.at(self._offset)

    def values(self) -> dict[str, torch.Tensor]:
        return {name: parameter.detach().clone() for name, parameter in self.parameters.items()}

    def load(self, values: Tensors) -> None:
        for name, parameter in self.parameters.items():
            parameter.detach().copy_(values[name] if values else torch.zeros(()))

    def plugin(self, values: Tensors) -> Plugin:
        return Plugin(self._about.version, values)
