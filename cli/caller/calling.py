"""The caller's commands."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from .. import options, output, reports
from ..options import Address, Budget, Data, Force, HeldOut, Json, Loss, PluginFile, PluginOut, Seed, grouped
from ..progress import shown
from . import training

_METHODS = "auto, cross-adam, sparse-adam, deepzero, mezo, low-rank, front-end, colour, affine or prompt."


@grouped(connection=options.CONNECTION)
def describe(address: Address, connection: dict[str, Any], as_json: Json = False) -> None:
    """Show what an oracle offers. This costs nothing."""
    from ...client import connect

    with connect(address, **connection) as model:
        fields, text = reports.described(model)
    output.result(fields, as_json, text)


@grouped(connection=options.CONNECTION, reading=options.DATA)
def evaluate(
    address: Address,
    data: Data,
    connection: dict[str, Any],
    reading: dict[str, Any],
    plugin: PluginFile = None,
    loss: Loss = "",
    force: Annotated[bool, typer.Option("--force", help="Start afresh, and not where a stopped run ended.")] = False,
    as_json: Json = False,
) -> None:
    """Score a model, with or without a plugin, for one evaluation a row.

    Run the same command again to resume a run that was stopped.
    """
    from ... import client
    from ...client.data import labelled_rows
    from . import resuming

    with client.connect(address, **connection) as model:
        used = model.using(plugin) if plugin else model
        rows = labelled_rows(data, model.description, client.DataOptions(**reading))
        with resuming.keeping_answers(force, used, rows, loss) as kept:
            with shown() as progress:
                checkpoint = kept and kept / "answers"
                score = client.evaluate(
                    used, rows, loss=loss, checkpoint=checkpoint, resume=not force, progress=progress
                )
            fields = {"accuracy": score.accuracy, "loss": score.loss, "rows": score.rows}
            # Another server is also asked for trial rows.
            evaluations = max(score.rows * model.description.label_draws, model.spent)
            output.result(fields | {"evaluations": evaluations}, as_json)
        if "losses" not in model.description.queries:
            output.say("there is no loss, since the owner offers you only labels")


@grouped(connection=options.CONNECTION, reading=options.DATA)
def tune(
    address: Address,
    data: Data,
    out: PluginOut,
    connection: dict[str, Any],
    reading: dict[str, Any],
    budget: Budget = None,
    method: Annotated[str, typer.Option(help=_METHODS)] = "auto",
    loss: Loss = "",
    held_out: HeldOut = None,
    plugin: PluginFile = None,
    seed: Seed = 0,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Learn a plugin that lowers the model's loss on your data.

    Beside FILE go its learning curve (FILE.csv, FILE.png) and FILE.checkpoint. Run the same command again to resume
    a run that was stopped, or with a larger --budget to extend one.
    """
    from ... import client

    with training.prepared(out, force, [*data, *(held_out or ()), plugin]) as checkpoint:
        with client.connect(address, **connection) as model, shown() as progress:
            tuned = client.tune(
                model.using(plugin) if plugin else model,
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
        training.finish(tuned, out, force, as_json)


@grouped(connection=options.CONNECTION, reading=options.DATA)
def plan(
    address: Address,
    data: Data,
    connection: dict[str, Any],
    reading: dict[str, Any],
    budget: Budget = None,
    method: Annotated[str, typer.Option(help=_METHODS)] = "auto",
    loss: Loss = "",
    held_out: HeldOut = None,
    plugin: PluginFile = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Say what `tune` with the same options will do and how long it will take, for a few queries.

    It also measures the loss's noise and curvature.
    """
    from ... import client

    with client.connect(address, **connection) as model, shown() as progress:
        found = client.plan(
            model.using(plugin) if plugin else model,
            data,
            budget=budget,
            method=method,
            loss=loss,
            held_out=held_out,
            seed=seed,
            options=client.DataOptions(**reading),
            progress=progress,
        )
    output.result(asdict(found), as_json)
