"""The loop. Its work comes in units, each of which either happens whole or can be done again at no charge."""

import contextlib
import math
import secrets
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import astuple, replace

import torch

from ...core import storage
from ...core.plugin import Plugin
from ...core.storage import PathLike
from ...protos.errors import BadFile, BudgetExhausted, NotFinite, Unreachable, VersionMismatch, ZoracleError
from ..backend import Tag
from ..model import RemoteModel
from ..scoring import Score
from . import progress as planning
from .checkpoint import Checkpoint
from .learner import Judge, Learner
from .progress import Point, Progress
from .result import Status, Trained
from .split import Split, improves

_SAVE_SECONDS = 30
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
        self._model, self._learner, self._split, self._judge = model, learner, split, judge
        self._budget, self._identity, self._free_steps = budget, dict(identity), free_steps
        self.first_budget = budget
        self._id = secrets.token_hex(8)
        self._ready, self._evaluations, self._seconds = False, 0, 0.0
        self._history: list[Point] = []
        self._before: Score | None = None
        self._best_step, self._best_values = 0, dict[str, torch.Tensor]()

    @property
    def plan(self) -> planning.Plan:
        method, held = self._identity["method"], len(self._split.held)
        return planning.plan(method, self._learner, held, self._judge.cost, self._budget, self._free_steps)

    def train(self, report: Callable[[Progress], None] | None = None, path: PathLike | None = None) -> Trained:
        """Go on to the end of the plan, or until something stops it. The work is kept either way, at `path` too."""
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
            if status == "failed" and len(self._history) < 2:
                raise  # there is no work to keep
        except _Diverged as error:
            status, reason = "diverged", str(error)
        finally:
            with _uninterrupted():
                checkpoint = self._checkpoint()
                if path is not None:
                    checkpoint.save(path)
        if status not in ("finished", "interrupted"):
            warnings.warn(f"training stopped early ({status}), and kept its best so far: {reason}", stacklevel=3)
        before, best = (self._history[0], self._history[self._best_step]) if self._history else (None, None)
        history = list(self._history)
        return Trained(self._plugin(), status, reason, self.plan, self._evaluations, before, best, history, checkpoint)

    def restore(self, checkpoint: Checkpoint) -> None:
        fields, tensors = checkpoint.fields, checkpoint.tensors
        for key, value in self._identity.items():
            if fields["identity"].get(key) != value:
                error = VersionMismatch if key == "model" else BadFile
                raise error(f"the checkpoint is of a run with another {key}; use the same, or start afresh (--force)")
        self._id, self._ready, self.first_budget = fields["id"], fields["ready"], fields["first_budget"]
        self._evaluations, self._seconds = fields["evaluations"], fields["seconds"]
        self._history = [Point(*point) for point in fields["history"]]
        self._best_step, self._best_values = fields["best_step"], storage.section("best", tensors)
        if self._history:
            losses = tensors["before"]
            self._before = Score(float(losses.mean()), self._history[0].held_out_accuracy, len(losses), losses)
        self._learner.restore(storage.section("learner", tensors))

    def _checkpoint(self) -> Checkpoint:
        tensors = storage.prefixed("learner", {name: x.detach().clone() for name, x in self._learner.state().items()})
        tensors |= storage.prefixed("best", self._best_values) | (
            {"before": self._before.losses} if self._before else {}
        )
        fields = {"identity": self._identity, "id": self._id, "ready": self._ready, "best_step": self._best_step}
        fields |= {"budget": self._budget, "first_budget": self.first_budget}
        spent = {"evaluations": self._evaluations, "seconds": self._seconds}
        return Checkpoint(tensors, fields | spent | {"history": [astuple(point) for point in self._history]})

    def _units(self, plan: planning.Plan) -> Iterator[Progress]:
        yield self._progress(plan, None)
        if not self._history:
            with self._unit("before") as (model, done):
                before = self._judge.score(model)
                with done():
                    self._before = before
                    self._history.append(Point(0, self._evaluations, self._seconds, None, before.loss, before.accuracy))
            yield self._progress(plan, 0.0)
        if not self._ready:
            assert self._before is not None
            with self._unit("set-up") as (model, done):
                self._learner.set_up(model, self._before)
                with done():
                    self._ready = True
        plan, first, began = self.plan, len(self._history), time.monotonic()
        while True:
            last = self._history[-1]
            if last.held_out_loss is None and plan.checks_after(last.step) and self._affords(plan.check_cost):
                self._check(last)
            elif last.step < plan.steps and self._affords(plan.cost_of(last.step) + plan.check_cost):
                self._step(last.step, plan.steps)
            elif last.held_out_loss is None and self._affords(plan.check_cost):
                self._check(last)
            else:
                return
            if len(self._history) - 1 == plan.free_steps:
                first, began = len(self._history), time.monotonic()
            taken = len(self._history) - first
            yield self._progress(plan, (time.monotonic() - began) / taken if taken else None)

    def _affords(self, cost: int) -> bool:
        """A plan that was changed on resuming does not know what the old one spent."""
        return self._budget is None or self._evaluations + cost <= self._budget

    def _step(self, step: int, steps: int) -> None:
        with self._unit(f"step {step}") as (model, done):
            batch = self._split.batch(step, self._learner.rows)
            try:
                loss = self._learner.measure(model, batch, step)
            except NotFinite as error:
                with done():
                    raise _Diverged(error) from None
            with done():
                self._learner.update(step, steps)
                self._history.append(Point(step + 1, self._evaluations, self._seconds, loss))

    def _check(self, point: Point) -> None:
        assert self._before is not None
        with self._unit(f"check {point.step}") as (model, done):
            try:
                found = self._judge.score(self._learner.view(model))
            except NotFinite as error:
                raise _Diverged(error) from None
            with done():
                self._history[-1] = replace(
                    point, evaluations=self._evaluations, held_out_loss=found.loss, held_out_accuracy=found.accuracy
                )
                lowest = self._history[self._best_step].held_out_loss
                if lowest is not None and found.loss < lowest and improves(found, self._before):
                    self._best_step, self._best_values = point.step, self._learner.values()

    @contextlib.contextmanager
    def _unit(self, name: str) -> Iterator[tuple[RemoteModel, Callable[[], contextlib.AbstractContextManager[None]]]]:
        """The model to query, and a block in which to record the results."""
        tag, began = Tag(f"{self._id}/{name}"), time.monotonic()

        @contextlib.contextmanager
        def done() -> Iterator[None]:
            with _uninterrupted():
                self._evaluations += tag.evaluations
                self._seconds += time.monotonic() - began
                yield

        yield self._model.tagged(tag), done

    def _progress(self, plan: planning.Plan, step_seconds: float | None) -> Progress:
        """`step_seconds` is the pace of this phase's steps so far, free or paid."""
        step = max(0, len(self._history) - 1)
        checked = next((point for point in reversed(self._history) if point.held_out_loss is not None), None)
        left = None if step_seconds is None else max(0, plan.steps - step) * step_seconds
        if step_seconds is not None and step <= plan.free_steps and plan.check_cost:
            # A probed pass takes about as long as a plain one, or less.
            paid = self._history[0].seconds / self._history[0].evaluations * plan.step_cost
            left = (plan.free_steps - step) * step_seconds + (plan.steps - plan.free_steps) * paid
        return Progress(plan, step, self._evaluations, left, checked)

    def _plugin(self) -> Plugin:
        earlier = self._model.plugin or Plugin(self._model.description.version)
        earlier = replace(earlier, offset=self._model.offset.dense)  # with what `model.at` added
        return earlier.then(self._learner.plugin(self._best_values)) if self._best_step else earlier


class _Diverged(Exception):
    pass


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back, so that it cannot leave a step half taken."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is None:
        yield
        return
    held = []
    handler = signal.signal(signal.SIGINT, lambda *_: held.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if held:
        signal.raise_signal(signal.SIGINT)
