"""Sharing one oracle among callers: who gets into the queue, and who computes next."""

import contextlib
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator

from ...core.query import Answer
from ...protos.errors import Busy

# Long enough that a small query needs one turn, and short enough that it hardly waits for another's.
_TURN_SECONDS = 0.02

# Runs the work of one turn, and passes on whether more is left.
Compute = Callable[[Callable[[], bool]], bool]


class Queue:
    """The calls in progress. One too many is refused at once: waiting would hold a thread, and its request's memory."""

    def __init__(self, most: int, most_per_caller: int, most_bytes: int) -> None:
        self._most, self._most_per_caller, self._most_bytes = most, most_per_caller, most_bytes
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
                # No caller gets more than half, unless for its only request.
                own, more = self._bytes[caller], to - size
                if self._bytes.total() + more > self._most_bytes or (own > size and own + more > self._most_bytes // 2):
                    raise Busy("the oracle holds as many bytes of requests as it may; try again shortly")
                self._bytes[caller] += more
                size = to

        with self._lock:
            if self._calls[caller] >= self._most_per_caller:
                raise Busy(f"you have {self._most_per_caller} calls in progress, which is the oracle's limit")
            if self._calls.total() >= self._most:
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


class Scheduler:
    """Callers compute in rotation, however many calls each has open."""

    def __init__(self) -> None:
        # The first call of the first caller has the turn. Each call waits on a lock of its own.
        self._waiting: dict[str, deque[threading.Lock]] = {}
        self._lock = threading.Lock()

    def shared(
        self, work: Iterator[Answer], caller: str, compute: Compute, wanted: Callable[[], bool]
    ) -> Iterator[Answer]:
        """The blocks of `work`, while they are `wanted`. They leave between turns, so a slow reader holds none."""
        blocks: list[Answer] = []

        def some() -> bool:
            until = time.monotonic() + _TURN_SECONDS
            for block in work:
                blocks.append(block)
                if time.monotonic() > until:
                    return True
            return False

        more = True
        while more:
            with self._turn(caller):
                more = wanted() and compute(some)
            yield from blocks
            blocks.clear()

    @contextlib.contextmanager
    def _turn(self, caller: str) -> Iterator[None]:
        mine = threading.Lock()
        mine.acquire()
        with self._lock:
            first = not self._waiting
            self._waiting.setdefault(caller, deque()).append(mine)
        if not first:
            mine.acquire()
        try:
            yield
        finally:
            with self._lock:
                others = self._waiting.pop(caller)
                others.popleft()
                if others:
                    self._waiting[caller] = others
                if self._waiting:
                    next(iter(self._waiting.values()))[0].release()
