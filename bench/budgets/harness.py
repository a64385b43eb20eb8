"""Methods × budgets × seeds, all through the one training loop and the oracle's own ledger."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass, replace
from pathlib import Path
from typing import Any

from ...client.methods import Method, choose_method
from ...client.methods.calibrating import Calibrating
from ...client.methods.front_space import space_for
from ...client.methods.spaces import dimension, weight_gauge
from ...client.training.resuming import started
from ...client.training.spending import journalled
from ...client.tuning import Job, described
from ...core.progress import Progress, Reporter, Watcher
from ...protos.errors import BadFile, BudgetExhausted, InvalidArgument, NotPermitted, Unreachable, VersionMismatch
from .results import Mark, Outcome, Purpose, Results
from .rivals import Entry, Situation, as_entry, entries
from .tasks import Task

TRIALS, SEEDS = 5, 3
_TRIAL_SEED, _CHECKS, _CALIBRATION_BUDGET = 1_000_003, 21, 40_000
_FACTORS = {"rate": 3.0, "rows": 0.5}
_FEWEST_ROWS = 4
_STOPS: dict[str, type[BaseException]] = {
    "interrupted": KeyboardInterrupt,
    "out of budget": BudgetExhausted,
    "server lost": Unreachable,
}


def benchmark(
    task: Task,
    results: Results,
    methods: Mapping[str, Method | Entry] | None = None,
    *,
    seeds: int = SEEDS,
    trials: int = TRIALS,
    progress: Watcher | None = None,
) -> None:
    """Add to `results` the runs that it lacks. By default, the methods are all that are installed.

    Each rival first gets `trials` runs at the largest budget, under a seed of their own, to choose its rate and rows.
    """
    if seeds < 1 or trials < 0 or not task.budgets or min(task.budgets) < 1:
        raise InvalidArgument("a benchmark needs a seed or more, no fewer than 0 trials, and budgets of at least 1")
    chosen = entries(()) if methods is None else {name: as_entry(method) for name, method in methods.items()}
    with results.held():
        bench, budgets = _Bench(task, results, progress), sorted({int(budget) for budget in task.budgets})
        most = bench.cost(chosen, budgets, seeds, trials)
        if (left := task.model.remaining) is not None and left < most - bench.begun(budgets[-1]):
            raise BudgetExhausted(
                f"the benchmark costs up to {most:,} evaluations, and {left:,} are left; ask for less"
            )
        report, size = Reporter(progress), f"{len(chosen)} methods, {len(budgets)} budgets, {seeds} seeds"
        report(task.name, quote=most, note=f"{task.name}: {size}: at most {most:,} evaluations")
        bench.register()
        for name, entry in chosen.items():
            knobs = bench.tuned(name, entry, budgets[-1], trials)
            for budget in budgets:
                runs = [bench.outcome(name, entry, knobs, "scored", budget, seed) for seed in range(seeds)]
                losses = ", ".join(f"{run.final_loss:.4g}" for run in runs)
                ending = f"loss {losses}" if runs[0].curve else runs[0].status
                report.note(task.name, f"  {name} at {budget:,}: {ending}")


def search(start: Mapping[str, float], trials: int, loss: Callable[[dict[str, float]], float]) -> dict[str, float]:
    """Move one knob at a time by its factor, on while that helps and else the other way; then by the factor's root."""
    best, tried = dict(start), {tuple(start.values()): loss(dict(start))}

    def moves() -> Iterator[tuple[str, float]]:
        for power in (1, 1, 0.5, 0.5, 0.25):
            for knob in start:
                yield from ((knob, _FACTORS[knob] ** (sign * power)) for sign in (1, -1))

    for knob, factor in moves():
        while len(tried) < trials:
            value = best[knob] * factor
            moved = best | {knob: max(_FEWEST_ROWS, round(value)) if knob == "rows" else float(f"{value:.4g}")}
            if (key := tuple(moved.values())) in tried:
                break
            tried[key] = loss(moved)
            lowest = tried[tuple(best.values())]
            # While nothing has worked, smaller values are the likelier cure.
            if not (tried[key] < lowest or (lowest == math.inf and factor < 1)):
                break
            best = moved
    return best


