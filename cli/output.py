"""Results go to stdout, as text or as one JSON object. All else goes to stderr."""

import contextlib
import datetime
import json
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

if TYPE_CHECKING:
    from ..client import Progress

_LOG_SECONDS = 10


def say(text: str) -> None:
    typer.echo(printable(text), err=True)


def printable(text: str) -> str:
    """Names come from files and servers, and must not steer the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "?", text)


def result(fields: Mapping[str, Any], as_json: bool, text: str | None = None) -> None:
    if as_json:
        # JSON has no NaN or infinity.
        typer.echo(json.dumps(json.loads(json.dumps(fields, default=str), parse_constant=lambda _: None)))
    else:
        typer.echo(printable(table(fields) if text is None else text))


def table(fields: Mapping[str, Any]) -> str:
    width = max(map(len, fields))
    return "\n".join(f"{name.replace('_', ' '):{width}}  {_shown(value)}" for name, value in fields.items())


def _shown(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return {None: "-", True: "yes", False: "no"}[value]
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= abs(value) < math.inf else f"{value:.4g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def require_writable(path: Path, force: bool, inputs: Iterable[str | Path | None]) -> None:
    """Before any work is done, and paid for."""
    from ..protos.errors import BadFile

    if path.is_dir() or not path.parent.is_dir():
        raise BadFile(f"cannot write {path}: " + ("it is a folder" if path.is_dir() else "its folder does not exist"))
    if path.exists() and any(given and Path(given).exists() and path.samefile(given) for given in inputs):
        raise BadFile(f"{path} would be written, but it is one of this command's inputs; choose another --out")
    if path.exists() and not force:
        raise BadFile(f"{path} exists; choose another name, or add --force to replace it")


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
