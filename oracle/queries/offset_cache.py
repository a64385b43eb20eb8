"""Offsets that recent queries held, so that the next one need only send what has changed."""

import threading
from collections import OrderedDict
from collections.abc import Generator
from dataclasses import replace

from ...core.description import Description
from ...core.offset import Offset
from ...core.query import Answer
from ...protos.errors import NotCached, NotFinite, TooLarge
from ..engine import Tensors
from ..hardware import Hardware

Expansion = Generator[Answer, None, Tensors]

_MOST_OFFSETS = 64
_VALUES_A_TURN = 1 << 24


class OffsetCache:
    """An offset is found by a digest of its content, and only by the key that sent it."""

    def __init__(self, model: Description, hardware: Hardware) -> None:
        self._model, self._device = model, hardware.device
        self._size = sum(tensor.size for tensor in model.tunable.values())
        self._capacity = max(2, min(_MOST_OFFSETS, hardware.for_offsets // max(1, 4 * self._size)))
        self._offsets: OrderedDict[tuple[str, bytes], Tensors] = OrderedDict()
        self._lock = threading.Lock()

    def find(self, offset: Offset, key: str = "") -> Expansion:
        """A miss is raised now, before the charge. The result yields empty blocks as it works, and returns values."""
        with self._lock:
            start = self._offsets.get((key, offset.cached)) if offset.cached else None
        if offset.cached and start is None:
            raise NotCached("the oracle does not hold that offset; send it in full")
        return self._expand(offset, start, key)

    def clear(self) -> None:
        with self._lock:
            self._offsets.clear()

    def _expand(self, offset: Offset, start: Tensors | None, key: str) -> Expansion:
        if not offset:
            return {}
        values, steps = start if start is not None else offset.dense, len(offset.sizes)
        # A long history is expanded in pieces, so that other callers get their turns and its own can give up.
        some = max(1, max(_VALUES_A_TURN, 4 * self._size) * steps // max(1, offset.work(self._model)))
        for first in range(0, max(1, steps), some):
            part = replace(offset.steps, seeds=offset.steps.seeds[first : first + some])
            values = Offset({}, part, offset.sizes[first : first + some]).expanded(self._model, values, self._device)
            yield Answer()
        if start is None or steps:
            self._require_small(values, steps > 0)
        with self._lock:
            self._offsets[key, offset.digest] = values
            self._offsets.move_to_end((key, offset.digest))
            if len(self._offsets) > self._capacity:
                self._offsets.popitem(last=False)
        return values

    def _require_small(self, values: Tensors, stepped: bool) -> None:
        limit = self._model.limits.offset
        for name, delta in values.items() if stepped or limit < float("inf") else ():
            largest = delta.abs().max()
            if not largest.isfinite():
                raise NotFinite(f"the steps of the offset of {name!r} overflow")
            if largest > limit:
                raise TooLarge(f"the offset moves {name!r} by {float(largest):g}; the owner's limit is {limit:g}")
