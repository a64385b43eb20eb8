"""What a run has spent, counted a unit of work at a time."""

import time
from dataclasses import dataclass

from ..backends.backend import Tag
from ..model import RemoteModel


@dataclass
class Spent:
    """`apart` is the evaluations of the units that count toward nothing else."""

    evaluations: int = 0
    seconds: float = 0.0
    bytes_sent: int = 0
    apart: int = 0


class Account:
    """A unit's requests are named after it, so one that is cut short can be done again at no charge."""

    def __init__(self, model: RemoteModel, run: str, spent: Spent) -> None:
        self._model, self.run, self.spent = model, run, spent
        self._since = self._now()

    def open(self, unit: str) -> RemoteModel:
        """The model to query."""
        return self._model.tagged(Tag(f"{self.run}/{unit}"))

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

    def restart_clock(self) -> None:
        self._since = self._now()

    def _now(self) -> tuple[float, int]:
        return time.monotonic(), self._model.backend.meter.bytes_sent
