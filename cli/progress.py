"""How far a job is, on stderr."""

import contextlib
import datetime
import math
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from .output import say

if TYPE_CHECKING:
    from ..client import Progress
    from ..client.local.fitting import Stage, Watcher
    from ..defense import Counting

_LOG_SECONDS = 10


class Bar:
    """A bar on a terminal, or a line now and then in a log."""

    def __init__(self) -> None:
        from rich import progress as bars
        from rich.console import Console

        self.started, self._logged, console = False, -math.inf, Console(stderr=True)
        columns = bars.BarColumn(), bars.TextColumn("{task.description}", markup=False)
        self._bar = bars.Progress(*columns, console=console, disable=not console.is_terminal, transient=True)
        self._task = self._bar.add_task("")

    def start(self, cost: str) -> None:
        say(cost)
        self.started = True
        self._bar.start()

    def show(self, done: float, total: float, line: str, seconds_left: float | None, log: bool = False) -> None:
        line += "" if seconds_left is None else f", {datetime.timedelta(seconds=round(seconds_left))} left"
        if self._bar.disable and (log or time.monotonic() - self._logged > _LOG_SECONDS):
            say(line)
            self._logged = time.monotonic()
        self._bar.update(self._task, total=total, completed=done, description=line)

    def stop(self) -> None:
        if not self._bar.disable:
            self._bar.stop()


@contextlib.contextmanager
def progress_bar() -> Iterator[Bar]:
    bar = Bar()
    try:
        yield bar
    finally:
        bar.stop()


@contextlib.contextmanager
def training_progress() -> Iterator[Callable[["Progress"], None]]:
    """The cost first, and then the steps."""
    with progress_bar() as bar:

        def report(progress: "Progress") -> None:
            plan, step = progress.plan, progress.step
            if bar.started:
                bar.show(step, plan.steps, _progress_line(progress), progress.seconds_left, step in (1, plan.steps))
                return
            start = f"resuming at step {step:,} of" if step else "taking"
            free = f"{plan.free_steps:,} free steps and " if plan.free_steps else ""
            bar.start(
                f"{plan.method}: {start} {free}{plan.steps - plan.free_steps:,} steps of {plan.rows:,} rows, checked "
                f"on {plan.held_out:,} held-out rows, for at most {plan.evaluations:,} evaluations"
            )

        yield report


def _progress_line(progress: "Progress") -> str:
    parts = [f"step {progress.step:,}/{progress.plan.steps:,}"]
    if (point := progress.checked) is not None:
        parts.append(f"held-out loss {point.held_out_loss:.4g}")
        parts += [] if point.held_out_accuracy is None else [f"accuracy {point.held_out_accuracy:.1%}"]
    return ", ".join(parts)


@contextlib.contextmanager
def stages() -> Iterator["Watcher"]:
    with progress_bar() as bar:
        seen: set[str] = set()

        def report(stage: "Stage") -> None:
            line = f"{stage.name}: {stage.done:,}/{stage.total:,}" if stage.total else stage.name
            if bar.started:
                bar.show(stage.done, stage.total or 1, line, None, stage.name not in seen)
            else:
                bar.start(line)
            seen.add(stage.name)

        yield report


@contextlib.contextmanager
def counting_progress(more: str = "") -> Iterator[Callable[["Counting"], None]]:
    """The cost and the traffic first, and then how far it is."""
    from rich.filesize import decimal

    with progress_bar() as bar:

        def report(counting: "Counting") -> None:
            quote = counting.quote
            if not bar.started:
                where = "the oracle draws the noise" if quote.noise == "oracle" else "each noisy row must travel"
                cure = "" if quote.noise == "oracle" else " (the owner can spare that by mounting the plugin)"
                cost = f"at most {quote.evaluations:,} evaluations and {decimal(quote.bytes)} of traffic"
                bar.start(f"{quote.rows:,} rows take {cost}: {where}{cure}{more}")
            else:
                line = f"{counting.done:.0%}, {counting.evaluations:,} evaluations"
                bar.show(counting.done, 1, line, counting.seconds_left)

        yield report
