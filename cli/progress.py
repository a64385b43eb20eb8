"""How far a job is, on stderr."""

import contextlib
import datetime
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from .output import printable, say

if TYPE_CHECKING:
    from ..core.progress import Progress, Watcher

_LOG_SECONDS = 10


@contextlib.contextmanager
def shown() -> Iterator["Watcher"]:
    """Notes as lines. The rest as a bar on a terminal; in a log, at each stage's start and end, and now and then."""
    from rich import progress as bars
    from rich.console import Console

    console, columns = Console(stderr=True), (bars.BarColumn(), bars.TextColumn("{task.description}", markup=False))
    bar = bars.Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task, logged, seen = bar.add_task(""), time.monotonic(), set[tuple[str, int]]()

    def show(now: "Progress") -> None:
        nonlocal logged
        # The first part gives the first estimate of the time.
        milestone = now.stage, 2 if 0 < now.total <= now.done else min(now.done, 1)
        if now.note:
            bar.live.stop()
            say(now.note)
        elif console.is_terminal:
            bar.update(task, total=now.total or 1, completed=now.done, description=printable(_line(now)))
            bar.live.start()
        elif milestone not in seen or time.monotonic() - logged > _LOG_SECONDS:
            say(_line(now))
            seen.add(milestone)
            logged = time.monotonic()

    try:
        yield show
    finally:
        bar.live.stop()


def _line(now: "Progress") -> str:
    parts = [f"{now.stage}: {now.done:,}/{now.total:,}" if now.total else now.stage]
    parts += [] if now.held_out_loss is None else [f"held-out loss {now.held_out_loss:.4g}"]
    parts += [] if now.held_out_accuracy is None else [f"accuracy {now.held_out_accuracy:.1%}"]
    parts += [] if now.seconds_left is None else [f"{datetime.timedelta(seconds=round(now.seconds_left))} left"]
    return ", ".join(parts)
