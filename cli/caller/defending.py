"""The commands of the certified defense."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .. import options, output
from ..options import Address, Budget, Data, Force, HeldOut, Json, PluginFile, PluginOut, Seed, grouped
from ..progress import shown
from . import training

if TYPE_CHECKING:
    from ...defense import Certificates

_SIGMA = "The noise's standard deviation at the model's input: 0.25 is a quarter of the range of pixels from 0 to 1."
_METHODS = "auto, focused, mse, zo-ds, zo-ds-cge, zo-ae-ds or deepzero."
_BASELINE = "A curve to draw beside this one: an earlier --out, or 'undefended' to certify that as well. Repeatable."
Sigma = Annotated[float, typer.Option(help=_SIGMA, show_default=False)]
Alpha = Annotated[float, typer.Option(help="The chance of a wrong answer that is allowed for each row.")]
Input = Annotated[str | None, typer.Option(help="The input that takes the noise, if the model has several of floats.")]
Device = Annotated[str, typer.Option(help="Where the denoiser runs: auto, cpu, cuda or cuda:N.")]
FreeSteps = Annotated[int | None, typer.Option(help="Steps without queries, before the paid ones.")]
Draws = Annotated[int, typer.Option(help="The draws that count a row's votes.")]
Radii = Annotated[list[float] | None, typer.Option(help="In the data's units. Repeatable; by default 0 to 3 sigma.")]
Sequential = Annotated[bool, typer.Option("--sequential", help="Stop a row once its radii are settled.")]
SomeRows = Annotated[int | None, typer.Option(min=1, help="Certify only so many rows, evenly spaced.")]
NoiseSeed = Annotated[int | None, typer.Option(help="Fixes the noise, which is otherwise fresh.")]


@grouped(connection=options.CONNECTION, reading=options.DATA)
def defend(
    address: Address,
    data: Data,
    sigma: Sigma,
    out: PluginOut,
    connection: dict[str, Any],
    reading: dict[str, Any],
    budget: Budget = None,
    method: Annotated[str, typer.Option(help=_METHODS)] = "auto",
    denoiser: Annotated[str, typer.Option(help="auto, unet, dncnn or dense.")] = "auto",
    free_steps: FreeSteps = None,
    input: Input = None,
    held_out: HeldOut = None,
    plugin: PluginFile = None,
    seed: Seed = 0,
    device: Device = "auto",
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Learn a denoiser under which the model keeps its labels in noise. The data needs no labels.

    Beside FILE go its learning curve (FILE.csv, FILE.png), some denoised rows (FILE.denoised.png) and FILE.checkpoint.
    Run the same command again to resume a run that was stopped, or with a larger --budget to extend one.
    """
    from ... import client, defense

    picture = training.beside(out, "denoised.png")
    with training.prepared(out, force, [*data, *(held_out or ()), plugin], picture) as checkpoint:
        with client.connect(address, **connection) as model, shown() as progress:
            defended = defense.defend(
                model.using(plugin) if plugin else model,
                data,
                sigma=sigma,
                budget=budget,
                method=method,
                denoiser=denoiser,
                free_steps=free_steps,
                input=input,
                held_out=held_out,
                seed=seed,
                device=device,
                options=client.DataOptions(**reading),
                checkpoint=checkpoint,
                resume=not force,
                progress=progress,
            )
        fidelity = defended.fidelity
        fidelity.plot().savefig(picture)
        more = {"psnr_before": fidelity.noisy, "psnr_after": fidelity.denoised, "picture": str(picture)}
        training.finish(defended, out, force, as_json, more)


