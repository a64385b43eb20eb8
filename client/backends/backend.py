"""What stands between a `RemoteModel` and a server, and the pieces that every such thing needs."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Protocol

import torch

from ...core.description import Description
from ...core.losses import NO_LABEL
from ...core.query import UNPROBED_FIELDS, Answer, Query
from ...protos.errors import BudgetExhausted, InvalidArgument


class Meter:
    """A connection's spending, and the caller's own cap on it."""

    def __init__(self, cap: int | None) -> None:
        if cap is not None and cap < 0:
            raise InvalidArgument(f"the budget is {cap}; it cannot be negative")
        self.cap, self.spent, self.bytes_sent = cap, 0, 0
        self._held = 0
        self._lock = threading.Lock()

    @property
    def remaining(self) -> int | None:
        return None if self.cap is None else self.cap - self.spent

    def require(self, evaluations: int) -> None:
        if self.cap is not None and evaluations > (left := self.cap - self.spent - self._held):
            raise BudgetExhausted(f"the query costs {evaluations:,} evaluations; your own budget has {left:,} left")

    @contextlib.contextmanager
    def holding(self, evaluations: int) -> Iterator[None]:
        """Set aside a query's cost, so that concurrent queries cannot pass the cap together."""
        with self._lock:
            self.require(evaluations)
            self._held += evaluations
        try:
            yield
        finally:
            with self._lock:
                self._held -= evaluations

    def count(self, *, evaluations: int = 0, bytes_sent: int = 0) -> None:
        with self._lock:
            self.spent += evaluations
            self.bytes_sent += bytes_sent


class Backend(Protocol):
    description: Description
    meter: Meter
    expands_probes: bool

    def ask(self, query: Query, request_id: str) -> Answer:
        """Answer a checked query of any size, and count it on the meter."""

    def remaining(self) -> int | None:
        """What the server will still answer."""

    def weights(self) -> dict[str, torch.Tensor]: ...

    def close(self) -> None: ...


def assembled(query: Query, blocks: Iterable[Answer]) -> Answer:
    """A whole answer from its blocks. Those of a mean add up, so a caller can weight the parts of a split batch."""
    if query.noise is not None:
        return Answer(votes=_placed(query, blocks))
    differences = None if query.probes is None else torch.zeros(query.differences_shape, dtype=torch.float32)
    unprobed: list[Answer] = []
    for block in blocks:
        if block.differences is not None and differences is not None:
            probes, _, rows = block.differences.shape
            first = block.first_row if query.per_row else 0
            differences[block.first_probe : block.first_probe + probes, :, first : first + rows] += block.differences
        unprobed.append(block)
    unprobed.sort(key=lambda block: block.first_row)
    parts = {name: [part for b in unprobed if (part := getattr(b, name)) is not None] for name in UNPROBED_FIELDS}
    labels, losses, outputs = (torch.cat(found) if found else None for found in parts.values())
    return Answer(labels, losses, outputs, differences)


def _placed(query: Query, blocks: Iterable[Answer]) -> torch.Tensor:
    """Each vote has one place, so none counts twice, and one that never came counts against its class."""
    votes = torch.full((query.draws, query.rows), NO_LABEL, dtype=torch.int32)
    for block in blocks:
        if block.votes is not None:
            draws, rows = block.votes.shape
            votes[block.first_probe : block.first_probe + draws, block.first_row : block.first_row + rows] = block.votes
    return votes
