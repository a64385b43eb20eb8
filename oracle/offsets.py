"""Offsets that recent queries held, so that the next one need only send what has changed."""

import threading
from collections import OrderedDict
from collections.abc import Callable

from ..core.description import Description
from ..core.offset import Offset
from ..protos.errors import NotCached
from .engine import Tensors
from .hardware import Hardware

_MOST_OFFSETS = 64


class OffsetCache:
    """An offset is found by a digest of its content, so only a caller who has that content can ask for it."""

    def __init__(self, model: Description, hardware: Hardware) -> None:
        self._model, self._hardware = model, hardware
        largest = 4 * sum(tensor.size for tensor in model.tunable.values())
        self._capacity = max(2, min(_MOST_OFFSETS, hardware.memory // 4 // max(1, largest)))
        self._offsets: OrderedDict[bytes, Tensors] = OrderedDict()
        self._lock = threading.Lock()

    def find(self, offset: Offset) -> Callable[[], Tensors]:
        """A miss is raised now, before the charge. The work of expanding is left to the function returned."""
        with self._lock:
            start = self._offsets.get(offset.cached) if offset.cached else None
        if offset.cached and start is None:
            raise NotCached("the oracle does not hold that offset; send it in full")

        def expand() -> Tensors:
            if not offset:
                return {}
            values = self._hardware.compute(lambda: offset.expanded(self._model, start, self._hardware.device))
            digest = offset.digest
            with self._lock:
                self._offsets[digest] = values
                self._offsets.move_to_end(digest)
                if len(self._offsets) > self._capacity:
                    self._offsets.popitem(last=False)
            return values

        return expand
