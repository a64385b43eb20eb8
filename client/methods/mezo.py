"""Tuning a large model by seeded steps, so that neither the traffic nor the client's memory grows with it."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from ...core.offset import Offset
from ...core.plugin import Plugin
from ...core.probes import WeightDirections
from ...core.query import Query
from ...protos.errors import NotFinite
from ..data import Batch
from ..estimating.calibration import Calibration
from ..estimating.estimators import step_seeds
from ..model import RemoteModel
from ..scoring import Score
from ..training import Learner, Setting
from ..training.learner import Tensors
from ..training.optimisers import cosine
from .calibrating import Calibrating, packed, unpacked
from .spaces import tunable_sizes, weight_gauge

_MOST_STEPS = 5000


@dataclass(frozen=True)
class MeZO:
    """Central RGE with plain SGD (Malladi et al. 2023), each tensor moving at the scale of its own values.

    The offset is a list of seeds and sizes. With a `rank`, it has that rank in each matrix, as in LoRA. The two sides
    of each probe also give the curvature along it, whose mean is the Hessian's trace: a step is `rate` over that.
    `mu` is a share of that scale, and is raised where the calibration finds the oracle noisy.
    """

    rank: int = 0
    rows: int = 16
    directions: int | None = None
    rate: float = 0.5
    mu: float = 2e-3

    def learner(self, setting: Setting) -> Learner:
        return _MeZO(self, setting)


class _MeZO:
    def __init__(self, method: MeZO, setting: Setting) -> None:
        tunable_sizes(setting.model.description)
        self._method, self._setting = method, setting
        self.rows, self.default_steps, self.rate = min(method.rows, setting.rows), 1000, method.rate
        self._count = method.directions or max(2, (setting.budget or 0) // (2 * self.rows * _MOST_STEPS))
        self.step_cost = self.rows * (2 * self._count + 1)
        self._calibrating = Calibrating(setting, setting.budget or self.default_steps * self.step_cost, most_batches=4)
        self.set_up_cost = self._calibrating.cost
        self.calibration: Calibration | None = None
        self._start = Offset(setting.model.offset.dense, WeightDirections([], {}, method.rank, setting.seed))
        self._offset = self._start
        self._curvatures: list[float] = []

    @property
    def mu(self) -> float:
        found = self.calibration
        return (
            self._method.mu if found is None or found.smooth else max(self._method.mu, found.clear_mu, found.trace_mu)
        )

    def set_up(self, model: RemoteModel, before: Score) -> None:
        self.calibration, self.set_up_cost = self._calibrating.run(model, weight_gauge)

    def prepare(self, step: int) -> Batch:
        return self._setting.batch(step, self.rows)

    def measure(self, model: RemoteModel, batch: Batch, step: int) -> float:
        setting, mu = self._setting, self.mu
        probes = WeightDirections(step_seeds(setting.seed, step, self._count), {}, self._method.rank, setting.seed)
        query = Query(batch.inputs, batch.targets, setting.loss, want_losses=True, probes=probes, mu=mu, central=True)
        answer = self.view(model).ask(replace(query, curvature=True))
        assert answer.differences is not None and answer.losses is not None
        if not answer.differences.isfinite().all():
            raise NotFinite("the loss is no longer finite; the step size may be too large")
        self._seeds, self._slopes = probes.seeds, answer.across()[:, 0].double() / (2 * mu)
        self._curvature = float((answer.differences.double().sum(1) / mu**2).abs().mean())
        return float(answer.losses.mean())

    def update(self, step: int, steps: int) -> None:
        self._curvatures.append(self._curvature)
        # A sharp batch shortens its own step, as well as raising the mean.
        trace = max(float(np.mean(self._curvatures[-50:])), self._curvature, 1e-12)
        sizes = -self.rate * cosine(step, steps, 0.05) / trace * self._slopes
        self._offset = self._up_to(step).stepped(self._seeds, sizes.tolist())

    def retreat(self, values: Tensors, factor: float) -> None:
        self._offset = self._replayed(self._start, values) if values else self._start
        self.rate, self._curvatures = self.rate * factor, []

    def _up_to(self, step: int) -> Offset:
        """A size's place tells its seed, so the steps that a retreat took back stay in the list with a size of 0."""
        if not (missing := step * self._count - len(self._offset.sizes)):
            return self._offset
        sizes = torch.tensor([*self._offset.sizes, *[0.0] * missing], dtype=torch.float64)
        return self._replayed(self._start, {"sizes": sizes})

    def view(self, model: RemoteModel) -> RemoteModel:
        return model.at(self._offset)

    def values(self) -> dict[str, torch.Tensor]:
        return {"sizes": torch.tensor(self._offset.sizes, dtype=torch.float64)}

    def plugin(self, values: Tensors) -> Plugin:
        model = self._setting.model.description
        return Plugin(model.version, self._replayed(Offset({}, self._start.steps), values).expanded(model))

    def state(self) -> dict[str, torch.Tensor]:
        numbers = {"curvatures": self._curvatures, "rate": self.rate}
        kept = {name: torch.tensor(value, dtype=torch.float64) for name, value in numbers.items()}
        return self.values() | kept | packed(self.calibration, self.set_up_cost)

    def restore(self, state: Tensors) -> None:
        self._offset, self._curvatures = self._replayed(self._start, state), state["curvatures"].tolist()
        self.rate = float(state.get("rate", self.rate))
        self.calibration, self.set_up_cost = unpacked(state)

    def _replayed(self, start: Offset, values: Tensors) -> Offset:
        steps = range(len(values["sizes"]) // self._count)
        seeds = [seed for step in steps for seed in step_seeds(self._setting.seed, step, self._count)]
        return start.stepped(seeds, values["sizes"].tolist())
