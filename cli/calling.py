"""The caller's commands."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from . import options, output, reports
from .options import Address, Data, Force, Json, Loss, grouped

if TYPE_CHECKING:
    from ..client import Trained

PluginFile = Annotated[Path | None, typer.Option(metavar="FILE", help="A plugin to use the model with.")]
_METHODS = "auto, sparse-adam, deepzero, mezo, low-rank, front-end, colour, affine or prompt."


@grouped(connection=options.CONNECTION)
def describe(address: Address, connection: dict[str, Any], as_json: Json = False) -> None:
    """Show what an oracle offers. This costs nothing."""
    from ..client import connect

    with connect(address, **connection) as model:
        about, left = model.description, model.remaining
    text = reports.description_text(about, evaluations_left="no limit" if left is None else left)
    output.result(reports.description_fields(about) | {"remaining": left}, as_json, text)


@grouped(connection=options.CONNECTION, reading=options.DATA)
def evaluate(
    address: Address,
    data: Data,
    connection: dict[str, Any],
    reading: dict[str, Any],
    plugin: PluginFile = None,
    loss: Loss = "",
    as_json: Json = False,
) -> None:
    """Score a model, with or without a plugin, for one evaluation a row."""
    from .. import client

    with client.connect(address, **connection) as model:
        used = model.using(plugin) if plugin else model
        score = client.evaluate(used, data, loss=loss, options=client.DataOptions(**reading))
    output.result(
        {"accuracy": score.accuracy, "loss": score.loss, "rows": score.rows, "evaluations": model.spent}, as_json
    )


@grouped(connection=options.CONNECTION, reading=options.DATA)
def tune(
    address: Address,
    data: Data,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The plugin to write.")],
    connection: dict[str, Any],
    reading: dict[str, Any],
    budget: Annotated[int | None, typer.Option(min=1, help="The most evaluations to spend.")] = None,
    method: Annotated[str, typer.Option(help=_METHODS)] = "auto",
    loss: Loss = "",
    held_out: Annotated[list[str] | None, typer.Option(metavar="PATH", help="Data that picks the result.")] = None,
    plugin: PluginFile = None,
    seed: int = 0,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Learn a plugin that lowers the model's loss on your data.

    Beside FILE go its learning curve (FILE.csv, FILE.png) and FILE.checkpoint. Run the same command again to resume
    a run that was stopped, or with a larger --budget to extend one.
    """
    from .. import client

    checkpoint, table, picture = (Path(f"{out}.{ending}") for ending in ("checkpoint", "csv", "png"))
    for path in (out, table, picture):
        output.require_writable(path, force or checkpoint.exists(), [*data, *(held_out or ()), plugin])
    with client.connect(address, **connection) as model, output.training_progress() as progress:
        start = model.using(plugin) if plugin else model
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "training stopped early")
            tuned = client.tune(
                start,
                data,
                budget=budget,
                method=method,
                loss=loss,
                held_out=held_out,
                seed=seed,
                options=client.DataOptions(**reading),
                checkpoint=checkpoint,
                resume=not force,
                progress=progress,
            )
    tuned.plugin.save(out)
    tuned.write_csv(table)
    tuned.plot().savefig(picture)
    output.result(_summary(tuned) | {"plugin": str(out), "curve": str(table)}, as_json)
    if tuned.status != "finished":
        again = f"run the same command{' without --force' if force else ''} to go on"
        advice = "start afresh with another --method" if tuned.status == "diverged" else again
        output.say(f"{tuned.status}{f' ({tuned.reason})' if tuned.reason else ''}; the best so far is kept: {advice}")
        raise typer.Exit(130 if tuned.status == "interrupted" else 1)
    if tuned.best == tuned.before:
        output.say("nothing did surely better on the held-out rows, so the plugin changes nothing")


def _summary(tuned: "Trained") -> dict[str, Any]:
    """Scores are on the held-out rows."""
    before, best = tuned.before, tuned.best
    return {
        "status": tuned.status,
        "method": tuned.plan.method,
        "before": before and before.held_out_accuracy,
        "after": best and best.held_out_accuracy,
        "loss_before": before and before.held_out_loss,
        "loss_after": best and best.held_out_loss,
        "steps": max(0, len(tuned.history) - 1),
        "evaluations": tuned.evaluations,
    }
