"""How far a job is. Every function that takes long reports this to its `progress`, and prints nothing."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Progress:
    """`done` of the `total` parts of a `stage` are done: steps, rows or draws. A stage without parts has a total of 0.

    A `note` is a line worth keeping. A job that spends evaluations begins with one, before it has spent any, and with
    the `quote`: the most that it will spend. `evaluations` are those so far, and the held-out scores are the latest.
    """

    stage: str
    done: int = 0
    total: int = 0
    seconds_left: float | None = None
    note: str = ""
    quote: int | None = None
    evaluations: int = 0
    held_out_loss: float | None = None
    held_out_accuracy: float | None = None


Watcher = Callable[[Progress], None]


class Reporter:
    """Tells a caller's `progress`, if there is one, and works out the time that is left from the stage's pace."""

    def __init__(self, progress: Watcher | None) -> None:
        self._progress, self._stage, self._first, self._began = progress, "", 0, 0.0

    def __call__(
        self, stage: str, done: int = 0, total: int = 0, *, pace: float | None = None, beyond: float = 0.0, **facts: Any
    ) -> None:
        """`pace` guesses a part's seconds until one has been timed, and `beyond` those of the stages that follow."""
        if self._progress is None:
            return
        if stage != self._stage or done <= self._first:
            self._stage, self._first, self._began = stage, done, time.monotonic()
        else:
            pace = (time.monotonic() - self._began) / (done - self._first)
        left = None if pace is None else max(0, total - done) * pace + beyond
        self._progress(Progress(stage, done, total, left, **facts))

    def note(self, stage: str, line: str) -> None:
        self(stage, note=line)
