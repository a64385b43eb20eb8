"""Tuning weights by Sparse-CGE: with Adam, and DeepZero as published."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from ...core import storage
from ...protos.errors import InvalidArgument
from ..data import Batch
from ..estimating.estimators import SparseCGE
from ..estimating.shares import kept_by_grasp, root_shares, zo_grasp
from ..model import RemoteModel
from ..scoring import Score
from ..training import Learner, Setting
from ..training.learner import Tensors
from ..training.optimisers import cosine
from .spaces import SpaceLoss, Weights, coordinate_mu
from .stepping import Stepper

USUAL_BUDGET = 2_000_000


@dataclass(frozen=True)
class SparseAdam:
    """Adam on a small active set that is redrawn every step, with each tensor's count growing as the root of its size.

    `rate` is the step size as a share of each tensor's RMS. What is left out is chosen from the budget, the size of
    the weights, and whether the model has learnt anything yet.
    """

    rows: int | None = None
    probes: int | None = None
    rate: float | None = None
    mu: float | None = None

    def learner(self, setting: Setting) -> Learner:
        return _SparseAdam(self, setting)


@dataclass(frozen=True)
class DeepZero:
    """The published recipe (Chen et al. 2024): ZO-GraSP's shares, SGD with momentum and a cosine, crops and flips.

    A budget stretches or shrinks its schedule: the warm-up takes 3/50 of the steps, and there are 10 active sets.
    """

    sparsity: float = 0.9
    rows: int = 256
    epochs: int = 50
    rate: float = 0.1
    momentum: float = 0.9
    weight_decay: float = 5e-4
    mu: float = 5e-3
    grasp_directions: int = 192
    augment: bool = True

    def learner(self, setting: Setting) -> Learner:
        return _DeepZero(self, setting)


class _SparseLearner(Stepper):
    """What the two share: a dense offset, and shares of it to probe."""

    shares: Mapping[str, float]

    def __init__(self, setting: Setting, augment: bool = False) -> None:
        super().__init__(setting, Weights(setting), augment)
        self.offset = self.space.parameters

    def estimate(self, model: RemoteModel, batch: Batch, active_set: int, mu: float) -> float:
        estimator = SparseCGE(self.offset, shares=self.shares, mu=mu, seed=self.setting.seed)
        estimator.step = active_set
        return estimator.estimate(SpaceLoss(self.space, model, batch))


class _SparseAdam(_SparseLearner):
    _TUNING_RATE, _FRESH_RATE = 0.025, 0.25

    def __init__(self, method: SparseAdam, setting: Setting) -> None:
        super().__init__(setting)
        model, size = setting.model.description, sum(self.sizes.values())
        budget = setting.budget or min(USUAL_BUDGET, 16_000 * size)
        self.shares = root_shares(self.sizes, method.probes or round(math.sqrt(budget / 2.5)))
        probes = sum(round(self.shares[name] * self.sizes[name]) for name in self.sizes)
        # Past a thousand steps, larger batches buy more than more steps; and batch statistics need some rows.
        rows = method.rows or min(256, max(8 if model.independent_rows else 32, budget // (1000 * (probes + 1))))
        self.rows = min(rows, setting.rows)
        self.step_cost, self.set_up_cost = self.rows * (probes + 1), 0
        self.default_steps = max(1, budget // self.step_cost)
        self.mu, self._asked_rate = method.mu or coordinate_mu(self.space), method.rate
        self._rate = torch.tensor(method.rate or self._TUNING_RATE, dtype=torch.float64)
        self.optimiser = self.scaled_adam()

    @property
    def rate(self) -> float:
        return float(self._rate)

    def set_up(self, model: RemoteModel, before: Score) -> None:
        classes = model.description.classes
        if self._asked_rate is None and before.accuracy is not None and before.accuracy < 1 / classes + 0.15:
            self._rate.fill_(self._FRESH_RATE)

    def measure(self, model: RemoteModel, batch: Batch, step: int) -> float:
        return self.estimate(model, batch, step, self.mu)

    def update(self, step: int, steps: int) -> None:
        self.take_step(self.rate * cosine(step, steps, 0.05))

    def state(self) -> dict[str, torch.Tensor]:
        return super().state() | {"rate": self._rate}

    def restore(self, state: Tensors) -> None:
        super().restore(state)
        self._rate = state["rate"].clone()


class _DeepZero(_SparseLearner):
    _ROWS_A_CLASS, _ACTIVE_SETS = 25, 10

    def __init__(self, method: DeepZero, setting: Setting) -> None:
        super().__init__(setting, method.augment)
        if not 0 <= method.sparsity < 1:
            raise InvalidArgument(f"sparsity is {method.sparsity}; it must be at least 0 and below 1")
        model, self._method = setting.model.description, method
        self.rows, self.shares = min(method.rows, setting.rows), {}
        self._grasp_rows = min(self._ROWS_A_CLASS * (model.classes or 10), setting.rows)
        probes = kept_by_grasp(self.offset, 1 - method.sparsity)
        self.step_cost = self.rows * (probes + 1)
        self.set_up_cost = 2 * self._grasp_rows * (method.grasp_directions + 1)
        self.default_steps = method.epochs * math.ceil(setting.rows / self.rows)
        self._active_set = torch.tensor(0)
        self._weights = setting.model.weights() if model.weights_shared else None
        self.optimiser = torch.optim.SGD(
            self.offset.values(), method.rate, method.momentum, weight_decay=method.weight_decay
        )

    def set_up(self, model: RemoteModel, before: Score) -> None:
        self.shares = zo_grasp(
            self.offset,
            SpaceLoss(self.space, model, self.setting.sample(self._grasp_rows)),
            density=1 - self._method.sparsity,
            weights=self._weights or model.description.scales,
            directions=self._method.grasp_directions,
            mu=self._method.mu,
            seed=self.setting.seed,
        )

    def measure(self, model: RemoteModel, batch: Batch, step: int) -> float:
        return self.estimate(model, batch, int(self._active_set), self._method.mu)

    def update(self, step: int, steps: int) -> None:
        # The optimiser decays the offset. With the weights known, their own share makes that a decay toward zero.
        for name, weight in (self._weights or {}).items():
            if (gradient := self.offset[name].grad) is not None:
                gradient.add_(weight, alpha=self._method.weight_decay)
        self.take_step(cosine(step, steps, 3 / 50))
        self._active_set.fill_((step + 1) * self._ACTIVE_SETS // steps)

    def state(self) -> dict[str, torch.Tensor]:
        shares = {name: torch.tensor(share, dtype=torch.float64) for name, share in self.shares.items()}
        return super().state() | storage.prefixed("shares", shares) | {"active_set": self._active_set}

    def restore(self, state: Tensors) -> None:
        super().restore(state)
        shares = storage.section("shares", state)
        self.shares = {name: float(shares[name]) for name in self.sizes if name in shares}
        self._active_set = state["active_set"].clone()
