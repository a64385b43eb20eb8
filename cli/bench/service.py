"""Benchmarks of the oracle as a service. Each starts its own servers, on loopback."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from .. import options, output
from ..options import Json, grouped
from ..progress import shown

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
    output.result(
        {name: asdict(timing) for name, timing in timings.items()}, as_json, output.table(output.spaced(lines))
    )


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


@service.command()
@grouped(engine=options.ENGINE)
def overlap(
    engine: dict[str, Any],
    job: Annotated[
        list[str] | None, typer.Option(help="tune, tune-batch-statistics or defend; by default all.")
    ] = None,
    step_ms: Annotated[list[int] | None, typer.Option(min=1, help="Repeatable; by default 150 and 1000.")] = None,
    tunable: Annotated[list[str] | None, typer.Option(help="Globs of the weights to tune; by default all.")] = None,
    round_trip_ms: Annotated[int, typer.Option(min=0, max=2000, help="What the relay adds.")] = 50,
    steps: Annotated[int, typer.Option(min=1, help="To time, near and far.")] = 8,
    as_json: Json = False,
) -> None:
    """How busy tune and defend keep the engine on ResNet-20, and how much longer a step takes from afar."""
    from ...bench import overlap as benchmark

    seconds, engine = [ms / 1e3 for ms in step_ms or (150, 1000)], engine | {"tunable": tunable or "*"}
    with shown() as progress:
        found = [*benchmark.overlap(job or benchmark.JOBS, seconds, round_trip_ms / 1e3, steps, progress, **engine)]
    lines = [
        f"{one.job:22}{one.evaluations_a_step:9,} evaluations on {one.device} in {one.near_ms:5,.0f} ms, "
        f"{one.busy:.0%} busy, {one.idle_ms:.0f} ms idle; from afar {one.far_ms:5,.0f} ms, {one.longer:+.0%}"
        for one in found
    ]
    output.result({"round_trip_ms": round_trip_ms, "steps": [*map(asdict, found)]}, as_json, "\n".join(lines))


@service.command()
def start(
    device: Annotated[str, typer.Option(help=options.ENGINE["device"][1])] = "auto", as_json: Json = False
) -> None:
    """The time to `zoracle --help`, and from `zoracle serve` to its first probes with no cache."""
    from ...bench.speed import limits
    from ...core.devices import chosen_device

    output.result(asdict(limits.start(str(chosen_device(device)))), as_json)


@service.command()
def growth(
    megabytes: Annotated[int, typer.Option(min=64, max=16_000, help="The oracle's `memory`.")] = 512,
    as_json: Json = False,
) -> None:
    """The time of ten times the probes, rows or draws, and an oracle's memory under 16 heavy callers."""
    from ...bench.speed import limits

    output.result(asdict(limits.growth(megabytes << 20)), as_json)


@service.command()
def waits(
    job: Annotated[list[str] | None, typer.Option(help="Such as coordinates, losses or votes; by default all.")] = None,
    seconds: Annotated[int, typer.Option(min=1, help="For each job.")] = 20,
    as_json: Json = False,
) -> None:
    """How long a one-row query takes while another key runs the largest job that it may."""
    from ...bench import fairness

    found = dict(fairness.waits(seconds, job or ()))
    lines = {
        name: f"median {w.median_ms:.0f} ms, p99 {w.p99_ms:.0f} ms, most {w.most_ms:.0f} ms"
        for name, w in found.items()
    }
    output.result({name: asdict(one) for name, one in found.items()}, as_json, output.table(lines))


@service.command()
def peaks(
    megabytes: Annotated[int, typer.Option(min=64, max=16_000, help="The oracle's `memory`.")] = 256,
    as_json: Json = False,
) -> None:
    """An oracle's memory under long sequences, large images and oversized requests."""
    from ...bench import fairness

    found = dict(fairness.peaks(megabytes << 20))
    lines = {name: f"{peak.share:.2f} of the memory; {peak.outcome}" for name, peak in found.items()}
    output.result({name: asdict(peak) for name, peak in found.items()}, as_json, output.table(lines))
