"""Measuring a loss's noise and curvature with a few probes, so that μ and the step size need no tuning.

Directions are ±1 times each tensor's scale. So every μ here is a share of that scale, and the Hessian is that of the
loss in those units.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from ...core.probes import WeightDirections
from ...protos.errors import NoSignal, NotFinite
from .estimators import step_seeds
from .objective import LocalLoss, Parameters, probed

_LADDER = tuple(2.0**power for power in (-12, -11, -9, -8, -7, -6, -5, -4, -3, -2, -1, 0))
# On a ReLU network the curvature depends on μ, so it is measured at about the length of some steps.
_STEP_SCALES = (2.0**-5, 2.0**-3, 2.0**-1)
_DIRECTIONS = 4
_PASSES = 2 * _DIRECTIONS + 1
_CLEAR = 10  # times the noise
_SMALLEST_MU = 1e-4


class Gauge(Protocol):
    def __call__(
        self, batch: int, seeds: Sequence[int], mu: float, shift: int | None = None
    ) -> tuple[float, torch.Tensor]:
        """The loss of a numbered batch, and its differences at ±μ along each seed's direction: [seeds, 2].

        With `shift`, all is measured from μ along that seed's direction.
        """


@dataclass(frozen=True)
class Calibration:
    """`noise` is the standard deviation of a loss, be it from chance, from rounding or from a staircase.

    The loss is `smooth` if the smallest probes stand clear of that; else `clear_mu` is the first size that does.
    `trace` was measured with probes of `trace_mu`, and has the standard error `trace_error`. `curvature` is the RMS
    of uᵀHu, whose mean is the trace.
    """

    loss: float
    noise: float
    smooth: bool
    clear_mu: float
    trace: float
    trace_error: float
    curvature: float
    trace_mu: float

    @property
    def mu(self) -> float:
        """For one-sided directions: it minimises their squared error, 2·noise²/μ² + μ²·curvature²/4."""
        best = (8 * self.noise**2 / self.curvature**2) ** 0.25 if self.curvature else self.clear_mu
        return min(max(best, _SMALLEST_MU), _LADDER[-1])

    @property
    def reach(self) -> float:
        """The size of a random move that would double the loss."""
        trace = max(self.trace, self.trace_error)
        return math.sqrt(2 * abs(self.loss) / trace) if trace else math.inf

    def step(self, top_eigenvalue: float, directions: int = 1) -> float:
        """For plain RGE: the step that surely lowers a quadratic. The classical one has d·L for the trace."""
        bound = max(self.trace, self.trace_error) + (directions + 1) * top_eigenvalue
        return directions / bound if bound > 0 else math.inf


def calibration_passes(batches: int) -> int:
    """The most that `calibrate` takes. A smooth loss needs two of the ladder's twelve rungs."""
    return (len(_LADDER) + len(_STEP_SCALES) + batches) * _PASSES


def calibrate(gauge: Gauge, *, batches: int = 32, largest_mu: float = math.inf, seed: int = 0) -> Calibration:
    """Measure the noise on one batch, and the Hessian's trace along four fresh directions on each of `batches`."""
    shrink = min(1.0, largest_mu / _LADDER[2])
    ladder = [mu * shrink for mu in _LADDER if mu * shrink <= largest_mu]
    seeds = step_seeds(seed, -1, _DIRECTIONS)
    noise, clear_mu = _noise((mu, gauge(0, seeds, mu)[1].double()) for mu in ladder)
    smooth = clear_mu == ladder[1]

    for size in _STEP_SCALES:
        mu = min(size, ladder[-1])
        if smooth or gauge(0, seeds, mu)[1].sum(1).mean().abs() > 2 * _CLEAR * noise:
            break
    found = [gauge(batch, step_seeds(seed, -2 - batch, _DIRECTIONS), mu) for batch in range(batches)]
    curvatures = torch.stack([sides.double().sum(1) for _, sides in found]) / mu**2
    if not curvatures.isfinite().all():
        raise NotFinite(f"probes of {mu:g} of the weights' size make the loss NaN or infinite")
    loss, error = sum(loss for loss, _ in found) / batches, float(curvatures.mean(1).std()) / math.sqrt(batches)
    return Calibration(loss, noise, smooth, clear_mu, float(curvatures.mean()), error, _rms(curvatures), mu)


