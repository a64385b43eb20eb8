"""What queries in progress keep between their turns, under one limit however many they are."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")


class PassCache:
    """Whatever was used longest ago is dropped to make room, and is made again if its query comes back to it.

    Nobody waits for room, so a caller who stops reading holds up no other.
    """

    def __init__(self, room: int) -> None:
        self._room = room
        self._things: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, owner: Hashable, size: int, make: Callable[[], T]) -> T:
        """The owner's thing, of about `size` bytes. Keep no reference to it beyond a turn."""
        with self._lock:
            kept = self._things.pop(owner, None)
            while self._things and size + sum(other for _, other in self._things.values()) > self._room:
                self._things.popitem(last=False)
        thing: T = make() if kept is None else kept[0]
        with self._lock:
            self._things[owner] = thing, size
        return thing

    def drop(self, owner: Hashable) -> None:
        with self._lock:
            self._things.pop(owner, None)

    def clear(self) -> None:
        with self._lock:
            self._things.clear()
