"""The Gaussian mechanism over K teachers. docs/privacy.md has the proof, which rests on `Grid.contribution` alone:
whatever two answers it is given, its results lie at most SENSITIVITY apart.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from ...core import private_noise
from ...core.private_noise import SENSITIVITY, Integers

Floats = npt.NDArray[np.float64]

# Rounding in the projection must not carry an honest answer over the edge, where it would count as the default.
_INSIDE = 1 - 1e-9


@dataclass(frozen=True)
class Grid:
    """Where answers of [rows, values] are confined, as integers. All of it comes from the query, so it is public.

    With `simplex`, each row is a distribution, and the tighter of the two bounds is used: Δ = min(2·radius, √(2·rows)).
    """

    centre: Floats
    radius: float
    simplex: bool

    @property
    def by_ball(self) -> bool:
        return not self.simplex or 2 * self.radius < math.sqrt(2 * len(self.centre))

    @property
    def scale(self) -> float:
        """Integers to a unit of the answer."""
        return SENSITIVITY / (2 * self.radius) if self.by_ball else math.isqrt(SENSITIVITY**2 // (2 * len(self.centre)))

    @property
    def origin(self) -> Floats:
        return self.centre if self.by_ball else np.zeros_like(self.centre)

    def contribution(self, answer: Floats) -> Integers:
        """One teacher's part of the sum. A row that is not finite counts as the centre's."""
        step = np.where(np.isfinite(answer).all(1, keepdims=True), answer - self.centre, 0)
        if (norm := math.sqrt(np.square(step).sum())) > self.radius * _INSIDE:
            step *= self.radius * _INSIDE / norm
        point = (step if self.by_ball else np.maximum(self.centre + step, 0)) * self.scale
        # Casting rounds toward zero. The clip keeps what `allows` computes far from overflow.
        whole = np.clip(np.nan_to_num(point), -SENSITIVITY, SENSITIVITY).astype(np.int64)
        return whole if self.allows(whole) else np.zeros_like(whole)

    def allows(self, whole: Integers) -> bool:
        """Membership of a set whose diameter is at most SENSITIVITY, and which holds zero. The test is exact."""
        if self.by_ball:
            # float64 adds whole numbers exactly up to 2**53, and a sum of squares that passes that stays above it.
            return bool(np.square(whole.astype(np.float64)).sum() <= (SENSITIVITY // 2) ** 2)
        return bool(whole.min() >= 0 and whole.sum(1).max() <= self.scale)


def release(answers: Iterable[Floats], teachers: int, grid: Grid, mu: float) -> tuple[Floats, float]:
    """The mean of the teachers' clipped answers with noise that makes it μ-private, and that noise's sd."""
    total = np.zeros(grid.centre.shape, np.int64)
    for answer in answers:
        # A warning of overflow, on stderr or as an error, would depend on a teacher.
        with np.errstate(all="ignore"):
            total += grid.contribution(answer)
    unit = 1 / (teachers * grid.scale)
    return grid.origin + private_noise.noised(total, mu) * unit, SENSITIVITY / mu * unit
