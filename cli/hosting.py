"""The owner's commands."""

import contextlib
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from . import options, output, reports
from .options import Force, Json, Source, grouped

if TYPE_CHECKING:
    from ..core.description import Description

_DRAIN_SECONDS = 10


@grouped(settings=options.SERVING)
def check(source: Source, settings: dict[str, Any], as_json: Json = False) -> None:
    """Show what would be served, by which path, and every problem."""
    from .. import oracle

    report = oracle.check(source, **settings)
    parts = [*map(reports.report_text, report.models), *(f"problem: {problem}" for problem in report.problems)]
    fields = {"ok": not report.problems, "models": [*map(reports.report_fields, report.models)]}
    output.result(fields | {"problems": report.problems}, as_json, "\n\n".join(parts))
    raise typer.Exit(bool(report.problems))


@grouped(settings=options.SERVING)
def serve(source: Source, settings: dict[str, Any], as_json: Json = False) -> None:
    """Answer queries about a model until stopped."""
    from .. import oracle
    from ..oracle.check import model_report

    with oracle.serve(source, **settings) as server:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with contextlib.suppress(KeyboardInterrupt):
            served = [model_report(model) for model in server.models.values()]
            output.say("\n\n".join(map(reports.report_text, served)))
            fields = {"address": server.address, "models": [*map(reports.report_fields, served)]}
            output.result(fields, as_json, f"listening on {server.address}")
            server.wait()
        server.stop(_DRAIN_SECONDS)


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

    from .. import oracle
    from ..client import DataOptions, Plugin
    from ..client.data import as_rows
    from ..client.scoring import batches

    def inputs(description: "Description") -> Any:
        rows = as_rows(data or [], description, DataOptions(**reading))
        return (batch.inputs for _, batch in batches(rows, torch.arange(len(rows)), description))

    output.require_writable(out, force)
    oracle.apply(source, Plugin.load(plugin), out, batches=inputs if data else None, model=model)
    output.result({"out": str(out)}, as_json, f"wrote {out}")
