"""From runs to the figures that compare them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import numpy.typing as npt

from .results import Outcome, Results

Metric = Literal["loss", "accuracy"]
Floats = npt.NDArray[np.float64]


@dataclass(frozen=True)
class Spread:
    """Over the seeds."""

    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class Cell:
    """One method at one budget. `reached` is, for each metric, the evaluations that it took to the task's target."""

    method: str
    role: str
    budget: int
    seeds: int
    status: str
    knobs: dict[str, float]
    final: dict[Metric, Spread]
    reached: dict[Metric, int | None]
    evaluations: float
    scoring: float
    seconds: float
    bytes_sent: float


@dataclass(frozen=True)
class Target:
    """The mean at which `method` ended, for `evaluations`; or a value that the user gave.

    `default_reached` is the least that the default took to that, under any of its budgets.
    """

    value: float
    method: str | None
    evaluations: float | None
    default_reached: int | None

    @property
    def share(self) -> float | None:
        return (
            self.default_reached / self.evaluations if self.default_reached is not None and self.evaluations else None
        )


@dataclass(frozen=True)
class Summary:
    """`trials` is the most that any method had, and `trial_evaluations` their total by method."""

    task: str
    cells: list[Cell]
    targets: dict[Metric, Target]
    trials: int
    trial_evaluations: dict[str, int]


def grouped(results: Results, task: str) -> dict[tuple[str, int], list[Outcome]]:
    groups: dict[tuple[str, int], list[Outcome]] = {}
    for run in results.runs:
        if run.task == task and run.purpose == "scored":
            groups.setdefault((run.method, run.budget), []).append(run)
    return groups


def curves(runs: Sequence[Outcome], column: str) -> Floats:
    """[seeds, points]. A run that stopped early keeps its last value, and one without a value counts as the worst."""
    length, worst = max(len(run.curve) for run in runs), {"loss": math.inf}.get(column, 0.0)
    rows = [[worst if (value := getattr(mark, column)) is None else value for mark in run.curve] for run in runs]
    return np.array([row + row[-1:] * (length - len(row)) for row in rows], float)


def reached(runs: Sequence[Outcome], metric: Metric, target: float) -> int | None:
    """The evaluations from which the mean over seeds stays at the target or better, so a lucky point is no pass."""
    mean = curves(runs, metric).mean(0)
    short = np.flatnonzero(mean > target + 1e-12 if metric == "loss" else mean < target - 1e-12)
    first = short[-1] + 1 if len(short) else 0
    return round(curves(runs, "evaluations").mean(0)[first]) if first < len(mean) else None


def metrics(runs: Sequence[Outcome]) -> list[Metric]:
    return ["accuracy", "loss"] if any(run.curve and run.curve[0].accuracy is not None for run in runs) else ["loss"]


def summarised(results: Results, task: str, target: float | None = None) -> Summary:
    """`target` is an accuracy or, for a task without one, a loss. By default it is the best peer's, or best rival's."""
    groups = grouped(results, task)
    ran = {key: runs for key, runs in groups.items() if all(run.curve for run in runs)}
    wanted = metrics([run for runs in ran.values() for run in runs])
    targets = {m: found for m in wanted if (found := _target(ran, m, target if m == wanted[0] else None))}
    cells = []
    for (method, budget), runs in groups.items():
        ends = {metric: curves(runs, metric)[:, -1] for metric in wanted} if (method, budget) in ran else {}
        final = {metric: Spread(float(x.mean()), float(x.min()), float(x.max())) for metric, x in ends.items()}
        took = {metric: reached(runs, metric, targets[metric].value) for metric in ends if metric in targets}
        status = next((run.status for run in runs if run.status != "finished"), "finished")
        costs = np.mean([[run.evaluations, run.scoring, run.seconds, run.bytes_sent] for run in runs], 0).tolist()
        cells.append(Cell(method, runs[0].role, budget, len(runs), status, runs[-1].knobs, final, took, *costs))
    trials: dict[str, list[int]] = {}
    for run in results.runs:
        if run.task == task and run.purpose == "trial":
            trials.setdefault(run.method, []).append(run.evaluations)
    most = max(map(len, trials.values()), default=0)
    return Summary(task, cells, targets, most, {method: sum(each) for method, each in trials.items()})


def _target(ran: dict[tuple[str, int], list[Outcome]], metric: Metric, given: float | None) -> Target | None:
    value, method, evaluations = given, None, None
    if value is None:
        rivals = [runs for runs in ran.values() if runs[0].role == "peer"]
        rivals = rivals or [runs for runs in ran.values() if runs[0].role != "default"] or list(ran.values())
        if not rivals:
            return None
        sign = 1 if metric == "loss" else -1
        best = min(rivals, key=lambda runs: (sign * curves(runs, metric)[:, -1].mean(), runs[0].budget))
        value, method = float(curves(best, metric)[:, -1].mean()), best[0].method
        evaluations = float(np.mean([run.evaluations for run in best]))
    took = [reached(runs, metric, value) for runs in ran.values() if runs[0].role == "default"]
    return Target(value, method, evaluations, min((n for n in took if n is not None), default=None))
