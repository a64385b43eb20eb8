"""Sending probed or noisy rows themselves, where the server cannot make them from a description."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import torch

from ...core.chunks import at_once
from ...core.losses import NO_LABEL
from ...core.probes import InputProbes
from ...core.query import Answer, Query
from .backend import assembled
from .waiting import ahead

Tensors = Mapping[str, torch.Tensor]
# A request is made while the one before it is answered, so work goes out in several: so many, if each is still large.
_PARTS, _LEAST_VALUES = 8, 1 << 16


def by_draws(
    query: Query, labels: Callable[[Tensors], torch.Tensor], front: Callable[[Tensors], Tensors] = dict
) -> Answer:
    """Votes. Noisy rows pass through `front` first, and one that it makes NaN or infinite has no label."""
    assert query.noise is not None
    size, blocks = sum(x[0].numel() for x in query.inputs.values()), []
    rows = min(at_once(size), max(1, query.rows * query.draws // _PARTS, _LEAST_VALUES // size))
    for tile in ahead(replace(t, inputs=dict(front(t.inputs))) for t in query.noise.tiles(query.inputs, rows)):
        sound = torch.stack([x.reshape(len(x), -1).sum(1).isfinite() for x in tile.inputs.values()]).all(0)
        votes = torch.full(sound.shape, NO_LABEL)
        if sound.any():
            votes[sound] = labels(tile.inputs if sound.all() else {name: x[sound] for name, x in tile.inputs.items()})
        blocks.append(Answer(votes=votes.view(tile.draws, -1), first_row=tile.first_row, first_probe=tile.first_draw))
    return assembled(query, blocks)


def by_passes(
    query: Query, independent_rows: bool, ask: Callable[[Query], Answer], front: Callable[[Tensors], Tensors] = dict
) -> Answer:
    """Input probes, which come before `front`. The unprobed pass is charged whether or not it was asked for."""
    probes, targets = query.probes, query.targets
    assert isinstance(probes, InputProbes) and targets is not None
    x, sides = query.inputs[probes.input], (query.mu, -query.mu) if query.central else (query.mu,)
    stack = at_once(x.numel()) if independent_rows else 1

    def passes() -> Iterator[tuple[tuple[slice, int] | None, Query]]:
        yield None, replace(query, inputs=front(query.inputs), probes=None, want_losses=True)
        for start in range(0, len(probes), stack):
            vectors = probes.vectors(some := slice(start, start + stack), x)
            others = {
                name: torch.cat([each] * len(vectors)) for name, each in query.inputs.items() if name != probes.input
            }
            for side, mu in enumerate(sides):
                inputs = front(others | {probes.input: (x + mu * vectors).flatten(0, 1).to(x.dtype)})
                yield (
                    (some, side),
                    Query(inputs, torch.cat([targets] * len(vectors)), query.loss, query.offset, want_losses=True),
                )

    base, probed = Answer(), torch.zeros(len(probes), len(sides), query.rows, dtype=torch.float64)
    for place, asked in ahead(passes()):
        answer = ask(asked)
        if place is None:
            base = answer
        else:
            assert answer.losses is not None and base.losses is not None
            probed[place] = answer.losses.view(-1, query.rows) - base.losses
    return replace(base, differences=(probed if query.per_row else probed.mean(2, keepdim=True)).float())
