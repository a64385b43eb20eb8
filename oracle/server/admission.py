"""How much of the oracle one caller can take without paying: places in the queue, and work that fails."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator

from ...protos.errors import Busy

_DAY_SECONDS = 86_400


class Queue:
    """The calls in progress. One too many is refused at once: waiting would hold a thread, and its request's memory.

    Beyond the `most`, there are `spare` places, each for a caller who has no other.
    """

    def __init__(self, most: int, most_per_caller: int, most_bytes: int, spare: int = 0) -> None:
        self._most, self._most_per_caller, self._most_bytes = most, most_per_caller, most_bytes
        self.places = most + spare
        self._calls: Counter[str] = Counter()
        self._bytes: Counter[str] = Counter()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        with self._lock:
            return self._calls.total()

    @contextlib.contextmanager
    def place(self, caller: str) -> Iterator[Callable[[int], None]]:
        """Gives a function to tell the size of the request so far."""
        size = 0

        def grown(to: int) -> None:
            nonlocal size
            with self._lock:
                own, more = self._bytes[caller], to - size
                # A caller with several requests leaves as much free as it holds, so there is always some for another.
                left_free = own + more if own > size else 0
                if self._bytes.total() + more + left_free > self._most_bytes:
                    raise Busy("the oracle holds as many bytes of requests as it may; try again shortly")
                self._bytes[caller] += more
                size = to

        with self._lock:
            if self._calls[caller] >= self._most_per_caller:
                raise Busy(f"you have {self._most_per_caller} calls in progress, which is the oracle's limit")
            if self._calls.total() >= (self._most if self._calls[caller] else self.places):
                raise Busy(f"the oracle has {self._most} calls in progress, which is its limit; try again shortly")
            self._calls[caller] += 1
        try:
            yield grown
        finally:
            with self._lock:
                self._calls[caller] -= 1
                self._bytes[caller] -= size
                if not self._calls[caller]:
                    del self._calls[caller], self._bytes[caller]


class FreeFailures:
    """Counts the failed queries whose work was not charged, for each key and UTC day."""

    def __init__(self, most: int) -> None:
        self._most, self._day = most, 0
        self._taken: Counter[str] = Counter()
        self._lock = threading.Lock()

    def take(self, key: str) -> bool:
        """Whether the key has one left."""
        with self._lock:
            if (day := int(time.time() // _DAY_SECONDS)) != self._day:
                self._day, self._taken = day, Counter()
            self._taken[key] += 1
            return self._taken[key] <= self._most
