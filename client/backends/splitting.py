"""Splitting a query into requests that keep to an oracle's limits and share out among replicas, at the same charge."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from ...core.description import Description
from ...core.noise import Noise
from ...core.probes import (
    InputBasis,
    InputCoordinates,
    InputCosines,
    InputDirections,
    Probes,
    WeightCoordinates,
    WeightDirections,
)
from ...core.query import Answer, Query

# Each request repeats the unprobed pass and the round trip, which less work than this would not repay.
_LEAST_PASSES, _LEAST_EVALUATIONS = 2, 256
# Costs are estimates and replicas differ, so much work goes out in shrinking rounds, each piece to the first one free.
_ROUNDS, _PASSES_FOR_ROUNDS = (0.7, 0.2, 0.1), 24
# A request is copied several times on its way, and copies of a larger one would each be faulted into fresh memory.
_AMPLE_BYTES = 16 << 20


@dataclass(frozen=True)
class Piece:
    """A part of a query, and where its answer belongs. `share` is its share of the rows."""

    query: Query
    first_row: int = 0
    first_probe: int = 0
    share: float = 1.0

    def placed(self, block: Answer) -> Answer:
        """A block of this piece's answer, as one of the whole query's."""
        if self.share == 1 and not self.first_row and not self.first_probe:
            return block
        differences = block.differences
        if differences is not None and not self.query.per_row:
            differences = differences * self.share
        first_row, first_probe = self.first_row + block.first_row, self.first_probe + block.first_probe
        return replace(block, differences=differences, first_row=first_row, first_probe=first_probe)


def pieces(query: Query, model: Description, replicas: int = 1) -> Iterator[Piece]:
    """The same arguments give the same pieces, so that asking again is a repeat of each."""
    if query.noise is not None:
        yield from _of_votes(query, query.noise, model, replicas)
        return
    if replicas < 2:
        yield from _within_limits(query, model)
        return
    for piece in _within_limits(query, model):
        for part in _spread(piece.query, model, replicas):
            first_row, first_probe = piece.first_row + part.first_row, piece.first_probe + part.first_probe
            yield Piece(part.query, first_row, first_probe, piece.share * part.share)


def _of_votes(query: Query, noise: Noise, model: Description, replicas: int) -> Iterator[Piece]:
    """By rows, so that each travels once; and by draws as well only where the limits or idle replicas call for it."""
    limits, replicas = model.limits, max(1, min(replicas, query.evaluations // _LEAST_EVALUATIONS))
    draws = min(limits.probes, limits.reply_values, math.ceil(noise.draws / math.ceil(replicas / query.rows)))
    row_bytes = sum(x[0].nbytes for x in (*query.inputs.values(), noise.seeds))
    most = (
        limits.rows,
        _room(query, model) // row_bytes,
        limits.reply_values // draws,
        math.ceil(query.rows / replicas),
    )
    rows = max(1, min(most))
    for first_row, first_draw in itertools.product(range(0, query.rows, rows), range(0, noise.draws, draws)):
        some = slice(first_row, first_row + rows)
        part = replace(_rows(query, some), noise=noise.part(some, slice(first_draw, first_draw + draws)))
        yield Piece(part, first_row, first_draw)


def _room(query: Query, model: Description) -> int:
    """The bytes of a request that are for rows. The rest is for the offset, probes and names."""
    offset_bytes = 4 * sum(tensor.size for tensor in model.tunable.values()) if query.offset else 0
    if offset_bytes >= model.limits.request_bytes:
        return model.limits.request_bytes // 4  # an offset of a few tensors, or of steps, may fit all the same
    return (model.limits.request_bytes - offset_bytes) // 2


def _spread(query: Query, model: Description, replicas: int) -> list[Piece]:
    """Ranges of probes by their cost or, without probes, of rows."""
    replicas = min(replicas, query.evaluations // _LEAST_EVALUATIONS)
    if replicas < 2 or (query.probes is None and not model.independent_rows):
        return [Piece(query)]
    if query.probes is None:
        return _by_rows(query, replicas)
    costs = torch.ones(len(query.probes), dtype=torch.float64)
    if isinstance(query.probes, WeightCoordinates):
        for name, part in query.probes.by_tensor(costs).items():
            part.fill_(model.tunable[name].cost)
    passes = float(costs.sum()) * (1 + query.central)
    if isinstance(query.probes, InputCosines) and len(costs) > query.rows * replicas:
        return _by_rows(query, replicas) if model.independent_rows else [Piece(query)]  # a basis would outweigh them
    if (replicas := min(replicas, int(passes / _LEAST_PASSES))) < 2:
        return [Piece(query)]
    rounds = _ROUNDS if passes / replicas >= _PASSES_FOR_ROUNDS else (1.0,)
    shares = costs.new_tensor(rounds).repeat_interleave(replicas) / replicas
    # A probe goes to the piece that holds its middle.
    cuts = torch.searchsorted(costs.cumsum(0) - costs / 2, shares.cumsum(0)[:-1] * costs.sum())
    edges = sorted({0, *cuts.tolist(), len(costs)})
    return [Piece(probe_range(query, start, stop), first_probe=start) for start, stop in itertools.pairwise(edges)]


def _by_rows(query: Query, count: int) -> list[Piece]:
    edges = itertools.pairwise(sorted({query.rows * number // count for number in range(count + 1)}))
    return [Piece(_rows(query, slice(start, stop)), start, share=(stop - start) / query.rows) for start, stop in edges]


def _within_limits(query: Query, model: Description) -> Iterator[Piece]:
    """Rows that depend on one another stay together, and the oracle refuses them if they are too many."""
    limits, rows, room = model.limits, query.rows, _room(query, model)
    if model.independent_rows:
        tensors = [*query.inputs.values(), *([] if query.targets is None else [query.targets])]
        answered = 2 + query.want_outputs * abs(math.prod(model.output_shape))
        ample = min(room, max(_AMPLE_BYTES, sum(x.nbytes for x in query.offset.dense.values())))
        rows = min(limits.rows, ample // sum(x.nbytes // rows for x in tensors), limits.reply_values // (2 * answered))
    for first_row in range(0, query.rows, max(1, rows)):
        part = query if rows >= query.rows else _rows(query, slice(first_row, first_row + max(1, rows)))
        count, sides, columns = part.differences_shape
        most = min(limits.probes, limits.reply_values // (2 * sides * columns))
        # Some of the cosines can be sent only as a basis.
        as_basis = isinstance(part.probes, InputBasis) or (isinstance(part.probes, InputCosines) and count > most)
        each = 4 * part.inputs[part.probes.input][0].numel() if as_basis else 8  # type: ignore[union-attr]
        most = max(1, min(most, room // 2 // each))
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
