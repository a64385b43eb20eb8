"""The part of a learner that an optimiser and a space settle between them."""

from typing import Any

import torch

from ...core import storage
from ...core.plugin import Plugin
from ..model import RemoteModel
from ..training import Setting
from ..training.learner import Tensors
from ..training.optimisers import optimiser_state, restore_optimiser, scheduled_step
from .augmenting import augmented
from .spaces import Space


class Stepper:
    optimiser: torch.optim.Optimizer
    rows: int

    def __init__(self, setting: Setting, space: Space, augment: bool = False) -> None:
        self.setting, self.space, self._augment, self._pace = setting, space, augment, 1.0
        self.sizes = {name: parameter.numel() for name, parameter in space.parameters.items()}

    def prepare(self, step: int) -> Any:
        batch = self.setting.batch(step, self.rows)
        return augmented(batch, self.setting, step) if self._augment else batch

    def scaled_adam(self, **settings: Any) -> torch.optim.Optimizer:
        """Its steps are shares of each tensor's scale. Those are coarse, so a few groups hold all the tensors."""
        groups: dict[float, list[torch.Tensor]] = {}
        for name, scale in self.space.scales.items():
            groups.setdefault(scale, []).append(self.space.parameters[name])
        return torch.optim.Adam([{"params": groups[scale], "lr": scale} for scale in groups], foreach=True, **settings)

    def take_step(self, factor: float) -> None:
        scheduled_step(self.optimiser, factor * self._pace)
        self.space.confine()

    def retreat(self, values: Tensors, factor: float) -> None:
        self.space.load(values)
        self.optimiser.state.clear()
        self._pace *= factor

    def view(self, model: RemoteModel) -> RemoteModel:
        return self.space.view(model)

    def values(self) -> dict[str, torch.Tensor]:
        return self.space.values()

    def plugin(self, values: Tensors) -> Plugin:
        return self.space.plugin(values)

    def state(self) -> dict[str, torch.Tensor]:
        optimiser = optimiser_state(self.optimiser, self.space.parameters.values())
        pace = {"pace": torch.tensor(self._pace, dtype=torch.float64)}
        return storage.prefixed(self.space.section, self.values()) | optimiser | pace

    def restore(self, state: Tensors) -> None:
        self.space.load(storage.section(self.space.section, state))
        restore_optimiser(self.optimiser, self.space.parameters.values(), state)
        self._pace = float(state.get("pace", 1.0))
