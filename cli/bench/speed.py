"""`zoracle bench speed` and `zoracle bench model`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from .. import options, output
from ..options import Data, Json, grouped
from ..progress import shown


@grouped(engine=options.ENGINE, reading=options.DATA)
def speed(
    engine: dict[str, Any],
    reading: dict[str, Any],
    cells: Annotated[
        list[str] | None, typer.Argument(help="Globs of MODEL/WORK/ROWS, such as '*/mix/*'; by default all.")
    ] = None,
    rows: Annotated[int | None, typer.Option(min=1, help="In place of each cell's own.")] = None,
    probes: Annotated[int | None, typer.Option(min=1, help="In place of each cell's own passes.")] = None,
    models: Annotated[Path | None, typer.Option(help="A folder that keeps the models' files between runs.")] = None,
    trained: Annotated[Path | None, typer.Option(help="A trained classifier, for the cells 'trained/*'.")] = None,
    data: Annotated[list[str] | None, typer.Option(metavar="PATH", help="Labelled data for it. Repeatable.")] = None,
    plot: Annotated[Path | None, typer.Option(help="A PNG file to draw the speed-ups in.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace what is already at --plot.")] = False,
    seed: options.Seed = 0,
    as_json: Json = False,
) -> None:
    """Each kind of query on each kind of model through gRPC, beside a plain PyTorch loop and plain ONNX Runtime."""
    from ...bench.speed import chart, report
    from ...bench.speed.measuring import Trained
    from ...client import DataOptions

    if bool(trained) != bool(data):
        raise typer.BadParameter("give --trained and --data together")
    own = Trained(trained, data, DataOptions(**reading)) if trained and data else None
    if plot:
        output.require_writable(plot, force, [])
    if models:
        output.require_folder(models)
    with shown() as progress:
        found = report.speed(cells or (), rows, probes, models, own, seed, progress, engine)
    if plot:
        chart.draw(found, plot)
    output.result(asdict(found), as_json, found.table())


@grouped(reading=options.DATA)
def model(
    source: Annotated[Path, typer.Argument(metavar="MODEL.onnx|oracle.toml", show_default=False)],
    data: Data,
    reading: dict[str, Any],
    tunable: Annotated[list[str] | None, typer.Option(help="Globs of the weights to probe; by default all.")] = None,
    rows: Annotated[int, typer.Option(min=1, help="In the batch.")] = 8,
    probes: Annotated[int, typer.Option(min=1, help="Spread over the tensors.")] = 256,
    mu: Annotated[list[float] | None, typer.Option(help="Repeatable; by default 5e-3.")] = None,
    way: Annotated[
        list[str] | None, typer.Option(help="auto, float32, float16, bfloat16 or general. Repeatable; by default auto.")
    ] = None,
    device: Annotated[str, typer.Option(help=options.ENGINE["device"][1])] = "auto",
    as_json: Json = False,
) -> None:
    """The error against float64 and the probes a second of your own model, beside a plain PyTorch loop."""
    from ...bench.model import measure
    from ...client import DataOptions

    settings = {"tunable": tunable or "*", "device": device}
    with shown() as progress:
        asked = rows, probes, mu or [5e-3], way or ["auto"]
        found = measure(source, data, DataOptions(**reading), *asked, progress, settings)
    lines = [
        f"{row.way:9} mu {row.mu:<7g} error {row.error:.1e}  {row.probes_a_second:8.1f} probes/s"
        + (f"  {row.narrow_share:.0%} in 16 bits" if row.narrow_share else "")
        for row in found.rows
    ]
    head = f"{found.probes} probes of {rows} rows on {found.device}; a MeZO step sends {found.mezo_step_bytes:,} bytes"
    output.result(asdict(found), as_json, "\n".join([f"{head}, {found.batch_bytes:,} of them its batch", *lines]))
