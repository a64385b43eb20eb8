"""What drawing votes will cost, and how it is going."""

import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Quote:
    """The most that a run will spend, and about the most bytes of rows that it will send.

    Where `noise` is "oracle" a row travels once for each look, and where it is "local", once for each draw.
    """

    rows: int
    evaluations: int
    bytes: int
    noise: str


@dataclass(frozen=True)
class Counting:
    """The first comes before anything is spent. `done` is the share of the quoted draws that are made or spared."""

    quote: Quote
    done: float
    evaluations: int
    seconds_left: float | None


def reporter(progress: Callable[[Counting], None] | None, quote: Quote, first: int) -> Callable[[int, int], None]:
    """Takes the evaluations so far and the most that are to come, which is `first` now."""
    began = time.monotonic()

    def report(evaluations: int, to_come: int) -> None:
        seconds = (time.monotonic() - began) * to_come / (first - to_come) if to_come < first else None
        if progress:
            progress(Counting(quote, 1 - to_come / quote.evaluations, evaluations, seconds))

    return report