@grouped(connection=options.CONNECTION, reading=options.DATA)
def certify(
    address: Address,
    data: Data,
    sigma: Sigma,
    connection: dict[str, Any],
    reading: dict[str, Any],
    plugin: PluginFile = None,
    out: Annotated[Path | None, typer.Option(metavar="FOLDER", help="For the table, the curve and the votes.")] = None,
    n: Draws = 10_000,
    alpha: Alpha = 0.001,
    n0: Annotated[int, typer.Option(help="The draws that choose its class.")] = 100,
    radius: Radii = None,
    sequential: Sequential = False,
    rows: SomeRows = None,
    baseline: Annotated[list[str] | None, typer.Option(metavar="FOLDER", help=_BASELINE)] = None,
    input: Input = None,
    seed: NoiseSeed = None,
    device: Device = "auto",
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Certify an L2 radius for each row, within which the smoothed model keeps its label.

    Run the same command again to resume a run that was stopped.
    """
    from ... import client, defense
    from ...client.data import as_rows
    from . import certifying, resuming

    folder = certifying.Folder(out, force, baseline or [], bool(plugin))
    with client.connect(address, **connection) as model:
        read = as_rows(data, model.description, client.DataOptions(**reading))
        settings: dict[str, Any] = {"sigma": sigma, "n": n, "alpha": alpha, "n0": n0, "radius": radius, "rows": rows}
        settings |= {"sequential": sequential, "input": input, "seed": seed}

        def run(view: client.RemoteModel, checkpoint: Path | None) -> "Certificates":
            with shown() as progress:
                return defense.certify(
                    view, read, device=device, checkpoint=checkpoint, resume=not force, progress=progress, **settings
                )

        used, twice = model.using(plugin) if plugin else model, certifying.UNDEFENDED in (baseline or ())
        if twice:
            output.say("the undefended baseline comes second, and takes as many evaluations again")
        with resuming.keeping("votes", out, force, used, read, settings) as kept:
            found = run(used, certifying.votes_file(kept))
            try:
                folder.write(found, used, read)
                if twice:
                    folder.baselines[certifying.UNDEFENDED] = run(model, certifying.votes_file(kept, found))
                    folder.draw(found)
            finally:
                output.result(folder.summary(found), as_json, certifying.text(found, folder.baselines))
    if found.abstained == 1:
        output.say(f"every row abstained: no class leads under sigma {sigma:g}; lower it, or see `zoracle defend`")


@grouped(connection=options.CONNECTION, reading=options.DATA)
def predict(
    address: Address,
    data: Data,
    connection: dict[str, Any],
    reading: dict[str, Any],
    plugin: PluginFile = None,
    sigma: Annotated[float | None, typer.Option(help=f"Predict with the smoothed model. {_SIGMA}")] = None,
    n: Annotated[int, typer.Option(help="With --sigma, the draws for each row.")] = 100,
    alpha: Alpha = 0.001,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="A CSV for the labels, in place of stdout.")] = None,
    input: Input = None,
    seed: NoiseSeed = None,
    device: Device = "auto",
    force: Force = False,
    as_json: Json = False,
) -> None:
    """A label for each row. A smoothed model gives -1 where it abstains.

    Run the same command again to resume a run that was stopped.
    """
    from ... import client, defense
    from ...client.data import as_rows
    from ...client.scoring import labels
    from ...core.cells import write_csv
    from ...core.storage import locked
    from . import certifying, resuming

    if sigma is None and (n, alpha, input, seed) != (100, 0.001, None, None):
        raise client.InvalidArgument("--n, --alpha, --input and --seed are for the smoothed model; give --sigma too")
    if out:
        output.require_writable(out, force, [*data, plugin])
    with locked(out), client.connect(address, **connection) as model, contextlib.ExitStack() as until_written:
        used = model.using(plugin) if plugin else model
        unlabelled = client.DataOptions(**reading).without_labels()
        read = as_rows(data, model.description, unlabelled)
        if sigma is None:
            kept = until_written.enter_context(resuming.keeping_answers(force, used, read, None))
            with shown() as progress:
                found = labels(used, read, unlabelled, progress, kept and kept / "answers", not force).tolist()
            evaluations = len(found) * model.description.label_draws
        else:
            settings: dict[str, Any] = {"sigma": sigma, "n": n, "alpha": alpha, "input": input, "seed": seed}
            kept = until_written.enter_context(resuming.keeping("votes", None, force, used, read, settings))
            saving: dict[str, Any] = {"checkpoint": certifying.votes_file(kept), "resume": not force}
            with shown() as progress:
                found = defense.predict(used, read, device=device, progress=progress, **saving, **settings).tolist()
            evaluations = len(found) * n
        fields = {"rows": len(found), "abstained": found.count(-1) / len(found)}
        fields["evaluations"] = max(evaluations, model.spent)  # another server is also asked for trial rows
        if out is None:
            output.result(fields | {"labels": found}, as_json, "\n".join(map(str, found)))
        else:
            write_csv(out, [("row", "label"), *enumerate(found)])
            output.result(fields | {"table": str(out)}, as_json)
