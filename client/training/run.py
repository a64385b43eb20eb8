"""The loop. Its work comes in units, each of which either happens whole or can be done again at no charge."""

import math
import secrets
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, astuple, replace
from typing import Any

import torch

from ...core import storage
from ...core.plugin import Plugin
from ...core.storage import PathLike
from ...protos.errors import BadFile, BudgetExhausted, NotFinite, Unreachable, VersionMismatch, ZoracleError
from ..model import RemoteModel
from ..scoring import Score
from . import progress as planning
from .checkpoint import Checkpoint
from .learner import Judge, Learner, Retreating
from .progress import Point, Progress
from .result import Status, Trained
from .spending import Spent, Unit, uninterrupted
from .split import Split, improves

_SAVE_SECONDS = 30
# A run has diverged once the held-out loss, or a batch's, has risen by so many times the first loss or its spread.
# After that it is given less room, or it would settle at a step size that does harm, only more slowly.
_WILD_CHECK, _WILD_AGAIN, _WILD_BATCH, _LEAST_UNIT = 2, 0.05, 100, 0.1
_SLOWING, _MOST_RETREATS = 0.25, 8
_STOPS: dict[type[BaseException], Status] = {
    KeyboardInterrupt: "interrupted",
    BudgetExhausted: "out of budget",
    Unreachable: "server lost",
    ZoracleError: "failed",
}


