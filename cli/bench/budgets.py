"""`zoracle bench budgets`."""

import contextlib
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .. import options, output
from ..failures import INTERRUPTED
from ..options import Force, Json, Loss, counted, grouped
from ..progress import shown

if TYPE_CHECKING:
    from ...bench.budgets import Task

Folder = Annotated[Path, typer.Option(metavar="FOLDER", help="Keeps the work; the same command goes on from it.")]
Simulate = Annotated[bool, typer.Option("--simulate", help="Answer probes from autograd.")]
_SOURCE = "An oracle's HOST:PORT, or a model to serve here. Without it, the built-in tasks run."
_METHOD = "Repeatable; by default all that are installed. FILE.py:NAME is a method of your own."
_QUICK_METHODS = ("default", "sparse-adam", "rge", "sparse-random")


@grouped(connection=options.CONNECTION, reading=options.DATA)
def budgets(
    out: Folder,
    connection: dict[str, Any],
    reading: dict[str, Any],
    source: Annotated[str | None, typer.Argument(metavar="[ADDRESS|MODEL.onnx]", help=_SOURCE)] = None,
    data: Annotated[list[str] | None, typer.Option(metavar="PATH", help="Your data. Repeatable.")] = None,
    test: Annotated[list[str] | None, typer.Option(metavar="PATH", help="By default a part of --data.")] = None,
    tunable: Annotated[list[str] | None, typer.Option(help="Globs of a served model's weights to tune.")] = None,
    loss: Loss = "",
    task: Annotated[list[str] | None, typer.Option(help="scratch, shift, int8, transformer or tabular.")] = None,
    study: Annotated[list[str] | None, typer.Option(help="quadratics, certified or privacy.")] = None,
    method: Annotated[list[str] | None, typer.Option(help=_METHOD)] = None,
    budget: Annotated[list[int] | None, counted("The evaluations of a run. Repeatable.")] = None,
    seeds: Annotated[int | None, typer.Option(min=1, help="3 by default.")] = None,
    trials: Annotated[int | None, typer.Option(min=0, help="The runs that tune each rival; 5 by default.")] = None,
    target: Annotated[float | None, typer.Option(help="An accuracy, or a loss where there is none.")] = None,
    simulate: Simulate = False,
    quick: Annotated[bool, typer.Option("--quick", help="A small report, in under a minute.")] = False,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Compare methods × budgets × seeds, and write report.html, results.json and results.csv.

    With no model, --task or --study, it runs every built-in task and study. Runs add up in FOLDER.
    """
    if source and not (data and budget):
        raise typer.BadParameter("a model of your own needs --data and at least one --budget")
    if not source and (data or test or tunable or loss or connection or reading):
        raise typer.BadParameter("options of data and connections need an ADDRESS or a MODEL.onnx")
    from ...bench.budgets import Results, benchmark, built_in, harness, own_task, report, rivals, studies
    from ...client import DataOptions
    from ...core.storage import locked

    for given, known in ((task, built_in.TASKS), (study, studies.STUDIES)):
        if unknown := [name for name in given or () if name not in known]:
            raise typer.BadParameter(f"there is no {unknown[0]!r}; choose {', '.join(known)}")
    if not (source or task or study):
        task, study = ["tabular"] if quick else list(built_in.TASKS), list(studies.STUDIES)
    methods = rivals.entries(method or (_QUICK_METHODS if quick else ()))
    if not method and not quick and (absent := [name for name in rivals.METHODS if name not in methods]):
        output.say(f"leaving out {', '.join(absent)}, which need the extra: pip install '.[peers]'")
    seeds = seeds or (2 if quick else harness.SEEDS)
    trials = (2 if quick else harness.TRIALS) if trials is None else trials

    def tasks() -> Iterator["Task"]:
        if source and data and budget:
            with _model(source, tunable, simulate, connection) as model:
                yield own_task(model, data, budget, test=test, loss=loss, options=DataOptions(**reading))
        for name in task or ():
            with built_in.built_in(name, out / "work", budget or ([3000, 6000] if quick else ()), simulate) as one:
                yield one

    output.require_folder(out)
    out.mkdir(exist_ok=True)
    with locked(out / "report.html"):
        results = Results.open(out, force)
        try:
            with contextlib.closing(tasks()) as each:  # type: ignore[type-var]
                for one in each:
                    with shown() as progress:
                        benchmark(one, results, methods, seeds=seeds, trials=trials, progress=progress)
            for name in study or ():
                output.say(f"studying {name}")
                studies.study(name, results, quick, 1 if quick else seeds)
        except KeyboardInterrupt:
            output.say(f"interrupted; {output.to_go_on(force)}")
            raise typer.Exit(INTERRUPTED) from None
        finally:
            summaries = report.write_report(results, target) if results.runs or results.studies else []
    lines = [report.VERDICT_HEADS, *report.verdicts(summaries)] if summaries else []
    text = [output.columns(lines)] if lines else []
    fields = {"report": str(out / "report.html"), "tasks": [asdict(summary) for summary in summaries]}
    output.result(fields, as_json, "\n".join([*text, f"the report is {fields['report']}"]))


@contextlib.contextmanager
def _model(source: str, tunable: list[str] | None, simulate: bool, connection: dict[str, Any]) -> Iterator[Any]:
    from ...bench.simulated import simulated
    from ...client import connect
    from ...oracle import serve

    local = Path(source).suffix.lower() in (".onnx", ".toml")
    if not local and (tunable or simulate):
        raise typer.BadParameter("--tunable and --simulate need a model file, not an address")
    with contextlib.ExitStack() as opened:
        if simulate:
            yield simulated(source, tunable=tunable)
        else:
            address = opened.enter_context(serve(source, tunable=tunable)).address if local else source
            yield opened.enter_context(connect(address, **connection))