def _noise(rungs: Iterator[tuple[float, torch.Tensor]]) -> tuple[float, float]:
    """The noise, and the first μ whose differences stand clear of it or, failing that, the clearest.

    A central difference at 2μ is twice that at μ, but for terms in μ³ and √10 times the noise.
    """
    clarity: dict[tuple[float, float], float] = {}
    residuals: list[torch.Tensor] = []
    for (mu, near), (larger, far) in itertools.pairwise(rungs):
        if not far.isfinite().all():
            break
        if larger == 2 * mu and far.any():
            residuals.append((far - 2 * near).diff(dim=1))
            # The rungs below help: by itself, the first to seem clear is often one whose noise was low by chance.
            noise = max(_rms(residuals[-1]), _rms(torch.cat(residuals[-3:]))) / math.sqrt(10)
            clarity[noise, larger] = _rms(far) / noise if noise else math.inf
            if clarity[noise, larger] >= _CLEAR:
                break
    if not clarity:
        raise NoSignal("no probe, small or large, moves the loss; use a loss that is not flat, such as cross_entropy")
    return max(clarity, key=clarity.__getitem__)


def eigenvalue_passes(directions: int) -> int:
    return 2 * directions + 1 + directions * (directions + 2)


def top_eigenvalue(gauge: Gauge, calibration: Calibration, *, directions: int = 24, seed: int = 0) -> float:
    """The largest eigenvalue of the first batch's Hessian, from its projection on some random directions.

    It is rough, and too high where more eigenvalues matter than there are directions.
    """
    seeds, mu = step_seeds(seed, -1, directions), calibration.trace_mu

    def slopes(first: int, shift: int | None) -> torch.Tensor:
        plus, minus = gauge(0, seeds[first:], mu, shift)[1].double().unbind(1)
        return (plus - minus) / (2 * mu)

    here, sketch = slopes(0, None), torch.zeros(directions, directions, dtype=torch.float64)
    for number, shift in enumerate(seeds):
        sketch[number, number:] = (slopes(number, shift) - here[number:]) / mu
    if not sketch.isfinite().all():
        raise NotFinite(f"probes of {mu:g} of the weights' size make the loss NaN or infinite")
    values = torch.linalg.eigvalsh(sketch, UPLO="U") / directions
    # The smaller eigenvalues spread over all of the sketch's, and so lift the largest by the mean of the others.
    top, total = float(values[-1] - values[:-1].mean()), float(values.sum())
    # Chance in the directions moves both alike, and the trace is known far better than the sketch's total.
    return top * calibration.trace / total if top <= total and min(total, calibration.trace) > 0 else top


Sides = Callable[[int, WeightDirections, float], tuple[float, torch.Tensor]]


def moving_gauge(parameters: Parameters, scales: Mapping[str, float], sides: Sides) -> Gauge:
    """A gauge from a function that measures wherever the parameters are."""

    def gauge(batch: int, seeds: Sequence[int], mu: float, shift: int | None = None) -> tuple[float, torch.Tensor]:
        probes = WeightDirections(seeds, scales)
        if shift is None:
            return sides(batch, probes, mu)
        return probed(parameters, WeightDirections([shift], scales), mu, lambda: sides(batch, probes, mu))[0]

    return gauge


def local_gauge(parameters: Parameters, function: Callable[[], torch.Tensor | float]) -> Gauge:
    """For a function that reads the parameters, in their own units."""

    def sides(batch: int, probes: WeightDirections, mu: float) -> tuple[float, torch.Tensor]:
        return LocalLoss(function).sides(parameters, probes, (mu, -mu))

    return moving_gauge(parameters, dict.fromkeys(parameters, 1.0), sides)


def _rms(values: torch.Tensor) -> float:
    return float(values.square().mean().sqrt())
