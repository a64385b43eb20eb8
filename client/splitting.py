"""Splitting a query into requests that keep to an oracle's limits, at the same total charge."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..core.description import Description
from ..core.probes import (
    InputBasis,
    InputCoordinates,
    InputCosines,
    InputDirections,
    Probes,
    WeightCoordinates,
    WeightDirections,
)
from ..core.query import Answer, Query


@dataclass(frozen=True)
class Piece:
    """A part of a query, and where its answer belongs. `share` is its share of the rows."""

    query: Query
    first_row: int = 0
    first_probe: int = 0
    share: float = 1.0

    def placed(self, block: Answer) -> Answer:
        """A block of this piece's answer, as one of the whole query's."""
        differences = block.differences
        if differences is not None and not self.query.per_row:
            differences = differences * self.share
        first_row, first_probe = self.first_row + block.first_row, self.first_probe + block.first_probe
        return replace(block, differences=differences, first_row=first_row, first_probe=first_probe)


def pieces(query: Query, model: Description) -> Iterator[Piece]:
    """Rows that depend on one another stay together, and the oracle refuses them if they are too many."""
    limits, rows = model.limits, query.rows
    if model.independent_rows:
        tensors = [*query.inputs.values(), *([] if query.targets is None else [query.targets])]
        offset_bytes = 4 * sum(tensor.size for tensor in model.tunable.values()) if query.offset else 0
        room = (limits.request_bytes - offset_bytes) // 2  # the rest is for probes and names
        answered = 2 + query.want_outputs * abs(math.prod(model.output_shape))
        rows = min(limits.rows, room // sum(x[0].nbytes for x in tensors), limits.reply_values // (2 * answered))
    for first_row in range(0, query.rows, max(1, rows)):
        part = query if rows >= query.rows else _rows(query, slice(first_row, first_row + max(1, rows)))
        count, sides, columns = part.differences_shape
        each = part.probes.basis[0].nbytes if isinstance(part.probes, InputBasis) and count else 8
        most = max(
            1, min(limits.probes, limits.reply_values // (2 * sides * columns), limits.request_bytes // 4 // each)
        )
        for first_probe in range(0, max(1, count), most):
            some = part if most >= count else probe_range(part, first_probe, first_probe + most)
            yield Piece(some, first_row, first_probe, part.rows / query.rows)


def probe_range(query: Query, start: int, stop: int) -> Query:
    """Some of a query's probes. Only the first range asks for the unprobed pass."""
    assert query.probes is not None
    query = replace(query, probes=_sliced(query.probes, slice(start, stop), query))
    return replace(query, want_labels=False, want_losses=False, want_outputs=False) if start else query


def _rows(query: Query, rows: slice) -> Query:
    probes = query.probes
    if isinstance(probes, InputDirections):
        probes = replace(probes, first_row=probes.first_row + rows.start)
    inputs = {name: x[rows] for name, x in query.inputs.items()}
    return replace(query, inputs=inputs, targets=None if query.targets is None else query.targets[rows], probes=probes)


def _sliced(probes: Probes, some: slice, query: Query) -> Probes:
    match probes:
        case WeightCoordinates(indices):
            kept, before = {}, 0
            for name, index in indices.items():
                if len(part := index[max(0, some.start - before) : max(0, some.stop - before)]):
                    kept[name] = part
                before += len(index)
            return WeightCoordinates(kept)
        case WeightDirections() | InputDirections():
            return replace(probes, seeds=probes.seeds[some])
        case InputCoordinates(name, index):
            return InputCoordinates(name, index[some])
        case InputBasis() | InputCosines():
            return InputBasis(probes.input, probes.vectors(some, query.inputs[probes.input])[:, 0])
