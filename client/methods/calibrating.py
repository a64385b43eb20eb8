"""Calibration as a method's set-up: what it may cost, the rows that it takes, and its place in a checkpoint."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import astuple

import torch
from torch import Tensor

from ..data import Batch
from ..estimating.calibration import Calibration, Gauge, calibrate, calibration_passes
from ..model import RemoteModel
from ..training import Setting
from ..training.learner import Tensors
from .spaces import Batches, weight_gauge

GaugeOf = Callable[[RemoteModel, str, Batches], Gauge]
_ROWS, _STATISTICS_ROWS = (2, 8), (16, 32)
_SHARE, _LARGEST_SHARE, _FEWEST_BATCHES = 0.015, 0.15, 4


class Calibrating:
    """`cost` is the most that it takes, in evaluations: 0 where the budget is too small to spare any."""

    def __init__(self, setting: Setting, budget: float, most_batches: int = 64) -> None:
        self._setting = setting
        affordable = int(_LARGEST_SHARE * budget / calibration_passes(_FEWEST_BATCHES))
        fewest, most = _ROWS if setting.model.description.independent_rows else _STATISTICS_ROWS
        self.rows = min(max(fewest, affordable), most, setting.rows)
        each = self.rows * (calibration_passes(1) - calibration_passes(0))
        self._batches = max(_FEWEST_BATCHES, int(min(most_batches, _SHARE * budget / each)))
        cost = self.rows * calibration_passes(self._batches)
        self.cost = cost if cost <= _LARGEST_SHARE * budget else 0

    def batches(self, rows: int) -> Batches:
        sample = functools.cache(lambda: self._setting.sample(rows * self._batches))

        def batch(number: int) -> Batch:
            inputs, targets = sample()
            assert targets is not None
            return Batch(inputs, targets).at(torch.arange(number * rows, (number + 1) * rows) % len(targets))

        return batch

    def run(self, model: RemoteModel, gauge_of: GaugeOf) -> tuple[Calibration | None, int]:
        """What it found, and what that took."""
        if not self.cost:
            return None, 0
        about, passes = model.description, []
        gauge = gauge_of(model, self._setting.loss, self.batches(self.rows))
        limit = min(about.limits.weight_probe, about.limits.offset) * (1 - 1e-6)

        def counted(batch: int, seeds: Sequence[int], mu: float, shift: int | None = None) -> tuple[float, Tensor]:
            passes.append(2 * len(seeds) + 1)
            return gauge(batch, seeds, mu, shift)

        largest = limit / max(about.scales.values(), default=1.0) if gauge_of is weight_gauge else math.inf
        found = calibrate(counted, batches=self._batches, largest_mu=largest, seed=self._setting.seed)
        return found, self.rows * sum(passes)


def packed(calibration: Calibration | None, cost: int) -> dict[str, torch.Tensor]:
    return {"calibration": torch.tensor([cost, *(astuple(calibration) if calibration else ())], dtype=torch.float64)}


def unpacked(state: Tensors) -> tuple[Calibration | None, int]:
    cost, *numbers = state["calibration"].tolist() if "calibration" in state else [0]
    if not numbers:
        return None, int(cost)
    loss, noise, smooth, *rest = numbers
    return Calibration(loss, noise, bool(smooth), *rest), int(cost)
