"""Writing a benchmark's three files."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import fields

from ...core.cells import write_csv
from ...core.storage import replacing
from . import charts
from .page import document, table, tag
from .results import FILES, Mark, Outcome, Results
from .rivals import METHODS
from .studies import STUDIES
from .summary import Cell, Metric, Spread, Summary, Target, grouped, summarised

_TERMS = (
    "An evaluation is one row through the model once. Every method pays the same ledger for all of its queries, set-up "
    "and calibration included; scoring is counted apart. Figures are those of a run's last step on test rows, as the "
    "mean over seeds with their range. A target counts as reached from where that mean stays at it or better. The "
    "default is never tuned."
)


def write_report(results: Results, target: float | None = None) -> list[Summary]:
    """`target` is an accuracy or, for a task without one, a loss; by default where the best peer ended."""
    with results.held():
        summaries = [summarised(results, task, target) for task in results.tasks if grouped(results, task)]
        results.save(summaries)
    _write_csv(results)
    with charts.styled():
        parts = [tag("p", _TERMS), *_overview(summaries)]
        parts += [part for summary in summaries for part in _task(results, summary)]
        parts += [
            part for name in STUDIES if name in results.studies for part in STUDIES[name].section(results.studies[name])
        ]
    with replacing(results.folder / FILES[2]) as partial:
        partial.write_text(document("What a query budget buys", parts), "utf-8")
    return summaries


def verdicts(summaries: Sequence[Summary]) -> list[list[str]]:
    """Task, metric, target, who set it, its evaluations, the default's, and their ratio."""
    return [
        [
            *(summary.task, metric, _value(target.value, metric), target.method or "given"),
            *(_count(target.evaluations), _count(target.default_reached, "not reached"), _share(target)),
        ]
        for summary in summaries
        for metric, target in summary.targets.items()
    ]


VERDICT_HEADS = ("task", "metric", "target", "set by", "its evaluations", "the default's", "share")


def _overview(summaries: Sequence[Summary]) -> Iterator[str]:
    if summaries:
        yield tag("h2", "Evaluations that the default takes to match the best peer")
        yield tag("p", "The target is where the best outside peer ended or, if none ran, the best other method.")
        yield table(VERDICT_HEADS, verdicts(summaries))


def _task(results: Results, summary: Summary) -> Iterator[str]:
    about, groups = results.tasks[summary.task], grouped(results, summary.task)
    train, validation, test = about["rows"]
    trials = [run for run in results.runs if run.task == summary.task and run.purpose == "trial"]
    tuning = f"Each rival had up to {summary.trials} trials of its rate and rows, judged on {validation:,} other rows"
    tuning += ", on a simulation of the oracle." if any(run.simulated for run in trials) else "."
    oracle = "SIMULATED from autograd" if about["simulated"] else f"real, on {about['device']}"
    yield tag("h2", summary.task)
    yield tag(
        "p",
        f"{about['about']} It has {about['dimension']:,} values to learn by {about['loss']}, {train:,} training rows "
        f"and {test:,} test rows. Probes are {oracle}. {tuning if trials else 'No method was tuned.'}",
    )
    order = list(dict.fromkeys([*METHODS, *(run.method for run in results.runs)]))
    if any(cell.final for cell in summary.cells):
        yield charts.task_chart(groups, order, {metric: target.value for metric, target in summary.targets.items()})
    shown = list(summary.targets)
    heads = ["method", "budget", "seeds", *shown, *(f"to target {metric}" for metric in shown)]
    heads += ["evaluations", "scoring", "seconds", "MB sent", "settings", "spent on tuning"]
    cells = sorted(summary.cells, key=lambda c: (-c.budget, c.final["loss"].mean if c.final else math.inf))
    yield table(heads, [_row(cell, shown, summary) for cell in cells], bold="default")


def _row(cell: Cell, shown: Sequence[Metric], summary: Summary) -> list[str]:
    if not cell.final:
        return [cell.method, _count(cell.budget), cell.status]
    return [
        cell.method if cell.status == "finished" else f"{cell.method} ({cell.status})",
        *(_count(cell.budget), str(cell.seeds)),
        *(_spread(cell.final[metric], metric, cell.seeds) for metric in shown),
        *(_count(cell.reached[metric]) for metric in shown),
        *(_count(cell.evaluations), _count(cell.scoring), f"{cell.seconds:,.1f}", f"{cell.bytes_sent / 1e6:,.2f}"),
        ", ".join(f"{knob} {value:g}" for knob, value in cell.knobs.items()) or "–",
        _count(summary.trial_evaluations.get(cell.method)),
    ]


def _value(value: float, metric: Metric) -> str:
    return f"{value:.1%}" if metric == "accuracy" else f"{value:.3g}"


def _spread(spread: Spread, metric: Metric, seeds: int) -> str:
    low, high = (_value(value, metric).rstrip("%") for value in (spread.low, spread.high))
    return _value(spread.mean, metric) + (f" ({low}–{high})" if seeds > 1 else "")


def _count(count: float | None, missing: str = "–") -> str:
    return missing if count is None else f"{count:,.0f}"


def _share(target: Target) -> str:
    return "–" if target.share is None else f"{target.share:.0%}"


def _write_csv(results: Results) -> None:
    """A line for each point of each curve. A run's totals have the prefix `run_`."""
    names = [column.name for column in fields(Outcome) if column.name not in ("curve", "knobs")]
    heads = [f"run_{name}" if name in Mark._fields else name for name in names]
    marks = ((run, mark) for run in results.runs for mark in run.curve or [Mark(0, 0, None, None)])
    lines = ([*(getattr(run, name) for name in names), *mark] for run, mark in marks)
    write_csv(results.folder / FILES[1], [[*heads, *Mark._fields], *lines])