class Run:
    """`identity` holds all that must be the same for a checkpoint to be this run's.

    The learner's first `free_steps` make no queries.
    """

    def __init__(
        self,
        model: RemoteModel,
        learner: Learner,
        split: Split,
        judge: Judge,
        budget: int | None,
        identity: Mapping[str, str],
        free_steps: int = 0,
    ) -> None:
        self._model, self.learner, self._split, self._judge = model, learner, split, judge
        self._budget, self._identity, self._free_steps = budget, dict(identity), free_steps
        self.first_budget = budget
        self._id = secrets.token_hex(8)
        self._ready, self.spent, self.retreats = False, Spent(), 0
        self.history: list[Point] = []
        self._before: Score | None = None
        self._best_step, self._best_values = 0, dict[str, torch.Tensor]()

    @property
    def plan(self) -> planning.Plan:
        method, held = self._identity["method"], len(self._split.held)
        check_cost = 0 if self._judge.apart else self._judge.cost
        plan = planning.plan(method, self.learner, held, check_cost, self._budget, self._free_steps)
        # The set-up may find that steps cost less, and then more of them fit.
        unsettled = not self._ready and self.learner.set_up_cost and self.learner.step_cost
        return replace(plan, evaluations=self._budget) if unsettled and self._budget else plan

    def train(self, report: Callable[[Progress], None] | None = None, path: PathLike | None = None) -> Trained:
        """Go on to the end of the plan, or until something stops it. The work is kept either way, at `path` too."""
        status, reason = self.advance(report, path)
        if status not in ("finished", "interrupted"):
            warnings.warn(f"training stopped early ({status}), and kept its best so far: {reason}", stacklevel=3)
        before, best = (self.history[0], self.history[self._best_step]) if self.history else (None, None)
        course = self.spent.evaluations, before, best, list(self.history)
        return Trained(self._plugin(), status, reason, self.plan, *course, self._checkpoint(), self.retreats)

    def advance(self, report: Callable[[Progress], None] | None, path: PathLike | None) -> tuple[Status, str]:
        """As `train`, but it gives only how the run ended, and why."""
        status: Status = "finished"
        reason, saved, units = "", -math.inf, self._units(self.plan)
        try:
            for progress in units:
                if path is not None and time.monotonic() - saved > _SAVE_SECONDS:
                    self._checkpoint().save(path)
                    saved = time.monotonic()
                if report:
                    report(progress)
        except tuple(_STOPS) as error:
            status, reason = next(_STOPS[kind] for kind in _STOPS if isinstance(error, kind)), str(error)
            if status == "failed" and len(self.history) < 2:
                raise  # there is no work to keep
        except _Diverged as error:
            status, reason = "diverged", str(error)
        finally:
            if path is not None:
                with uninterrupted():
                    self._checkpoint().save(path)
        return status, reason

    def restore(self, checkpoint: Checkpoint) -> None:
        fields, tensors = checkpoint.fields, checkpoint.tensors
        for key, value in self._identity.items():
            if fields["identity"].get(key) != value:
                error = VersionMismatch if key == "model" else BadFile
                raise error(f"the checkpoint is of a run with another {key}; use the same, or start afresh (--force)")
        self._id, self._ready, self.first_budget = fields["id"], fields["ready"], fields["first_budget"]
        self.spent = Spent(**{name: fields.get(name, 0) for name in asdict(self.spent)})
        self.retreats = fields.get("retreats", 0)
        self.history = [Point(*point) for point in fields["history"]]
        self._best_step, self._best_values = fields["best_step"], storage.section("best", tensors)
        if self.history:
            losses = tensors["before"]
            self._before = Score(float(losses.mean()), self.history[0].held_out_accuracy, len(losses), losses)
        self.learner.restore(storage.section("learner", tensors))

    def _checkpoint(self) -> Checkpoint:
        tensors = storage.prefixed("learner", {name: x.detach().clone() for name, x in self.learner.state().items()})
        tensors |= storage.prefixed("best", self._best_values) | (
            {"before": self._before.losses} if self._before else {}
        )
        fields = {"identity": self._identity, "id": self._id, "ready": self._ready, "best_step": self._best_step}
        fields |= {"budget": self._budget, "first_budget": self.first_budget, "retreats": self.retreats}
        return Checkpoint(
            tensors, fields | asdict(self.spent) | {"history": [astuple(point) for point in self.history]}
        )

    def _units(self, plan: planning.Plan) -> Iterator[Progress]:
        yield self._progress(plan, None)
        if not self.history:
            with self._unit("before", self._judge.apart) as (model, done):
                before = self._judge.score(model)
                with done():
                    self._before = before
                    self.history.append(
                        Point(0, self.spent.evaluations, self.spent.seconds, None, before.loss, before.accuracy)
                    )
            yield self._progress(plan, 0.0)
        if not self._ready:
            assert self._before is not None
            with self._unit("set-up") as (model, done):
                self.learner.set_up(model, self._before)
                with done():
                    self._ready = True
        plan, first, began = self.plan, len(self.history), time.monotonic()
        while True:
            last = self.history[-1]
            if last.held_out_loss is None and plan.checks_after(last.step) and self._affords(plan.check_cost):
                self._check(last)
            elif last.step < plan.steps and self._affords(plan.cost_of(last.step) + plan.check_cost):
                self._step(last.step, plan.steps)
            elif last.held_out_loss is None and self._affords(plan.check_cost):
                self._check(last)
            else:
                return
            if len(self.history) - 1 == plan.free_steps:
                first, began = len(self.history), time.monotonic()
            taken = len(self.history) - first
            yield self._progress(plan, (time.monotonic() - began) / taken if taken else None)

    def _affords(self, cost: int) -> bool:
        """A plan that was changed on resuming does not know what the old one spent."""
        return self._budget is None or self.spent.evaluations + cost <= self._budget

    def _step(self, step: int, steps: int) -> None:
        with self._unit(f"step {step}") as (model, done):
            batch = self._split.batch(step, self.learner.rows)
            try:
                loss = self.learner.measure(model, batch, step)
                trouble = self._trouble(loss, _WILD_BATCH)
            except NotFinite as error:
                loss, trouble = None, str(error)
            with done():
                if trouble:
                    self._retreat(trouble)
                else:
                    self.learner.update(step, steps)
                self.history.append(Point(step + 1, self.spent.evaluations, self.spent.seconds, loss))

    def _check(self, point: Point) -> None:
        assert self._before is not None
        with self._unit(f"check {point.step}", self._judge.apart) as (model, done):
            try:
                found = self._judge.score(self.learner.view(model))
                trouble = self._trouble(found.loss, _WILD_AGAIN if self.retreats else _WILD_CHECK)
            except NotFinite as error:
                found, trouble = Score(math.inf, None, 0, torch.zeros(0)), str(error)
            with done():
                scores: dict[str, Any] = {"held_out_loss": found.loss, "held_out_accuracy": found.accuracy}
                self.history[-1] = replace(point, evaluations=self.spent.evaluations, **scores)
                lowest = self.history[self._best_step].held_out_loss
                if trouble:
                    self._retreat(trouble)
                elif lowest is not None and found.loss < lowest and improves(found, self._before):
                    self._best_step, self._best_values = point.step, self.learner.values()

    def _trouble(self, loss: float | None, tolerance: float) -> str:
        """A loss far above the first is a divergence, unless the learner could do nothing about it but stop."""
        if loss is None or self._before is None or not isinstance(self.learner, Retreating):
            return ""
        first = self._before.loss
        unit = max(abs(first), float(self._before.losses.std(correction=0)), _LEAST_UNIT)
        return "" if loss <= first + tolerance * unit else f"the loss went from {first:.4g} to {loss:.4g}"

    def _retreat(self, trouble: str) -> None:
        if not isinstance(self.learner, Retreating) or self.retreats == _MOST_RETREATS:
            raise _Diverged(trouble)
        self.learner.retreat(self._best_values, _SLOWING)
        self.retreats += 1

    def _unit(self, name: str, apart: bool = False) -> Unit:
        return self.spent.unit(self._model, f"{self._id}/{name}", apart)

    def _progress(self, plan: planning.Plan, step_seconds: float | None) -> Progress:
        """`step_seconds` is the pace of this phase's steps so far, free or paid."""
        step = max(0, len(self.history) - 1)
        checked = next((point for point in reversed(self.history) if point.held_out_loss is not None), None)
        left = None if step_seconds is None else max(0, plan.steps - step) * step_seconds
        if step_seconds is not None and step <= plan.free_steps and plan.check_cost:
            # A probed pass takes about as long as a plain one, or less.
            paid = self.history[0].seconds / self.history[0].evaluations * plan.step_cost
            left = (plan.free_steps - step) * step_seconds + (plan.steps - plan.free_steps) * paid
        return Progress(plan, step, self.spent.evaluations, left, checked)

    def _plugin(self) -> Plugin:
        earlier = self._model.plugin or Plugin(self._model.description.version)
        earlier = replace(earlier, offset=self._model.offset.dense)  # with what `model.at` added
        return earlier.then(self.learner.plugin(self._best_values)) if self._best_step else earlier


class _Diverged(Exception):
    pass
