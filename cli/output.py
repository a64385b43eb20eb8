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


@contextlib.contextmanager
def training_progress() -> Iterator[Callable[["Progress"], None]]:
    """The cost first; then a bar on a terminal, or a line now and then in a log."""
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True)
    columns = bars.BarColumn(), bars.TextColumn("{task.description}", markup=False)
    bar = bars.Progress(*columns, console=console, disable=not console.is_terminal, transient=True)
    task, logged = bar.add_task(""), None

    def report(progress: "Progress") -> None:
        nonlocal logged
        plan, line = progress.plan, _progress_line(progress)
        if logged is None:
            start = f"resuming at step {progress.step:,} of" if progress.step else "taking"
            say(
                f"{plan.method}: {start} {plan.steps:,} steps of {plan.rows:,} rows, checked on {plan.held_out:,} "
                f"held-out rows, for at most {plan.evaluations:,} evaluations"
            )
            logged = -math.inf
            bar.start()
        elif not console.is_terminal and (time.monotonic() - logged > _LOG_SECONDS or progress.step in (1, plan.steps)):
            say(line)
            logged = time.monotonic()
        bar.update(task, total=plan.steps, completed=progress.step, description=line)

    try:
        yield report
    finally:
        if console.is_terminal:
            bar.stop()


def _progress_line(progress: "Progress") -> str:
    parts = [f"step {progress.step:,}/{progress.plan.steps:,}"]
    if (point := progress.checked) is not None:
        parts.append(f"held-out loss {point.held_out_loss:.4g}")
        parts += [] if point.held_out_accuracy is None else [f"accuracy {point.held_out_accuracy:.1%}"]
    if progress.seconds_left is not None:
        parts.append(f"{datetime.timedelta(seconds=round(progress.seconds_left))} left")
    return ", ".join(parts)
