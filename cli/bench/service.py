"""Benchmarks of the oracle as a service. Each starts its own servers, on loopback."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from .. import output
from ..options import Json

service = typer.Typer(help="Measure the oracle as a service.", no_args_is_help=True)


@service.command()
def latency(
    calls: Annotated[int, typer.Option(min=10, help="To time, one after another.")] = 3000,
    mlserver: Annotated[Path | None, typer.Option(help="The mlserver program, to time beside the oracle.")] = None,
    runtime: Annotated[Path, typer.Option(help="MLServer's runtime class.")] = Path("examples/mlserver/runtime.py"),
    as_json: Json = False,
) -> None:
    """The time of a one-row query, with a key and a durable ledger."""
    from ...bench import service as benchmark

    timings = benchmark.latency(calls, mlserver, runtime)
    lines = {
        name: f"median {t.median_ms:.2f} ms, p99 {t.p99_ms:.2f} ms, {t.calls_a_second:,.0f} calls a second"
        for name, t in timings.items()
    }
    output.result({name: asdict(timing) for name, timing in timings.items()}, as_json, output.table(lines))


@service.command()
def scaling(
    replicas: Annotated[int, typer.Option(min=2, help="To compare with one.")] = 2,
    rows: Annotated[int, typer.Option(min=1, help="In a step.")] = 32,
    probes: Annotated[int, typer.Option(min=1, help="In a step.")] = 600,
    rounds: Annotated[int, typer.Option(min=1, help="The steps to time.")] = 3,
    as_json: Json = False,
) -> None:
    """Probes a second on one replica and on several, each pinned to a core."""
    from ...bench import service as benchmark

    output.result(asdict(benchmark.scaling(replicas, rows, probes, rounds)), as_json)


@service.command()
def soak(
    seconds: Annotated[int, typer.Option(min=1, help="How long to go on.")] = 600,
    calls_a_second: Annotated[int, typer.Option(min=1, help="The pace.")] = 20,
    as_json: Json = False,
) -> None:
    """An oracle's memory under a paced mix of calls."""
    from ...bench import service as benchmark

    output.result(asdict(benchmark.soak(seconds, calls_a_second)), as_json)
