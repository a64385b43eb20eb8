"""The report's sections beyond the tasks. Each runs on its own local models, and never touches a hosted one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import charts, quadratics
from .page import table, tag
from .results import Results

_SIGMA, _RADIUS, _TEACHERS = 0.5, 0.25, 56


@dataclass(frozen=True)
class Study:
    """`measure` takes a folder to work in, whether to be quick, and the number of seeds."""

    measure: Callable[[Path, bool, int], dict[str, Any]]
    section: Callable[[dict[str, Any]], Iterator[str]]


def study(name: str, results: Results, quick: bool = False, seeds: int = 1) -> None:
    """Add one of `STUDIES` to the results, unless they have it, and at this size or a larger one."""
    with results.held():
        known = results.studies.get(name)
        if known is None or known["quick"] > quick or (known["quick"] == quick and known["seeds"] < seeds):
            (folder := results.folder / "work" / f"{name}{'-quick' * quick}").mkdir(exist_ok=True)
            results.studies[name] = STUDIES[name].measure(folder, quick, seeds) | {"quick": quick, "seeds": seeds}
            results.save()


def _certified(folder: Path, quick: bool, seeds: int) -> dict[str, Any]:
    from ..defense import Trial, compared
    from ..demos import digits, digits_classifier

    file, ((train, _), test) = folder / "digits.onnx", digits()
    if not file.exists():
        digits_classifier(file)
    training = {"free_steps": 150} if quick else {}
    certifying = {
        "n": 500 if quick else 1000,
        "radius": [0, _RADIUS],
        "sequential": True,
        "rows": 100 if quick else 360,
    }
    budgets, runs = (10_000, 40_000) if quick else (30_000, 120_000, 480_000), []
    for budget in budgets:
        trial = Trial(file, train, test, _SIGMA, budget, training=training, certifying=certifying)
        methods = ["undefended"] * (budget == budgets[0]) + (["focused"] if quick else ["focused", "zo-ds"])
        for found in compared(trial, methods, folder / str(budget)):
            costs = {"evaluations": found.evaluations, "certifying": found.certifying_evaluations}
            runs.append({"method": found.method, "budget": budget, "accuracy": found.accuracy[_RADIUS], **costs})
    return {"runs": runs, "n": certifying["n"], "rows": certifying["rows"]}


def _certified_section(found: dict[str, Any]) -> Iterator[str]:
    runs, lines = found["runs"], _lines(found["runs"], "budget")
    lines["undefended"] = (budgets := lines["focused"][0]), lines["undefended"][1] * len(budgets)
    yield tag("h2", "Certified accuracy against budget")
    yield tag(
        "p",
        f"A denoiser is learnt by queries for a hidden CNN on digits, at σ = {_SIGMA}. {found['rows']} test rows are "
        f"certified at radius {_RADIUS} by up to {found['n']:,} draws each. One seed.",
    )
    yield charts.line_chart([("budget", "certified accuracy", lines)], percent=True)
    rows = [[r["method"], f"{r['evaluations']:,}", f"{r['accuracy']:.1%}", f"{r['certifying']:,}"] for r in runs]
    yield table(["method", "evaluations", "certified accuracy", "evaluations of certifying"], rows)


def _privacy(folder: Path, quick: bool, seeds: int) -> dict[str, Any]:
    from ..distillation import DELTA, digits_task, forced, fresh_student, local_teachers

    task, epsilons = digits_task(), (2.0, 8.0) if quick else (1.0, 2.0, 4.0, 8.0, 16.0)
    with local_teachers(task, teachers=_TEACHERS) as (model, _):
        students = (fresh_student(model, task, e, method=forced(_TEACHERS, e, task.classes)) for e in epsilons)
        scores = [student.accuracy.overall for student in students]
        twin = fresh_student(model, task, 0).accuracy.overall
    return {"epsilons": epsilons, "students": scores, "twin": twin, "delta": DELTA}


def _privacy_section(found: dict[str, Any]) -> Iterator[str]:
    epsilons, students = found["epsilons"], found["students"]
    lines = {"student": (epsilons, students), "with no teacher": (epsilons, [found["twin"]] * len(epsilons))}
    yield tag("h2", "Student accuracy against ε")
    yield tag(
        "p",
        f"A CNN with one label for each digit is distilled from {_TEACHERS} teachers, at δ = {found['delta']:g}. They "
        "are trained here, on bundled digits, so no hosted model's privacy is spent. One run each, under fresh noise.",
    )
    yield charts.line_chart([("ε", "test accuracy", lines)], percent=True)
    rows = [
        [f"{epsilon:g}", f"{score:.1%}"]
        for epsilon, score in zip([0, *epsilons], [found["twin"], *students], strict=True)
    ]
    yield table(["ε", "test accuracy"], rows)


def _lines(runs: list[dict[str, Any]], x: str) -> dict[str, tuple[list[float], list[float]]]:
    own = {run["method"]: [other for other in runs if other["method"] == run["method"]] for run in runs}
    return {method: ([run[x] for run in each], [run["accuracy"] for run in each]) for method, each in own.items()}


STUDIES = {
    "quadratics": Study(lambda folder, quick, seeds: quadratics.measure(quick, seeds), quadratics.section),
    "certified": Study(_certified, _certified_section),
    "privacy": Study(_privacy, _privacy_section),
}
