"""A cell's figures, and how long something takes."""

import time
from collections.abc import Callable
from dataclasses import dataclass

# Each way runs three times, unless it is very long; and a short one, more often.
_FEWEST_ROUNDS, _MOST_ROUNDS, _ENOUGH_SECONDS, _LONG_SECONDS = 3, 9, 2.5, 25


@dataclass(frozen=True)
class Timed:
    """Seconds for the cell's whole work. `transfer` is the batch's way to a model that does nothing.

    Errors are relative to float64. `narrow_share` of the probes took 16 bits, and `plain_share` plain passes.
    For a mix, `first` is the run that began at the 30th second, and `convolutions` the time of its convolutions alone.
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
    plain_share: float = 0.0
    first: float | None = None
    convolutions: float | None = None

    @property
    def speedup(self) -> float:
        """Over the better baseline."""
        return min(seconds for seconds in (self.loop, self.runtime) if seconds is not None) / self.oracle


def once(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def least_seconds(*ways: Callable[[], object]) -> list[float]:
    """The best time of each. They take turns, so that a machine whose speed drifts treats them alike."""
    runs: list[list[float]] = [[] for _ in ways]
    for round_number in range(_MOST_ROUNDS):
        for way, own in zip(ways, runs, strict=True):
            if sum(own) < (_LONG_SECONDS if round_number < _FEWEST_ROUNDS else _ENOUGH_SECONDS):
                own.append(once(way))
    return [min(own) for own in runs]
