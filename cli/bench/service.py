"""Benchmarks of the oracle as a service. Each starts its own servers, on loopback."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from .. import output
from ..options import Json

service = typer.Typer(help="Measure the oracle as a service.", no_args_is_help=True)
Count = Annotated[int, typer.Option(min=1)]


@service.command()
def latency(
    calls: Annotated[int, typer.Option(min=10)] = 3000,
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
    replicas: Annotated[int, typer.Option(min=2)] = 2,
    rows: Count = 32,
    probes: Count = 600,
    rounds: Count = 3,
    as_json: Json = False,
) -> None:
    """Probes a second on one replica and on several, each pinned to a core."""
    from ...bench import service as benchmark

    output.result(asdict(benchmark.scaling(replicas, rows, probes, rounds)), as_json)


@service.command()
def soak(seconds: Count = 600, calls_a_second: Count = 20, as_json: Json = False) -> None:
    """An oracle's memory under a paced mix of calls."""
    from ...bench import service as benchmark

    output.result(asdict(benchmark.soak(seconds, calls_a_second)), as_json)
