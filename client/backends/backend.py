"""What stands between a `RemoteModel` and a server, and the pieces that every such thing needs."""

import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Protocol

import torch

from ...core.description import Description
from ...core.losses import NO_LABEL
from ...core.probes import InputProbes
from ...core.query import UNPROBED_FIELDS, Answer, Query
from ...protos.errors import BudgetExhausted, InvalidArgument

_VALUES_AT_ONCE = 1 << 22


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

    def hold(self, evaluations: int) -> None:
        """Set aside a query's cost, so that concurrent queries cannot pass the cap together."""
        with self._lock:
            if self.cap is not None and evaluations > (left := self.cap - self.spent - self._held):
                raise BudgetExhausted(f"the query costs {evaluations:,} evaluations; your own budget has {left:,} left")
            self._held += evaluations

    def release(self, evaluations: int) -> None:
        with self._lock:
            self._held -= evaluations

    def count(self, *, evaluations: int = 0, bytes_sent: int = 0) -> None:
        with self._lock:
            self.spent += evaluations
            self.bytes_sent += bytes_sent


@dataclass
class Tag:
    """Names a series of queries, and adds up what they cost."""

    name: str
    queries: int = 0
    evaluations: int = 0

    def request_id(self, evaluations: int) -> str:
        self.queries += 1
        self.evaluations += evaluations
        return f"{self.name}/{self.queries}"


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


def by_draws(query: Query, labels: Callable[[Mapping[str, torch.Tensor]], torch.Tensor]) -> Answer:
    """Answer a query for votes by sending the noisy rows themselves, where the server cannot draw the noise."""
    assert query.noise is not None
    tiles = query.noise.tiles(query.inputs, max(1, _VALUES_AT_ONCE // sum(x[0].numel() for x in query.inputs.values())))
    blocks = (
        Answer(votes=labels(t.inputs).view(t.draws, -1), first_row=t.first_row, first_probe=t.first_draw) for t in tiles
    )
    return assembled(query, blocks)


def by_passes(query: Query, independent_rows: bool, ask: Callable[[Query], Answer]) -> Answer:
    """Answer input probes by sending the probed inputs themselves, where the server cannot expand them.

    The unprobed pass is needed, and charged, whether or not it was asked for.
    """
    probes, targets = query.probes, query.targets
    assert isinstance(probes, InputProbes) and targets is not None
    base = ask(replace(query, probes=None, want_losses=True))
    assert base.losses is not None
    x, sides = query.inputs[probes.input], (query.mu, -query.mu) if query.central else (query.mu,)
    stack = max(1, _VALUES_AT_ONCE // x.numel()) if independent_rows else 1
    differences = torch.zeros(len(probes), len(sides), query.rows, dtype=torch.float64)
    for start in range(0, len(probes), stack):
        vectors = probes.vectors(slice(start, start + stack), x)
        count = len(vectors)
        others = {name: torch.cat([value] * count) for name, value in query.inputs.items() if name != probes.input}
        for side, mu in enumerate(sides):
            inputs = others | {probes.input: (x + mu * vectors).flatten(0, 1).to(x.dtype)}
            losses = ask(Query(inputs, torch.cat([targets] * count), query.loss, query.offset, want_losses=True)).losses
            assert losses is not None
            differences[start : start + count, side] = losses.view(count, -1) - base.losses
    return replace(base, differences=(differences if query.per_row else differences.mean(2, keepdim=True)).float())
