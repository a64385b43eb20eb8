"""Labels under noise that the oracle draws: a caller's votes, and the owner's smoothed predictions."""

import secrets
from collections.abc import Iterator
from dataclasses import replace

import torch

from ...core.noise import Noise, predicted, tally
from ...core.query import Answer, Query
from ..engine import Tensors
from . import execute
from .plan import Plan

# A model that takes one row at a time would otherwise draw its noise, and reply, a row at a time.
_LEAST_ROWS, _LEAST_VALUES = 256, 1 << 20


def answer(plan: Plan, offset: Tensors) -> Iterator[Answer]:
    """As `execute.answer`, for any query."""
    if plan.query.noise is not None:
        return _votes(plan, plan.query.noise, offset)
    return _smoothed(plan, offset) if plan.query.label_draws > 1 else execute.answer(plan, offset)


def _votes(plan: Plan, noise: Noise, offset: Tensors) -> Iterator[Answer]:
    inputs = {name: x.to(plan.engine.device) for name, x in plan.query.inputs.items()}
    size = sum(x[0].numel() for x in inputs.values())
    for tile in noise.tiles(inputs, max(plan.chunk, min(_LEAST_ROWS, _LEAST_VALUES // size))):
        labels: list[torch.Tensor] = []
        for block in execute.answer(replace(plan, query=Query(tile.inputs, want_labels=True)), offset):
            if labels:
                yield Answer()
            labels += [] if block.labels is None else [block.labels]
        votes = torch.cat(labels).int().view(tile.draws, -1)
        yield Answer(votes=votes, first_row=tile.first_row, first_probe=tile.first_draw)


def _smoothed(plan: Plan, offset: Tensors) -> Iterator[Answer]:
    """The seeds are the oracle's own, so that no input can be made to suit its noise."""
    about, smoothing = plan.model.description, plan.model.description.smoothing
    assert smoothing is not None
    seeds = [secrets.randbits(64) for _ in range(plan.query.rows)]
    counts = torch.zeros(())
    for block in _votes(plan, Noise.of(smoothing.input, smoothing.sigma, seeds, smoothing.n), offset):
        if block.votes is not None:
            counts = tally(block.votes, about.classes) + (counts if block.first_probe else 0)
        whole = block.votes is not None and block.first_probe + len(block.votes) == smoothing.n
        yield Answer(labels=predicted(counts, smoothing.alpha), first_row=block.first_row) if whole else Answer()
