"""`zoracle bench defense`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from .. import options, output
from ..caller.defending import Draws, FreeSteps, Radii, Sequential, Sigma, SomeRows
from ..options import Data, Json, Seed, Source, Test, counted, grouped
from ..progress import shown
from .budgets import Simulate

_METHODS = "undefended, backpropagation, or a method of `defend`. Repeatable; by default seven."


@grouped(engine=options.ENGINE, reading=options.DATA)
def defense(
    source: Source,
    data: Data,
    test: Test,
    sigma: Sigma,
    engine: dict[str, Any],
    reading: dict[str, Any],
    budget: Annotated[int, counted("The evaluations for each method.")] = 1_000_000,
    method: Annotated[list[str] | None, typer.Option(help=_METHODS)] = None,
    free_steps: FreeSteps = None,
    simulate: Simulate = False,
    n: Draws = 10_000,
    radius: Radii = None,
    sequential: Sequential = False,
    rows: SomeRows = 500,
    out: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Keeps the work, to go on from.")] = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Certified accuracy of the defense's methods on one model, at one budget."""
    from ...bench.defense import COMPARED, Trial, compared
    from ...client import DataOptions, Progress

    if out:
        output.require_folder(out)
    training = {"free_steps": free_steps, "device": engine.get("device", "auto")}
    certifying = {"n": n, "radius": radius, "sequential": sequential, "rows": rows}
    trial = Trial(
        source, data, test, sigma, budget, seed, simulate, DataOptions(**reading), engine, training, certifying
    )
    outcomes, lines = [], []
    with shown() as progress:
        for each in compared(trial, method or COMPARED, out, progress):
            outcomes.append(each)
            shares = " / ".join(f"{100 * share:.1f}" for share in each.accuracy.values())
            psnr = "" if each.psnr is None else f", {each.psnr:.1f} dB"
            cost = f", {each.evaluations:,} {'simulated ' * simulate}evaluations" if each.evaluations else ""
            certified = f"{each.seconds:.0f} s; certified by {each.certifying_evaluations:,}"
            lines.append(f"{each.method:16}{shares}%{psnr}{cost}, {certified}")
            progress(Progress(each.method, note=lines[-1]))
    if out:
        *others, last = outcomes
        last.certificates.plot({each.method: each.certificates for each in others}, last.method).savefig(
            out / "curve.png"
        )
    table = [{key: value for key, value in vars(each).items() if key != "certificates"} for each in outcomes]
    head = f"certified accuracy at radius {' / '.join(f'{radius:g}' for radius in outcomes[0].accuracy)}"
    output.result({"simulated": simulate, "methods": table}, as_json, "\n".join([head, *lines]))