class _Bench:
    def __init__(self, task: Task, results: Results, progress: Watcher | None) -> None:
        self._task, self._results, self._progress = task, results, progress
        self._simulated = task.model.description.path == "simulated"
        known = results.tasks.get(task.name)
        self._identity = {"fingerprint": task.fingerprint, "simulated": self._simulated}
        self._identity["loss_version"] = task.model.description.loss_versions.get(task.loss, "")
        if known and any(known.get(name, value) != value for name, value in self._identity.items()):
            raise BadFile(
                f"{results.folder} holds runs of {task.name} with another model, data or oracle; choose another "
                "folder, or add --force"
            )

    def cost(self, methods: Mapping[str, Entry], budgets: Sequence[int], seeds: int, trials: int) -> int:
        """On the task's own oracle, less the runs that have been made."""
        task, done = self._task, [run for run in self._results.runs if run.task == self._task.name]
        total = 0 if task.name in self._results.tasks else _CALIBRATION_BUDGET // 4
        for name, entry in methods.items():
            own = [(run.purpose, run.budget, run.seed) for run in done if run.method == name]
            wanted = [budget for budget in budgets for seed in range(seeds) if ("scored", budget, seed) not in own]
            total += sum(wanted) + len(wanted) * _CHECKS * len(task.test)
            if entry.tuned and task.stand_in is None:
                left = max(0, trials - own.count(("trial", budgets[-1], _TRIAL_SEED)))
                total += left * (budgets[-1] + _CHECKS * len(task.validation))
        return total

    def begun(self, budget: int) -> int:
        """The most that a stopped benchmark may have paid already for the part that it was at."""
        task = self._task
        if not any((self._results.folder / "work").glob("*.checkpoint")):
            return 0
        if task.name not in self._results.tasks:
            return _CALIBRATION_BUDGET // 4
        return budget + _CHECKS * max(len(task.test), len(task.validation))

    def register(self) -> None:
        """Rivals are told, at no charge, whether the loss is noisy, and the μ that stands clear of that."""
        task, about = self._task, self._task.model.description
        if task.name not in self._results.tasks:
            setting, _ = Job(
                task.model, "", choose_method("auto", about)[1], task.train, task.test, task.loss, 0
            ).setting(None)
            space = None if about.tunable else space_for(setting, None)
            with journalled(task.model, checkpoint := self._checkpoint("calibration")) as model:
                found, _ = Calibrating(setting, _CALIBRATION_BUDGET).run(model, space.gauge if space else weight_gauge)
            self._results.tasks[task.name] = {
                "about": task.about,
                **self._identity,
                "device": about.device,
                "loss": task.loss,
                "dimension": dimension(about, space),
                "rows": [len(task.train), len(task.validation), len(task.test)],
                "noisy_mu": None if found is None or found.smooth else found.clear_mu,
                "evaluations": model.tag and model.tag.evaluations,
            }
            self._results.save()
            checkpoint.unlink(missing_ok=True)

    def tuned(self, name: str, entry: Entry, budget: int, trials: int) -> dict[str, float]:
        method = self._method(entry, budget, {})
        start = {knob: value for knob in _FACTORS if (value := getattr(method, knob, None))}
        if not (entry.tuned and trials and start and is_dataclass(method)):
            return {}
        return search(start, trials, lambda to: self.outcome(name, entry, to, "trial", budget, _TRIAL_SEED).final_loss)

    def outcome(
        self, name: str, entry: Entry, knobs: dict[str, float], purpose: Purpose, budget: int, seed: int
    ) -> Outcome:
        task, runs, method = self._task, self._results.runs, self._method(entry, budget, knobs)
        model = (task.stand_in if purpose == "trial" else None) or task.model
        simulated = model.description.path == "simulated"
        wanted = Outcome(task.name, name, entry.role, purpose, budget, seed, described(method), knobs, simulated, "")
        if made := [run for run in runs if run.place == wanted.place and run.setting == wanted.setting]:
            return made[0]
        held = task.validation if purpose == "trial" else task.test
        job = Job(model, name, choose_method(method, model.description)[1], task.train, held, task.loss, seed, True)
        checkpoint = self._checkpoint(wanted.place, wanted.setting)
        found = replace(wanted, **self._run(job, budget, checkpoint))
        if purpose == "scored":
            runs[:] = [replace(run, purpose="superseded") if run.place == wanted.place else run for run in runs]
        runs.append(found)
        self._results.save()
        checkpoint.unlink(missing_ok=True)
        return found

    def _checkpoint(self, *part: object) -> Path:
        key = hashlib.sha256(repr((self._task.fingerprint, *part)).encode()).hexdigest()
        return self._results.folder / "work" / f"{key[:16]}.checkpoint"

    def _tell(self, progress: Progress) -> None:
        """The benchmark has given its own quote, which covers each run's."""
        if self._progress:
            self._progress(replace(progress, note="", quote=None))

    def _method(self, entry: Entry, budget: int, knobs: Mapping[str, float]) -> Method:
        noisy_mu = self._results.tasks[self._task.name]["noisy_mu"]
        method: Any = entry.make(Situation(self._task.model.description, budget, noisy_mu))
        tuned: Method = replace(method, **knobs) if knobs else method
        return tuned

    def _run(self, job: Job, budget: int, checkpoint: Path) -> dict[str, Any]:
        try:
            run = started(job.start, job.model, budget, checkpoint, True)
            _ = run.plan
        except BadFile:
            raise
        except (InvalidArgument, BudgetExhausted) as error:
            return {"status": f"not run: {error}"}
        status, reason = run.advance(self._tell, checkpoint)
        if status in _STOPS:
            raise _STOPS[status](f"{reason}; run the same benchmark again to go on")
        if isinstance(run.stopped_by, BadFile | NotPermitted | VersionMismatch):
            raise run.stopped_by  # no fault of the method's, so the run must not count as its failure
        curve = [
            Mark(
                p.evaluations,
                p.seconds,
                p.held_out_loss if math.isfinite(p.held_out_loss) else None,
                p.held_out_accuracy,
            )
            for p in run.record.history
            if p.held_out_loss is not None
        ]
        spent = run.spent
        costs = {"evaluations": spent.evaluations, "seconds": spent.seconds, "bytes_sent": spent.bytes_sent}
        return costs | {"status": status, "scoring": spent.apart, "retreats": run.record.retreats, "curve": curve}
