"""A method from an estimator and an optimiser of one's own choice."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from ..data import Batch
from ..estimating.estimators import Estimator
from ..model import RemoteModel
from ..scoring import Score
from ..training import Learner, Setting
from ..training.optimisers import cosine
from .front_space import space_for
from .spaces import SpaceLoss
from .stepping import Stepper

_COSINE = functools.partial(cosine, warm_up=0.05)


@dataclass(frozen=True)
class Recipe:
    """As in `Recipe(partial(RGE, directions=8), partial(torch.optim.SGD, momentum=0.9), rate=0.01)`.

    It calls `estimator(parameters, mu=, seed=)` and `optimiser(parameters, lr=rate)`. `schedule(step, steps)` scales
    the rate, and μ falls as the step's number to the power `mu_decay`. `front` is as in `CrossAdam`.
    """

    estimator: Callable[..., Estimator]
    optimiser: Callable[..., torch.optim.Optimizer] = torch.optim.SGD
    rate: float = 0.01
    rows: int = 16
    mu: float = 5e-3
    schedule: Callable[[int, int], float] = _COSINE
    mu_decay: float = 0.0
    augment: bool = False
    front: str | nn.Module | None = None

    def learner(self, setting: Setting) -> Learner:
        return RecipeLearner(self, setting)


class RecipeLearner(Stepper):
    def __init__(self, recipe: Recipe, setting: Setting) -> None:
        super().__init__(setting, space_for(setting, recipe.front), recipe.augment)
        self.recipe, self.rate, self.mu = recipe, recipe.rate, recipe.mu
        self.estimator = recipe.estimator(self.space.parameters, mu=recipe.mu, seed=setting.seed)
        self.optimiser = recipe.optimiser(list(self.space.parameters.values()), lr=recipe.rate)
        self.rows, self.set_up_cost, self.default_steps = min(recipe.rows, setting.rows), 0, 1000
        self.step_cost = self.rows * self.estimator.passes

    def set_up(self, model: RemoteModel, before: Score) -> None:
        """A recipe's settings are all given."""

    def measure(self, model: RemoteModel, batch: Batch, step: int) -> float:
        self.estimator.step, self.estimator.mu = step, self.mu / (step + 1) ** self.recipe.mu_decay
        return self.estimator.estimate(SpaceLoss(self.space, model, batch))

    def update(self, step: int, steps: int) -> None:
        self.take_step(self.recipe.schedule(step, steps))
