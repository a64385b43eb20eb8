"""Shaping the blocks of an answer into messages: few enough to be cheap, and small enough for any gRPC peer."""

import time
from collections.abc import Iterable, Iterator

import torch

from ...core.query import ANSWER_FIELDS, Answer
from ...protos.codec import MESSAGE_BYTES

_PATIENCE_SECONDS = 0.25
# A proxy ends a call that has been silent for a minute, and a mean has nothing to send until its last rows.
_HEARTBEAT_SECONDS = 10


def messages(blocks: Iterable[Answer]) -> Iterator[Answer]:
    """Empty blocks are dropped, but for one now and then."""
    sent = time.monotonic()
    for block in _gathered(blocks):
        if _size(block) or time.monotonic() - sent > _HEARTBEAT_SECONDS:
            yield from _split(block)
            sent = time.monotonic()


def _gathered(blocks: Iterable[Answer]) -> Iterator[Answer]:
    """Join consecutive stacks of differences."""
    waiting: list[Answer] = []
    began = 0.0
    for block in blocks:
        if waiting and (not _follows(block, waiting[-1]) or time.monotonic() - began > _PATIENCE_SECONDS):
            yield _joined(waiting)
            waiting = []
        if block.differences is not None:
            began = began if waiting else time.monotonic()
            waiting.append(block)
        else:
            yield block
    if waiting:
        yield _joined(waiting)


def _follows(block: Answer, last: Answer) -> bool:
    if block.differences is None or last.differences is None:
        return False
    same_rows = block.first_row == last.first_row and block.differences.shape[1:] == last.differences.shape[1:]
    return same_rows and block.first_probe == last.first_probe + len(last.differences)


def _joined(blocks: list[Answer]) -> Answer:
    differences = torch.cat([block.differences for block in blocks if block.differences is not None])
    return Answer(differences=differences, first_row=blocks[0].first_row, first_probe=blocks[0].first_probe)


def _size(block: Answer) -> int:
    return sum(tensor.nbytes for name in ANSWER_FIELDS if (tensor := getattr(block, name)) is not None)


def _split(block: Answer) -> Iterator[Answer]:
    """Halve a block, by probes while it has several and then by rows, until each part fits."""
    if _size(block) <= MESSAGE_BYTES:
        yield block
        return
    tensors = {name: tensor for name in ANSWER_FIELDS if (tensor := getattr(block, name)) is not None}
    by_probes = block.differences is not None and len(block.differences) > 1
    axis = 0 if block.differences is None or by_probes else 2
    length = next(iter(tensors.values())).shape[axis]
    if length == 1:
        yield block
        return
    for start, stop in ((0, length // 2), (length // 2, length)):
        half = {name: tensor.narrow(axis, start, stop - start) for name, tensor in tensors.items()}
        rows, probes = (0, start) if by_probes else (start, 0)
        yield from _split(Answer(first_row=block.first_row + rows, first_probe=block.first_probe + probes, **half))
