"""A cell's figures, and how long something takes."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

_ENOUGH_SECONDS, _MOST_RUNS = 1.5, 9


@dataclass(frozen=True)
class Timed:
    """Seconds for the cell's whole work. `transfer` is the batch's way to a model that does nothing.

    Errors are relative to float64. `narrow_share` of the probes took 16 bits. `bandwidth_share` is of the limit
    that the memory sets the standard mix.
    """

    cell: str
    passes: int
    oracle: float
    loop: float | None
    runtime: float | None
    transfer: float = 0.0
    error: float | None = None
    loop_error: float | None = None
    narrow_share: float = 0.0
    bandwidth_share: float | None = None

    @property
    def speedup(self) -> float:
        """Over the better baseline."""
        return min(seconds for seconds in (self.loop, self.runtime) if seconds is not None) / self.oracle


def seconds(work: Callable[[], object]) -> float:
    """The median of as many runs as fit in a moment."""
    runs: list[float] = []
    while sum(runs) < _ENOUGH_SECONDS and len(runs) < _MOST_RUNS:
        began = time.perf_counter()
        work()
        runs.append(time.perf_counter() - began)
    return statistics.median(runs)
