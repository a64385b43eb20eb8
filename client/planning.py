"""`plan`: what a run will take, from its own set-up and its first few steps."""

import contextlib
import time
from dataclasses import dataclass

import numpy as np

from ..core.autocast import without_autocast
from ..core.progress import Progress, Reporter, Watcher
from ..protos.errors import BudgetExhausted, NotFinite, ZoracleError
from .data import Data, DataOptions
from .estimating.calibration import eigenvalue_passes, top_eigenvalue
from .methods import Method
from .methods.calibrating import Calibrating
from .methods.spaces import dimension, weight_gauge
from .model import RemoteModel
from .training import Run
from .training.resuming import checked_start, started
from .tuning import Job

_FEWEST_STEPS, _MOST_STEPS = 4, 25
_SKETCH_ROWS, _SKETCH_SHARE, _FEWEST_DIRECTIONS, _MOST_DIRECTIONS = 16, 0.03, 8, 24
_LEAST_BUDGET = 80_000  # the calibration is at least that of a run of this size


@dataclass(frozen=True)
class Forecast:
    """The run: its `method`, the `mu` and `rate` that it will take, and its `steps`, `evaluations` and `seconds`.

    The loss, with each tensor in units of its RMS: its `noise`, and its Hessian's `trace` and `top_eigenvalue`. Their
    ratio is the `effective_dimension`, which sets the cost of descent in place of the `dimension`. For a loop of one's
    own, `rge_mu` and `rge_step` suit `RGE(offset, scales=model.description.scales)` with plain SGD.

    `spent` is what the forecast itself cost.
    """

    method: str
    mu: float | None
    rate: float | None
    steps: int
    evaluations: int
    seconds: float
    evaluations_a_second: float
    dimension: int
    effective_dimension: float | None
    trace: float
    trace_error: float
    top_eigenvalue: float
    noise: float
    smooth: bool
    rge_mu: float
    rge_step: float
    spent: int


@without_autocast()
def plan(
    model: RemoteModel,
    data: Data,
    *,
    budget: int | None = None,
    method: str | Method = "auto",
    loss: str = "",
    held_out: Data | int | None = None,
    seed: int = 0,
    options: DataOptions | None = None,
    progress: Watcher | None = None,
) -> Forecast:
    """Foretell `tune` with the same arguments, for a few of its steps."""
    budget, seed = checked_start(model, budget, seed)
    job = Job.of(model, data, method, loss, held_out, seed, options)
    run, spent = started(job.start, model, budget, None, False), model.spent
    first, learner = run.plan, run.learner
    steps = min(first.steps, max(_FEWEST_STEPS, min(_MOST_STEPS, first.steps // 40)))
    calibrating = Calibrating(job.setting(run.first_budget)[0], max(first.evaluations, _LEAST_BUDGET))
    rows = max(calibrating.rows, _SKETCH_ROWS)
    directions = int(np.clip((_SKETCH_SHARE * first.evaluations / rows) ** 0.5, _FEWEST_DIRECTIONS, _MOST_DIRECTIONS))
    calibrates = hasattr(learner, "calibration") and learner.set_up_cost >= calibrating.cost
    # A step costs up to twice as much once the calibration has found noise.
    most = learner.set_up_cost + (0 if calibrates else calibrating.cost) + 2 * steps * first.step_cost
    most += first.check_cost * (1 + steps * first.checks // first.steps + 1) + rows * eigenvalue_passes(directions)
    if (left := model.remaining) is not None and left < most:
        raise BudgetExhausted(f"planning costs up to {most:,} evaluations; {left:,} are left")
    Reporter(progress)("planning", quote=most, note=f"planning, for at most {most:,} evaluations")

    seconds, step_seconds = _timed(run, steps)
    space = getattr(learner, "space", None)
    gauge_of = space.gauge if space else weight_gauge
    found = (getattr(learner, "calibration", None) if calibrates else None) or calibrating.run(model, gauge_of)[0]
    assert found is not None
    top = top_eigenvalue(gauge_of(model, job.loss, calibrating.batches(rows)), found, directions=directions, seed=seed)
    final, size = run.plan, dimension(model.description, space)
    return Forecast(
        *(final.method, getattr(learner, "mu", None), getattr(learner, "rate", None), final.steps, final.evaluations),
        *(seconds, final.step_cost / step_seconds, size),
        effective_dimension=min(size, max(1.0, found.trace / top)) if min(found.trace, top) > 0 else None,
        trace=found.trace,
        trace_error=found.trace_error,
        top_eigenvalue=top,
        noise=found.noise,
        smooth=found.smooth,
        rge_mu=found.mu,
        rge_step=found.step(max(0.0, top)),
        spent=model.spent - spent,
    )


def _timed(run: Run, steps: int) -> tuple[float, float]:
    """The seconds of the whole run and of one step, from so many of its steps. It is then put back to its start."""

    def watch(progress: Progress) -> None:
        if progress.done >= steps:
            raise _Enough

    with contextlib.suppress(_Enough):
        status, reason = run.advance(watch, None)
        if status == "interrupted":
            raise KeyboardInterrupt
        raise (NotFinite if status == "diverged" else ZoracleError)(f"the first steps ended as {status}: {reason}")
    marks, plan = [point.seconds for point in run.record.history], run.plan
    # The first step comes with the set-up, and warms the oracle up. The time of a check goes to the step after it.
    stepping = [
        b - a
        for a, b, after in zip(marks[1:], marks[2:], run.record.history[1:], strict=False)
        if after.held_out_loss is None
    ]
    step = float(np.mean(stepping or [(marks[-1] - marks[0]) / steps]))
    began = time.monotonic()
    run.learner.plugin(run.learner.values())
    seconds = marks[1] + (plan.steps - 1) * step + plan.checks * marks[0] + time.monotonic() - began
    if (space := getattr(run.learner, "space", None)) is not None:
        space.load({})
    return seconds, step


class _Enough(Exception):
    pass
