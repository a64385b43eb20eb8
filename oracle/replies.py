"""Shaping the blocks of an answer into messages: few enough to be cheap, and small enough for any gRPC peer."""

import time
from collections.abc import Iterable, Iterator

import torch

from ..core.query import ANSWER_FIELDS, Answer
from ..protos.codec import MESSAGE_BYTES

_PATIENCE_SECONDS = 0.25


def messages(blocks: Iterable[Answer]) -> Iterator[Answer]:
    for block in _gathered(blocks):
        yield from _split(block)


def _gathered(blocks: Iterable[Answer]) -> Iterator[Answer]:
    """Join consecutive stacks of differences."""
    waiting: list[Answer] = []
    began = 0.0
    for block in blocks:
        if waiting and (block.differences is None or time.monotonic() - began > _PATIENCE_SECONDS):
            yield _joined(waiting)
            waiting = []
        if block.differences is not None:
            began = began if waiting else time.monotonic()
            waiting.append(block)
        elif _size(block):
            yield block
    if waiting:
        yield _joined(waiting)


def _joined(blocks: list[Answer]) -> Answer:
    differences = torch.cat([block.differences for block in blocks if block.differences is not None])
    return Answer(differences=differences, first_row=blocks[0].first_row, first_probe=blocks[0].first_probe)


def _size(block: Answer) -> int:
    return sum(tensor.nbytes for name in ANSWER_FIELDS if (tensor := getattr(block, name)) is not None)


def _split(block: Answer) -> Iterator[Answer]:
    """Halve a block, by probes while it has several and then by rows, until each part fits."""
    tensors = {name: tensor for name in ANSWER_FIELDS if (tensor := getattr(block, name)) is not None}
    by_probes = block.differences is not None and len(block.differences) > 1
    axis = 0 if block.differences is None or by_probes else 2
    length = next(iter(tensors.values())).shape[axis]
    if length == 1 or _size(block) <= MESSAGE_BYTES:
        yield block
        return
    for start, stop in ((0, length // 2), (length // 2, length)):
        half = {name: tensor.narrow(axis, start, stop - start) for name, tensor in tensors.items()}
        rows, probes = (0, start) if by_probes else (start, 0)
        yield from _split(Answer(first_row=block.first_row + rows, first_probe=block.first_probe + probes, **half))
