"""Sparse-CGE on what ZO-GraSP picks: the ways that DeepZero's paper compares."""

from dataclasses import dataclass
from typing import Literal

import torch

from ...client import RemoteModel, Score, SparseCGE
from ...client.data import Batch
from ...client.estimating.estimators import Estimator
from ...client.estimating.shares import grasp_scores, kept_by_grasp, strongest
from ...client.methods.recipe import Recipe, RecipeLearner
from ...client.methods.spaces import SpaceLoss
from ...client.training import Learner, Setting
from ...client.training.learner import Tensors
from ...core import storage
from ...core.probes import WeightCoordinates

DENSITY = 0.1
_MASKS, _SHARE, _PUBLISHED_ROWS, _PUBLISHED_DIRECTIONS = 5, 0.1, 250, 192


def thinly(parameters: Tensors, *, mu: float, seed: int, central: bool = False) -> Estimator:
    """The same share of every matrix, and all of each bias and norm."""
    shares = {name: DENSITY if x.ndim > 1 else 1.0 for name, x in parameters.items()}
    return SparseCGE(parameters, shares=shares, mu=mu, seed=seed, central=central)


@dataclass(frozen=True)
class Grasped(Recipe):
    """It keeps each tensor's "shares" of ZO-GraSP's mask, or that mask "fixed", or has it "recomputed" 5 times in all.

    ZO-GraSP takes its published rows and directions, or fewer of both if they would cost over a tenth of the budget.
    """

    keep: Literal["shares", "fixed", "recomputed"] = "shares"

    def learner(self, setting: Setting) -> Learner:
        return _Grasped(self, setting)


class _Grasped(RecipeLearner):
    def __init__(self, recipe: Grasped, setting: Setting) -> None:
        super().__init__(recipe, setting)
        self._keep, self._masks = recipe.keep, _MASKS if recipe.keep == "recomputed" else 1
        each = _SHARE * (setting.budget or self.default_steps * self.step_cost) / (2 * self._masks)
        self._rows = int(min(_PUBLISHED_ROWS, setting.rows, max(2, each**0.5 / 2)))
        self._directions = int(min(_PUBLISHED_DIRECTIONS, max(1, each / self._rows - 1)))
        self.set_up_cost = self._masks * 2 * self._rows * (self._directions + 1)
        probes = kept_by_grasp(self.space.parameters, DENSITY)
        self.step_cost = self.rows * (probes * (1 + self.estimator.central) + 1)
        self._weights = setting.model.weights() if setting.model.description.weights_shared else None
        self._mask: dict[str, torch.Tensor] = {}
        self._due = 0  # the number of the mask that the next step needs, if it is yet to be made

    def set_up(self, model: RemoteModel, before: Score) -> None:
        self._use(self._grasp(model, 0))

    def measure(self, model: RemoteModel, batch: Batch, step: int) -> float:
        if self._due:
            self._use(self._grasp(model, self._due))
        return super().measure(model, batch, step)

    def update(self, step: int, steps: int) -> None:
        super().update(step, steps)
        now, following = step * self._masks // steps, (step + 1) * self._masks // steps
        self._due = following if now < following < self._masks else 0

    def _grasp(self, model: RemoteModel, number: int) -> dict[str, torch.Tensor]:
        parameters, objective = self.space.parameters, SpaceLoss(self.space, model, self.setting.sample(self._rows))
        known = self._weights and {name: self._weights[name] + x.detach() for name, x in parameters.items()}
        seed = (self.setting.seed + number) % (1 << 64)
        scores = grasp_scores(
            parameters,
            objective,
            weights=known or self.space.scales,
            directions=self._directions,
            mu=self.mu,
            seed=seed,
        )
        return {name: kept for name, kept in strongest(parameters, scores, DENSITY).items() if len(kept)}

    def _use(self, mask: dict[str, torch.Tensor]) -> None:
        self._mask = mask
        if self._keep == "shares":
            shares = {name: len(kept) / self.sizes[name] for name, kept in mask.items()}
            self.estimator.choose = SparseCGE(self.space.parameters, shares=shares, seed=self.setting.seed).choose
        else:
            self.estimator.choose = lambda step: WeightCoordinates(mask)

    def state(self) -> dict[str, torch.Tensor]:
        return super().state() | storage.prefixed("mask", self._mask) | {"due": torch.tensor(self._due)}

    def restore(self, state: Tensors) -> None:
        super().restore(state)
        self._due, mask = int(state["due"]), storage.section("mask", state)
        if mask:
            self._use({name: mask[name] for name in self.sizes if name in mask})
