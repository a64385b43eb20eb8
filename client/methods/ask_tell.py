"""Letting an optimiser from another library use an oracle."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt
import torch
from torch import nn

from ...core.plugin import Plugin
from ...protos.errors import NotFinite
from ..data import Batch
from ..model import RemoteModel
from ..scoring import Score
from ..training import Learner, Setting
from ..training.learner import Tensors
from .front_space import space_for
from .spaces import row_losses

Vector = npt.NDArray[np.floating[Any]]
_WORST = 1e12


class Optimiser(Protocol):
    """It starts at zero. `ask` must give the same number of points each time."""

    def ask(self) -> Sequence[Vector]: ...

    def tell(self, points: Sequence[Vector], losses: list[float]) -> object: ...


@dataclass(frozen=True)
class Problem:
    """`rate` is the first step size, and `losses` the number that the budget buys. `seed` is for all that is random."""

    dimension: int
    rate: float
    losses: int
    seed: int


@dataclass(frozen=True)
class AskTell:
    """As in `AskTell(lambda p: cma.CMAEvolutionStrategy(np.zeros(p.dimension), p.rate, {"seed": p.seed}))`.

    A point is one vector for all tunable tensors, each in units of its RMS. The points of one `ask` share a batch of
    `rows`. What has been learnt is the optimiser's `recommend()` if it has one, else the mean of the latest points.
    A checkpoint holds only the losses: resuming tells them to a new optimiser. `front` is as in `CrossAdam`.
    """

    start: Callable[[Problem], Optimiser]
    rate: float = 0.1
    rows: int = 32
    front: str | nn.Module | None = None

    def learner(self, setting: Setting) -> Learner:
        return _AskTell(self, setting)


class _AskTell:
    def __init__(self, method: AskTell, setting: Setting) -> None:
        self.space, self._setting, self.rate = space_for(setting, method.front), setting, method.rate
        self.rows, self.set_up_cost, self.default_steps = min(method.rows, setting.rows), 0, 1000
        self._origin = {name: x.detach().clone() for name, x in self.space.parameters.items()}
        self._sizes = [x.numel() for x in self._origin.values()]
        losses = (setting.budget or 1_000_000) // self.rows
        # Libraries take small seeds, and some read 0 as none.
        self._optimiser = method.start(Problem(sum(self._sizes), method.rate, losses, 1 + setting.seed % (2**31 - 2)))
        self._points, self._told = self._optimiser.ask(), list[list[float]]()
        self._learnt: Vector = np.zeros(sum(self._sizes))
        self.step_cost = self.rows * len(self._points)

    def set_up(self, model: RemoteModel, before: Score) -> None:
        """The optimiser makes no queries of its own."""

    def prepare(self, step: int) -> Batch:
        return self._setting.batch(step, self.rows)

    def measure(self, model: RemoteModel, batch: Batch, step: int) -> float:
        self._losses = [self._loss_at(point, model, batch) for point in self._points]
        return float(np.median(self._losses))

    def _loss_at(self, point: Vector, model: RemoteModel, batch: Batch) -> float:
        """A point that overflows is only a bad one: some optimisers try wild points on purpose."""
        try:
            loss = float(row_losses(self._at(point, model), batch, self._setting.loss).mean())
        except NotFinite:
            return _WORST
        return loss if loss < _WORST else _WORST

    def update(self, step: int, steps: int) -> None:
        self._tell(self._losses)

    def _tell(self, losses: list[float]) -> None:
        self._optimiser.tell(self._points, losses)
        self._told.append(losses)
        recommend = getattr(self._optimiser, "recommend", None)
        self._learnt = np.array(recommend() if recommend else np.mean(self._points, axis=0))
        self._points = self._optimiser.ask()

    def _at(self, point: Vector, model: RemoteModel) -> RemoteModel:
        self._move(point)
        return self.space.view(model)

    def _move(self, point: Vector) -> None:
        parts = torch.tensor(point, dtype=torch.float32).split(self._sizes)
        for (name, origin), part in zip(self._origin.items(), parts, strict=True):
            torch.add(origin, part.view_as(origin), alpha=self.space.scales[name], out=self.space.parameters[name].data)
        self.space.confine()

    def view(self, model: RemoteModel) -> RemoteModel:
        return self._at(self._learnt, model)

    def values(self) -> dict[str, torch.Tensor]:
        self._move(self._learnt)
        return self.space.values()

    def plugin(self, values: Tensors) -> Plugin:
        return self.space.plugin(values)

    def state(self) -> dict[str, torch.Tensor]:
        return {"losses": torch.tensor(self._told, dtype=torch.float64)}

    def restore(self, state: Tensors) -> None:
        for losses in state["losses"].tolist():
            self._tell(losses)
