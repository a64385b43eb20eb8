"""Training by queries: the loop under a budget, with held-out checks, progress and a checkpoint.

Its work comes in units, each of which either happens whole or can be done again at no charge.
"""

import contextlib
import itertools
import warnings
from collections.abc import Generator, Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

from ...core import storage
from ...core.checkpoint import Checkpoint, Saver, require_same, saving, uninterrupted
from ...core.journal import Journal
from ...core.plugin import Plugin
from ...core.progress import Reporter, Watcher
from ...core.storage import PathLike
from ...protos.errors import BudgetExhausted, NotFinite, Unreachable, ZoracleError
from ..model import RemoteModel
from .learner import Judge, Learner
from .loop import descend
from .plans import Plan, planned
from .record import Diverged, Record, finite
from .result import Status, Trained
from .spending import Account, Spent

_STOPS: dict[type[BaseException], Status] = {
    KeyboardInterrupt: "interrupted",
    Diverged: "diverged",
    BudgetExhausted: "out of budget",
    Unreachable: "server lost",
    ZoracleError: "failed",
}
# Calibration reads noise and curvature from small gaps between differences. A step's gradient comes from one batch and
# a few probes, and so is far less exact than this to begin with.
_SET_UP_TOLERANCE, _STEP_TOLERANCE = 1e-3, 0.05

_Measured = tuple[RemoteModel, float | NotFinite | None]


