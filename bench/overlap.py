"""How busy `tune` and `defend` keep the engine, and what a distant oracle costs them. The model is ResNet-20.

Only steps are timed: a run's set-up and its at most 20 checks do not grow with it.
"""

import contextlib
import itertools
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..client import CrossAdam, RemoteModel, connect, export, tune
from ..core.devices import chosen_device, seeded
from ..core.progress import Progress, Reporter, Watcher
from ..defense import Focused, defend
from ..protos.errors import InvalidArgument, ZoracleError
from . import processes
from .networks import ResNet
from .relay import relay

JOBS = ("tune", "tune-batch-statistics", "defend")
_DATA_ROWS, _HELD_OUT, _WARM_UP, _TRIES = 8192, 32, 2, 4
_FEWEST_PROBES, _DEFENSE_PASSES = 60, 195


@dataclass(frozen=True)
class Overlap:
    """Medians over steps. `busy` is the share of a near step in which the engine computes, on `device`.

    A far step is the same one through the relay; `longer` is the share by which it outlasts the near one.
    """

    job: str
    device: str
    evaluations_a_step: int
    near_ms: float
    busy: float
    idle_ms: float
    far_ms: float
    longer: float


@dataclass(frozen=True)
class _Step:
    seconds: float
    busy: float
    evaluations: int


def overlap(
    jobs: Sequence[str] = JOBS,
    step_seconds: Sequence[float] = (0.15, 1.0),
    round_trip: float = 0.05,
    steps: int = 8,
    progress: Watcher | None = None,
    **engine: Any,
) -> Iterator[Overlap]:
    """Each job's steps are sized to about each of `step_seconds`, if the job allows. `engine` goes to `serve`."""
    if unknown := [job for job in jobs if job not in JOBS]:
        raise InvalidArgument(f"there is no job {unknown[0]!r}; choose {', '.join(JOBS)}")
    device, generator = chosen_device(engine.get("device", "auto")), torch.Generator().manual_seed(0)
    data = torch.rand(_DATA_ROWS, 3, 32, 32, generator=generator), torch.randint(10, (_DATA_ROWS,), generator=generator)
    # Left to itself, the engine would begin to compile in the middle of a run.
    engine = {"compile": "always" if device.type == "cuda" else "never", "tunable": "*"} | engine
    report = Reporter(progress)
    for with_statistics in sorted({job == JOBS[1] for job in jobs}):
        with _served(with_statistics, round_trip, engine) as (near, far, busy):
            for job in (job for job in jobs if (job == JOBS[1]) == with_statistics):
                report(job)
                runs, size = _Runs(job, data, device, busy), 1.0
                for seconds in step_seconds:
                    size = runs.sized(near, size, seconds)
                    here, there = (runs.steps(model, size, steps) for model in (near, far))
                    ours, theirs = (statistics.median(step.seconds for step in run) for run in (here, there))
                    share = statistics.median(step.busy / step.seconds for step in here)
                    times = (
                        1e3 * ours,
                        share,
                        1e3 * statistics.median(step.seconds - step.busy for step in here),
                        1e3 * theirs,
                        theirs / ours - 1,
                    )
                    yield (found := Overlap(job, near.description.device, here[0].evaluations, *times))
                    report.note(
                        job, f"{job}: {found.near_ms:,.0f} ms a step, {share:.0%} busy, {found.longer:+.0%} from afar"
                    )


@contextlib.contextmanager
def _served(
    batch_statistics: bool, round_trip: float, engine: dict[str, Any]
) -> Iterator[tuple[RemoteModel, RemoteModel, Callable[[], float]]]:
    """A near connection, a far one, and the seconds for which the engine has computed."""
    busy = multiprocessing.get_context("spawn").Value("d")
    with contextlib.ExitStack() as stack:
        file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "resnet20.onnx")
        with seeded(0):
            net = ResNet()
            for _ in range(30):  # without statistics of its own, its logits would be in the hundreds
                net(torch.rand(4, 3, 32, 32))
            export(net, torch.zeros(2, 3, 32, 32), file, batch_statistics=batch_statistics)
        options, key = processes.keyed(file)
        address, _ = stack.enter_context(processes.oracle(file, busy=busy, **options, **engine))
        distant = stack.enter_context(relay(int(address.rpartition(":")[2]), round_trip))
        near, far = (stack.enter_context(connect(one, key=key)) for one in (address, distant))
        yield near, far, lambda: busy.value


@dataclass(frozen=True)
class _Runs:
    job: str
    data: tuple[torch.Tensor, torch.Tensor]
    device: torch.device
    busy: Callable[[], float]

    def sized(self, model: RemoteModel, size: float, seconds: float) -> float:
        """A step has a fixed cost too, so this takes a few tries. They also warm the engine up."""
        for _ in range(_TRIES):
            tried, size = size, max(1.0, size * seconds / self.steps(model, size, 1)[0].seconds)
            if size < 1.25 * tried:
                break
        return size

    def steps(self, model: RemoteModel, size: float, count: int) -> list[_Step]:
        """So many steps of the job's default method, after a warm-up. They are `size` times its smallest."""
        marks: list[tuple[Progress, float, float]] = []

        def watch(now: Progress) -> None:
            marks.append((now, time.perf_counter(), self.busy()))
            if now.done == _WARM_UP + count:
                raise _Enough

        with contextlib.suppress(_Enough):
            raise ZoracleError(f"{self.job} ended early: {self._run(model, size, _WARM_UP + count, watch)}")
        return [
            _Step(ended - began, after - before, last.evaluations - first.evaluations)
            for (first, began, before), (last, ended, after) in itertools.pairwise(marks)
            if last.done > first.done >= _WARM_UP
        ]

    def _run(self, model: RemoteModel, size: float, steps: int, watch: Watcher) -> str:
        common: dict[str, Any] = {"held_out": _HELD_OUT, "progress": watch}
        if self.job == "defend":
            rows = round(size)
            common |= {"budget": 2 * steps * rows * _DEFENSE_PASSES + 5000, "device": str(self.device)}
            return defend(model, self.data[0], sigma=0.25, method=Focused(rows=rows), free_steps=0, **common).status
        rows = min(128, round(4 * size**0.5))
        probes = max(_FEWEST_PROBES, round(4 * size * _FEWEST_PROBES / rows))
        budget = 2 * steps * rows * probes + 4 * _HELD_OUT
        return tune(model, self.data, method=CrossAdam(rows, probes, augment=True), budget=budget, **common).status


class _Enough(Exception):
    pass
