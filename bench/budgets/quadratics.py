"""RGE on quadratics with eigenvalues 1/i², whose cost should not grow with their dimension (Yue et al. 2023).

They are local functions, probed by the same estimator and the same calibration as an oracle.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from scipy.optimize import brentq

from ...client import RGE
from ...client.estimating.calibration import Calibration, calibrate, local_gauge, top_eigenvalue
from . import charts
from .page import table, tag

_TURNED, _MOST_STEPS = 100, 1_000_000


class Quadratic:
    """½ Σ λᵢzᵢ², from z = 1. The 100 largest eigenvalues have random axes: ±1 probes would see a diagonal exactly."""

    def __init__(self, dimension: int, seed: int, noise: float = 0.0) -> None:
        self._random, self._noise, self.queries = np.random.default_rng(seed), noise, 0
        self.eigenvalues = 1 / np.arange(1.0, dimension + 1) ** 2
        self._axes = np.linalg.qr(self._random.standard_normal((_TURNED, _TURNED)))[0]
        self._x = np.ones(dimension)
        self._x[:_TURNED] = self._axes.sum(0)
        self.parameters = {"x": torch.from_numpy(self._x)}

    def exact(self) -> float:
        head, tail = self._axes @ self._x[:_TURNED], self._x[_TURNED:]
        return float(self.eigenvalues[:_TURNED] @ head**2 + self.eigenvalues[_TURNED:] @ tail**2) / 2

    def __call__(self) -> float:
        self.queries += 1
        return self.exact() + self._noise * self._random.standard_normal()

    def calibrated(self, batches: int, seed: int) -> tuple[Calibration, float]:
        gauge = local_gauge(self.parameters, self)
        found = calibrate(gauge, batches=batches, seed=seed)
        return found, top_eigenvalue(gauge, found, directions=16, seed=seed)

    def descent(self, step: float, mu: float, seed: int) -> Iterator[float]:
        """The loss before each step of one-sided RGE along one direction."""
        estimator, x = RGE(self.parameters, mu=mu, seed=seed), self.parameters["x"]
        for _ in range(_MOST_STEPS):
            loss = estimator.estimate(self)
            assert x.grad is not None
            x.sub_(x.grad, alpha=step)
            yield loss


def by_dimension(dimension: int, cut: float, batches: int, seed: int) -> dict[str, float]:
    """`queries` includes the calibration's. `classical` is computed: the least that the step 1/(d·L) could take."""
    problem = Quadratic(dimension, seed)
    goal, (found, top) = problem.exact() / cut, problem.calibrated(batches, seed)
    calibration = problem.queries
    next(loss for loss in problem.descent(found.step(top), found.mu, seed) if loss <= goal)

    # The mean of the iterates follows gradient descent, and their spread only adds to the loss.
    def above(log_steps: float) -> float:
        shrink = np.exp(2 * math.exp(log_steps) * np.log1p(-problem.eigenvalues / dimension))
        return float(problem.eigenvalues @ shrink) / 2 - goal

    measured = {"queries": problem.queries, "calibration": calibration, "trace": found.trace, "top_eigenvalue": top}
    exact = {"true_trace": float(problem.eigenvalues.sum()), "classical": 2 * math.exp(brentq(above, 0, 60))}
    return {"dimension": dimension, "seed": seed, **measured, **exact}


def by_mu(noise: float, grid: Sequence[float], steps: int, batches: int, seed: int = 0) -> dict[str, Any]:
    """The exact loss over the last quarter of so many steps, for the calibrated μ and each of a grid."""
    found, top = Quadratic(_TURNED, seed, noise).calibrated(batches, seed)

    def end(mu: float) -> float:
        problem = Quadratic(_TURNED, seed, noise)
        losses = [problem.exact() for _ in zip(range(steps), problem.descent(found.step(top), mu, seed), strict=False)]
        return float(np.mean(losses[-steps // 4 :]))

    ends = {"loss": end(found.mu), "grid": list(grid), "losses": [end(mu) for mu in grid]}
    return {"noise": noise, "found_noise": found.noise, "mu": found.mu, **ends}


def measure(quick: bool, seeds: int) -> dict[str, Any]:
    dimensions, cut, batches, steps = (
        ((100, 1000, 10_000), 10, 32, 200) if quick else ((100, 1000, 10_000, 100_000), 100, 256, 3000)
    )
    grid = np.geomspace(1e-3, 1, 4 if quick else 7).tolist()
    runs = [by_dimension(dimension, cut, batches, seed) for dimension in dimensions for seed in range(seeds)]
    return {"cut": cut, "runs": runs, "noisy": [by_mu(noise, grid, steps, batches) for noise in (1e-3, 1e-2)]}


def section(study: dict[str, Any]) -> Iterator[str]:
    runs, noisy = study["runs"], study["noisy"]
    dimensions = sorted({run["dimension"] for run in runs})

    def means(name: str) -> list[float]:
        return [float(np.mean([run[name] for run in runs if run["dimension"] == d])) for d in dimensions]

    errors = [max(abs(r["trace"] / r["true_trace"] - 1) for r in runs if r["dimension"] == d) for d in dimensions]
    steps = {"calibrated step, measured": "queries", "classical step 1/(d·L), computed lower bound": "classical"}
    by_noise: dict[str, Any] = {f"noise {one['noise']:g}": (one["grid"], one["losses"]) for one in noisy}
    by_noise |= {f"noise {one['noise']:g}, calibrated": ([one["mu"]], [one["loss"]]) for one in noisy}
    yield tag("h2", "Queries against dimension")
    yield tag(
        "p",
        f"RGE on quadratics with eigenvalues 1/i². Left: the queries to cut the loss {study['cut']}-fold, calibration "
        "included. Right: where it ends in 100 dimensions when noise is added to every loss.",
    )
    lines = {label: (dimensions, means(name)) for label, name in steps.items()}
    yield charts.line_chart([("dimension", "queries", lines), ("μ", "final loss", by_noise)], log_y=True)
    columns = zip(dimensions, means("queries"), means("calibration"), means("classical"), errors, strict=True)
    rows = [[*(f"{count:,.0f}" for count in counts), f"{error:.1%}"] for *counts, error in columns]
    yield table(["dimension", "queries", "of which calibration", "classical", "worst error of the trace"], rows)
    yield table(
        ["noise", "measured as", "calibrated μ", "its final loss", "best on the grid"],
        [[f"{x:.3g}" for x in (o["noise"], o["found_noise"], o["mu"], o["loss"], min(o["losses"]))] for o in noisy],
    )
