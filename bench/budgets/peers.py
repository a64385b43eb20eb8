"""Optimisers from other libraries, in the form that `AskTell` takes. They need the extra `peers`."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ...client.methods.ask_tell import Problem, Vector
from ...client.training.optimisers import cosine

_POINTS = 16
_LARGEST_FULL_COVARIANCE = 200


class Pycma:
    """CMA-ES, with a diagonal covariance where a full one would be slow to learn."""

    def __init__(self, problem: Problem) -> None:
        import cma

        random = np.random.default_rng(problem.seed)
        options = {"seed": math.nan, "randn": lambda *shape: random.standard_normal(shape), "verbose": -9}
        options["CMA_diagonal"] = problem.dimension > _LARGEST_FULL_COVARIANCE
        self._strategy = cma.CMAEvolutionStrategy(np.zeros(problem.dimension), problem.rate, options)
        self.ask, self.tell = self._strategy.ask, self._strategy.tell

    def recommend(self) -> Vector:
        return np.array(self._strategy.mean)


class Nevergrad:
    """Its wizard NGOpt, which is told the budget and that losses are noisy, and picks an algorithm."""

    def __init__(self, problem: Problem) -> None:
        import nevergrad

        space = nevergrad.p.Array(init=np.zeros(problem.dimension)).set_mutation(sigma=problem.rate)
        space.random_state, space.function.deterministic = np.random.RandomState(problem.seed), False
        self._wizard = nevergrad.optimizers.NGOpt(space, budget=problem.losses, num_workers=_POINTS)

    def ask(self) -> list[Vector]:
        with warnings.catch_warnings(action="ignore"):  # of the internals of the algorithms that it picks
            self._asked = [self._wizard.ask() for _ in range(_POINTS)]
        return [candidate.value for candidate in self._asked]

    def tell(self, points: Sequence[Vector], losses: list[float]) -> None:
        with warnings.catch_warnings(action="ignore"):
            for candidate, loss in zip(self._asked, losses, strict=True):
                self._wizard.tell(candidate, loss)

    def recommend(self) -> Vector:
        return np.array(self._wizard.recommend().value)


class Torchzero:
    """Randomised finite differences with Adam, under a cosine schedule.

    It calls a function rather than asking. So a scout with the same seed and no update lists the points of a step, and
    the optimiser is then given their losses in that order.
    """

    def __init__(self, problem: Problem, mu: float, central: bool) -> None:
        import torchzero

        def optimiser(point: torch.Tensor, *modules: Any) -> Any:
            formula, count = ("central", _POINTS // 2) if central else ("forward", _POINTS)
            return torchzero.Optimizer(
                [point], torchzero.m.RandomizedFDM(mu, count, formula, seed=problem.seed), *modules
            )

        self._point, self._scouted = (
            torch.zeros(problem.dimension, dtype=torch.float64, requires_grad=True) for _ in "ab"
        )
        self._scout = optimiser(self._scouted, torchzero.m.LR(0))
        self._optimiser = optimiser(self._point, torchzero.m.Adam(), torchzero.m.LR(problem.rate))
        self._rate, self._step, self._steps = problem.rate, 0, max(2, problem.losses // (_POINTS + (not central)))

    def ask(self) -> list[Vector]:
        points: list[Vector] = []

        def note() -> float:
            points.append(self._scouted.detach().numpy().copy())
            return 0.0

        self._scouted.detach().copy_(self._point.detach())
        self._scout.step(_closure(note))
        return points

    def tell(self, points: Sequence[Vector], losses: list[float]) -> None:
        self._optimiser.param_groups[0]["lr"] = self._rate * cosine(min(self._step, self._steps), self._steps, 0.05)
        self._optimiser.step(_closure(iter(losses).__next__))
        self._step += 1

    def recommend(self) -> Vector:
        return self._point.detach().numpy().copy()


def _closure(loss: Callable[[], float]) -> Callable[..., torch.Tensor]:
    return lambda backward=True: torch.tensor(loss(), dtype=torch.float64)
