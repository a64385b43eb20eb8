"""What a run has spent, counted a unit of work at a time."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass

from ...core.checkpoint import Checkpoint, saving
from ...core.journal import Journal
from ...core.storage import PathLike
from ..backends.paying import Tag
from ..model import RemoteModel


@dataclass
class Spent:
    """`apart` is the evaluations of the units that count toward nothing else."""

    evaluations: int = 0
    seconds: float = 0.0
    bytes_sent: int = 0
    apart: int = 0


class Account:
    """A unit's requests are named after it and their answers are journalled, so it can be done again at no charge."""

    def __init__(self, model: RemoteModel, journal: Journal, spent: Spent) -> None:
        self._model = model
        self.journal = journal
        self.spent = spent
        self._bought_before = journal.count
        self._since = self._now()

    def open(self, unit: str) -> RemoteModel:
        """The model to query."""
        self._bought_before = self.journal.count
        return self._model.tagged(Tag(f"{self.journal.name}/{unit}", self.journal))

    def close(self, unit: RemoteModel, apart: bool = False) -> None:
        """Count a unit that was opened, with all the time and traffic since the one before."""
        assert unit.tag is not None
        (began, sent), self._since = self._since, self._now()
        if apart:
            self.spent.apart += unit.tag.evaluations
        else:
            self.spent.evaluations += unit.tag.evaluations
            self.spent.seconds += self._since[0] - began
            self.spent.bytes_sent += self._since[1] - sent
        self.journal.settle()
        if self.journal.count > self._bought_before:
            # Any answers that are left belong to a course that the run has left, and were paid for all the same.
            self.spent.evaluations += self.journal.write_off()

    def restart_clock(self) -> None:
        self._since = self._now()

    def _now(self) -> tuple[float, int]:
        return time.monotonic(), self._model.backend.meter.bytes_sent


@contextlib.contextmanager
def journalled(model: RemoteModel, path: PathLike) -> Iterator[RemoteModel]:
    """Give a view for one unit of work outside a run, whose answers are kept at `path` and not bought again.

    The caller holds a lock, names `path` after the model's version, and removes it once the result is stored.
    """
    saved = Checkpoint.at(path)
    journal = saved.journal if saved and saved.journal else Journal()
    with saving(path, lambda: Checkpoint({}, {}, journal=journal.copy()), journal):
        yield model.tagged(Tag(journal.name, journal))
