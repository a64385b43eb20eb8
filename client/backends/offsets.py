"""Sending only the part of an offset that the oracle does not have yet."""

import threading
from collections import OrderedDict
from dataclasses import replace

from ...core.description import Description
from ...core.offset import MOST_STEPS, Offset

_REMEMBERED, _BASES = 64, 4


class SentOffsets:
    """The offsets that an oracle probably holds: for each one's digest, the digest that the oracle knows it by."""

    def __init__(self) -> None:
        self._known: OrderedDict[bytes, bytes] = OrderedDict()
        self._lock = threading.Lock()

    def shortest(self, offset: Offset, model: Description) -> Offset:
        if not offset:
            return offset
        with self._lock:
            digests = offset.digests
            step = next((step for step in reversed(range(len(digests))) if digests[step] in self._known), None)
            short = None if step is None else offset.since(step, self._known[digests[step]])
        return short if short is not None and _allowed(short, model) else in_full(offset, model)

    def note(self, offset: Offset, sent: Offset) -> None:
        """The oracle has answered a query that held `offset` in the form `sent`."""
        if offset:
            with self._lock:
                self._known[offset.digest] = sent.digest
                self._known.move_to_end(offset.digest)
                if len(self._known) > _REMEMBERED:
                    self._known.popitem(last=False)


class Bases:
    """Long histories of steps, as dense values at every `MOST_STEPS` or so, and the steps since.

    An offset then has one form, whichever replica gets it and whatever that one holds, so a repeat is known for one.
    """

    def __init__(self) -> None:
        self._bases: OrderedDict[bytes, Offset] = OrderedDict()
        self._lock = threading.Lock()

    def rebased(self, offset: Offset, model: Description) -> Offset:
        if _allowed(offset, model):
            return offset
        stride = model.limits.step_values * len(offset.sizes) // offset.work(model)
        if stride < MOST_STEPS:  # dense values would travel too often
            return offset
        last = (len(offset.sizes) - 1) // stride * stride
        with self._lock:
            first = next((step for step in range(last, 0, -stride) if offset.digests[step] in self._bases), 0)
            base = self._bases.get(offset.digests[first]) or Offset(offset.dense, replace(offset.steps, seeds=[]))
            for step in range(first, last, stride):
                some = slice(step, step + stride)
                moved = Offset(base.dense, replace(base.steps, seeds=offset.steps.seeds[some]), offset.sizes[some])
                base = Offset(moved.expanded(model), base.steps)
            self._bases[offset.digests[last]] = base
            if len(self._bases) > _BASES:
                self._bases.popitem(last=False)
        return base.stepped(offset.steps.seeds[last:], offset.sizes[last:])


def in_full(offset: Offset, model: Description) -> Offset:
    """Steps that are too much work for the oracle are expanded here."""
    return offset if _allowed(offset, model) else Offset(offset.expanded(model))


def _allowed(offset: Offset, model: Description) -> bool:
    return not offset.sizes or offset.work(model) <= model.limits.step_values
