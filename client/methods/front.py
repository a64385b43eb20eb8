"""Learning a front-end through `backward()`, for a model that offers nothing but losses."""

from dataclasses import dataclass, field, replace

import torch
from torch import nn

from ...core.devices import seeded
from ...core.query import Query
from ...core.signs import derive_seed
from ..data import Batch
from ..estimating.input_calibration import CALIBRATION_EVALUATIONS, calibrated, probing_state, restored_probing
from ..estimating.input_probing import InputProbing
from ..model import RemoteModel
from ..scoring import Score
from ..training import Learner, Setting
from ..training.learner import Tensors
from ..training.optimisers import cosine
from .front_space import Front
from .stepping import Stepper


@dataclass(frozen=True)
class FrontEndMethod:
    """`front` is "colour", "affine", "prompt" or any module, which is copied; "auto" is colour for images, else affine.

    `input` names the one to adapt, by default the first of floats. Adam's `rate` is by default 0.05 for the built-in
    front-ends, and 0.001 for a module.
    """

    front: str | nn.Module = "auto"
    input: str | None = None
    rows: int | None = None
    rate: float | None = None
    probing: InputProbing = field(default_factory=InputProbing)

    def learner(self, setting: Setting) -> Learner:
        return _FrontLearner(self, setting)


class _FrontLearner(Stepper):
    def __init__(self, method: FrontEndMethod, setting: Setting) -> None:
        self._front = Front(setting, method.front, method.input)
        super().__init__(setting, self._front)
        self._probing, self._name = method.probing, self._front.input
        if isinstance(method.front, nn.Module):
            self.plugin(self.values())  # a module that cannot be exported must fail before anything is spent
        self.rate = method.rate or (0.05 if isinstance(method.front, str) else 1e-3)
        self.optimiser = torch.optim.Adam(self._front.module.parameters(), self.rate)
        # About 200 steps if the budget allows, and larger batches rather than more.
        affordable = (setting.budget or 0) // (200 * self._passes)
        self.rows = min(method.rows or min(256, max(8 if setting.budget else 16, affordable)), setting.rows)
        self.set_up_cost, self.default_steps = CALIBRATION_EVALUATIONS, 200

    @property
    def _passes(self) -> int:
        """A server that cannot expand probes is asked for the unprobed pass a second time."""
        return self._probing.evaluations(self.setting.model.description, self._name, self._front.example) + 2

    @property
    def mu(self) -> float | None:
        return self._probing.mu

    @property
    def step_cost(self) -> int:
        return self.rows * self._passes

    def set_up(self, model: RemoteModel, before: Score) -> None:
        query = Query(self._front.sample.inputs, self._front.sample.targets, self.setting.loss)
        self._probing = calibrated(self._probing, model, query, self._name)

    def measure(self, model: RemoteModel, batch: Batch, step: int) -> float:
        seed, name = derive_seed(self.setting.seed, f"front-end {step}"), self._name
        assert batch.targets is not None
        self.optimiser.zero_grad()
        with seeded(seed), torch.enable_grad():  # for a module with dropout
            inputs = batch.inputs | {name: self._front.module.train()(batch.inputs[name].float())}
            probed = model.probing(replace(self._probing, seed=seed))
            loss = probed.loss(inputs, batch.targets, loss=self.setting.loss).mean()
            loss.backward()
        return float(loss.detach())

    def update(self, step: int, steps: int) -> None:
        self.take_step(cosine(step, steps, 0.05))

    def state(self) -> dict[str, torch.Tensor]:
        return super().state() | probing_state(self._probing)

    def restore(self, state: Tensors) -> None:
        super().restore(state)
        self._probing = restored_probing(self._probing, state)
