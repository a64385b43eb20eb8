"""Sending only the part of an offset that the oracle does not have yet."""

import threading
from collections import OrderedDict

from ...core.description import Description
from ...core.offset import Offset

_REMEMBERED = 64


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


def in_full(offset: Offset, model: Description) -> Offset:
    """Steps that are too much work for the oracle are expanded here."""
    return offset if _allowed(offset, model) else Offset(offset.expanded(model))


def _allowed(offset: Offset, model: Description) -> bool:
    return not offset.sizes or offset.work(model) <= model.limits.step_values