class Run:
    """`identity` holds all that must be the same for a checkpoint to be this run's.

    The learner's first `free_steps` make no queries.
    """

    def __init__(
        self,
        model: RemoteModel,
        learner: Learner,
        judge: Judge,
        budget: int | None,
        identity: Mapping[str, str],
        free_steps: int = 0,
    ) -> None:
        self._model, self.learner, self._judge = model, learner, judge
        self._budget, self.first_budget, self.identity, self._free_steps = budget, budget, dict(identity), free_steps
        self._ready = False
        self.stopped_by: BaseException | None = None
        self.record = Record(learner)
        self._account = Account(model, Journal(), Spent())
        self._followed = budget  # the budget by whose plan the journal's answers were asked for

    @property
    def spent(self) -> Spent:
        return self._account.spent

    @property
    def plan(self) -> Plan:
        return self._plan(self._budget)

    def train(self, progress: Watcher | None = None, path: PathLike | None = None) -> Trained:
        """Go on to the end of the plan, or until something stops it. The work is kept either way, at `path` too."""
        status, reason = self.advance(progress, path)
        if status not in ("finished", "interrupted"):
            warnings.warn(f"training stopped early ({status}), and kept its best so far: {reason}", stacklevel=3)
        record, history = self.record, list(self.record.history)
        before, best = (history[0], history[record.best_step]) if history else (None, None)
        course = self.spent.evaluations + self._account.journal.evaluations, before, best, history
        return Trained(self._plugin(), status, reason, self.plan, *course, self._checkpoint(), record.retreats)

    def advance(self, progress: Watcher | None, path: PathLike | None) -> tuple[Status, str]:
        """As `train`, but it gives only how the run ended, and why."""
        plan, report = self.plan, Reporter(progress)
        note = plan.described(self.record.steps)
        if paid := self._account.journal.evaluations:
            note += f"; first replaying {paid:,} that are paid for, at no charge"
        with saving(path, self._checkpoint, self._account.journal) as save:
            try:
                self._report(report, plan, note=note, quote=plan.evaluations)
                for plan in itertools.chain(self._caught_up(save), self._units(self._budget)):
                    if self.record.steps:
                        save()
                    else:
                        save.now()  # a checkpoint without a score would give way to any other run
                    self._report(report, plan)
            except tuple(_STOPS) as error:
                status = next(_STOPS[kind] for kind in _STOPS if isinstance(error, kind))
                if status == "failed" and not self.record.steps:
                    raise  # there is no work to keep
                self.stopped_by = error
                return status, str(error)
        return "finished", ""

    def restore(self, saved: Checkpoint) -> None:
        fields = saved.fields
        require_same(self.identity | fields["identity"], self.identity)  # format 1 lacks some of it
        self._ready, self.first_budget = fields["ready"], fields["first_budget"]
        spent = Spent(**{name: fields.get(name, 0) for name in asdict(self.spent)})
        journal = saved.journal.copy() if saved.journal else Journal(fields["id"])  # format 1 had only its name
        self._account = Account(self._model, journal, spent)
        self._followed = fields.get("followed_budget", fields["budget"])
        self.record.restore(saved)
        self.learner.restore(storage.section("learner", saved.tensors))

    def _checkpoint(self) -> Checkpoint:
        state, record = {name: x.detach().clone() for name, x in self.learner.state().items()}, self.record.checkpoint()
        fields = {"identity": self.identity, "ready": self._ready, "followed_budget": self._followed}
        fields |= {"budget": self._budget, "first_budget": self.first_budget} | asdict(self.spent)
        tensors = storage.prefixed("learner", state) | record.tensors
        return Checkpoint(tensors, fields | record.fields, journal=self._account.journal.copy())

    def _plan(self, budget: int | None) -> Plan:
        plan = planned(self.identity["method"], self.learner, self._judge, budget, self._free_steps)
        # The set-up may find that steps cost less, and then more of them fit.
        unsettled = not self._ready and self.learner.set_up_cost and self.learner.step_cost
        return replace(plan, evaluations=budget) if unsettled and budget else plan

    def _caught_up(self, save: Saver) -> Iterator[Plan]:
        """Another budget means other steps and checks, so follow the old plan as far as it may have been paid for.

        That is through the journal's answers, and then the request that may have been under way.
        """
        if self._followed == self._budget:
            return
        journal = self._account.journal
        paid = journal.count
        reserve = self.plan.step_cost + self.plan.check_cost
        with contextlib.closing(self._units(self._followed)) as units:
            while journal.count == paid and (journal.entries or self._affords(self._budget, reserve)):
                if next(units, None) is None:
                    break
                yield self.plan
        self._followed = self._budget
        save.now()

    def _units(self, budget: int | None) -> Generator[Plan, None, None]:
        """It yields the plan as it stands after each."""
        record, account = self.record, self._account
        account.restart_clock()
        if record.before is None:
            before = self._judge.score(model := account.open("before"))
            with uninterrupted():
                account.close(model, self._judge.apart)
                record.start(before, self.spent)
            yield self._plan(budget)
        if not self._ready:
            assert record.before is not None
            self.learner.set_up(model := account.open("set-up").within(_SET_UP_TOLERANCE), record.before)
            with uninterrupted():
                account.close(model)
                self._ready = True
            yield self._plan(budget)
        plan, first = self._plan(budget), record.steps

        def measure(step: int, batch: Any) -> _Measured:
            model = account.open(f"step {step}").within(_STEP_TOLERANCE)
            return model, finite(lambda: self.learner.measure(model, batch, step))

        def update(step: int, measured: _Measured) -> None:
            with uninterrupted():
                account.close(measured[0])
                record.step(measured[1], self.spent, plan.steps)

        yield from self._check(budget, plan, plan.checks_after(first))
        if self._affords(budget, plan.cost_of(first) + plan.check_cost):
            for done in descend(map(self.learner.prepare, range(first, plan.steps)), measure, update, first):
                yield plan
                yield from self._check(budget, plan, plan.checks_after(done))
                if not self._affords(budget, plan.cost_of(done) + plan.check_cost):
                    break
        yield from self._check(budget, plan, due=True)

    def _check(self, budget: int | None, plan: Plan, due: bool) -> Iterator[Plan]:
        if due and self.record.history[-1].held_out_loss is None and self._affords(budget, plan.check_cost):
            model = self._account.open(f"check {self.record.steps}")
            found = finite(lambda: self._judge.score(self.learner.view(model)))
            with uninterrupted():
                self._account.close(model, self._judge.apart)
                self.record.check(found, self.spent)
            yield plan

    def _affords(self, budget: int | None, cost: int) -> bool:
        """A plan that was changed on resuming does not know what the old one spent."""
        return budget is None or self.spent.evaluations + cost <= budget

    def _report(self, report: Reporter, plan: Plan, **facts: Any) -> None:
        step, checked, paid = self.record.steps, self.record.checked, None
        if checked:
            start = self.record.history[0]
            # A probed pass takes about as long as a plain one, or less.
            paid = start.seconds / start.evaluations * plan.step_cost if start.evaluations else None
            facts |= {"held_out_loss": checked.held_out_loss, "held_out_accuracy": checked.held_out_accuracy}
        facts["evaluations"] = self.spent.evaluations
        if step < plan.free_steps:
            beyond = (plan.steps - plan.free_steps) * (paid or 0.0)
            report("training without queries", step, plan.free_steps, pace=paid and 0.0, beyond=beyond, **facts)
        else:
            report("training", step, plan.steps, pace=paid, **facts)

    def _plugin(self) -> Plugin:
        earlier = self._model.plugin or Plugin(self._model.description.version)
        earlier = replace(earlier, offset=self._model.offset.dense)  # with what `model.at` added
        return earlier.then(self.learner.plugin(self.record.best_values)) if self.record.best_step else earlier
