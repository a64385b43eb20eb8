"""Commands that run a server and a client of their own."""

from dataclasses import asdict
from typing import Annotated, Any, Literal

import typer

from . import options, output
from .options import Json, grouped

bench = typer.Typer(help="Measure zoracle on this machine.", no_args_is_help=True)


def demo(job: Annotated[Literal["tune"], typer.Argument()] = "tune", seed: int = 0, as_json: Json = False) -> None:
    """Train a hidden CNN from scratch on bundled digits, by loss queries alone."""
    from ..bench.demos import tune_demo

    with output.training_progress() as progress:
        outcome = tune_demo(seed=seed, progress=progress)
    output.result(asdict(outcome), as_json)


@bench.command()
@grouped(engine=options.ENGINE)
def speed(
    engine: dict[str, Any],
    rows: Annotated[int, typer.Option(min=2)] = 128,
    probes: Annotated[int | None, typer.Option(min=1, help="By default the whole mix on a GPU, 600 on a CPU.")] = None,
    seed: int = 0,
    as_json: Json = False,
) -> None:
    """Probes a second on ResNet-20 through gRPC, beside a plain PyTorch loop."""
    from ..bench import speed as benchmark

    output.result(asdict(benchmark.speed(rows=rows, probes=probes, seed=seed, say=output.say, **engine)), as_json)
