"""The owner's commands."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .. import options, output, reports
from ..options import Force, Json, Source, grouped
from . import running, supervising

if TYPE_CHECKING:
    from ...core.description import Description
    from ...oracle import Report


@grouped(settings=options.SERVING)
def check(source: Source, settings: dict[str, Any], as_json: Json = False) -> None:
    """Show what would be served, by which path, and every problem."""
    from ... import oracle

    report = oracle.check(source, **settings)
    lines = [*(f"note: {note}" for note in report.notes), *(f"problem: {problem}" for problem in report.problems)]
    parts = [*_texts(report), "\n".join(lines)]
    fields = {"ok": not report.problems, **_fields(report)}
    output.result(fields | {"notes": report.notes, "problems": report.problems}, as_json, "\n\n".join(parts))
    raise typer.Exit(bool(report.problems))


@grouped(settings=options.SERVING)
def serve(
    source: Source,
    settings: dict[str, Any],
    devices: Annotated[
        str | None, typer.Option(help="Run a process on each: 'all' for every GPU, or a list such as cuda:0,cuda:2.")
    ] = None,
    log: Annotated[running.Level, typer.Option(help="The least that is logged; debug has every call.")] = "info",
    as_json: Json = False,
) -> None:
    """Answer queries about a model until stopped.

    SIGHUP reloads the settings and the models. SIGTERM and Ctrl-C let running calls finish.
    """

    def ready(started: running.Started) -> None:
        # In a log, stderr holds JSON lines alone.
        if sys.stderr.isatty():
            output.say("\n\n".join(_texts(started)))
        fields = {"address": started.address, "metrics": started.metrics}
        output.result(fields | _fields(started), as_json, f"listening on {started.address}")

    if devices is None:
        running.run(source, settings, log, ready)
    else:
        supervising.run(source, settings, log, ready, devices)


@grouped(reading=options.DATA)
def apply(
    source: Source,
    plugin: Annotated[Path, typer.Argument(metavar="PLUGIN", show_default=False)],
    out: Annotated[Path, typer.Option(metavar="NEW.onnx", help="The file to write.")],
    reading: dict[str, Any],
    data: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="Rows to freeze batch statistics from.")
    ] = None,
    model: Annotated[str, typer.Option(help="The model's name, if the TOML file has several.")] = "",
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Bake a plugin into a plain ONNX file."""
    import torch

    from ... import oracle
    from ...client import DataOptions
    from ...client.data import as_rows, batches

    def inputs(description: "Description") -> Any:
        rows = as_rows(data or [], description, DataOptions(**reading))
        return (batch.inputs for _, batch in batches(rows, torch.arange(len(rows)), description))

    for path in (out, Path(f"{out}.data")):  # a large model keeps its weights in the second
        output.require_writable(path, force, [source, plugin, *(data or ())])
    oracle.apply(source, plugin, out, batches=inputs if data else None, model=model)
    output.result({"out": str(out)}, as_json, f"wrote {out}")


def _texts(served: "Report | running.Started") -> list[str]:
    private = (reports.private_text(one.description, one.budget, one.notes) for one in served.private)
    return [*map(reports.report_text, served.models), *private]


def _fields(served: "Report | running.Started") -> dict[str, Any]:
    private = [reports.private_fields(one.description, one.budget) | {"notes": one.notes} for one in served.private]
    return {"models": [*map(reports.report_fields, served.models)], "private": private}
