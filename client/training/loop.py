"""The one training loop. Plugins, denoisers, teachers, students and the benchmarks' classifiers all step here."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from ..backends.waiting import ahead

Batch = TypeVar("Batch")
Found = TypeVar("Found")


def descend(
    batches: Iterable[Batch],
    measure: Callable[[int, Batch], Found],
    update: Callable[[int, Found], object],
    first: int = 0,
) -> Iterator[int]:
    """Take a step for each batch, numbered from `first`, and yield how many are done. The caller may stop at any yield.

    A batch is made while the step before it waits for a server, so it must not depend on that step. `measure` may be
    cut short, so it must leave to `update` all that changes what is learnt.
    """
    for step, batch in enumerate(ahead(batches), first):
        update(step, measure(step, batch))
        yield step + 1
