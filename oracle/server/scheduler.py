"""Who computes next.

Work takes turns in the main lane. A turn there can be long, since a pass cannot be interrupted, so light queries have
an express lane, which runs beside it.
"""

import contextlib
import functools
import gc
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

from ...core.query import Answer
from ..difference.compiler import compiler
from ..queries.plan import Plan

# Long enough to pay for a change of threads, and short enough that another query hardly waits for it.
_TURN_SECONDS = 0.02
# Far longer than a light query takes, even on a busy machine.
_LIGHT_TURN_SECONDS = 2.0
# A call that waits for its turn, or for the end of it, gives an empty block this often.
_SIGN_OF_LIFE_SECONDS = 2.0
# After a short query in the main lane, other callers' turns are kept short for a while, since more may follow.
_SHORT_SECONDS, _HURRY_SECONDS = 0.25, 5.0
# A light query gives up Python's lock at each call to torch. By default, a busy thread then keeps it for 5 ms.
_SWITCH_SECONDS = 2e-4

Work = Callable[[Plan], Iterator[Answer]]


def freeze_imports() -> None:
    """For a process that does nothing but serve, before it loads a model.

    Python's collector would otherwise stop every call now and then, to go through the million objects of torch.
    """
    compiler().prepare()
    gc.freeze()


class Scheduler:
    """For up to `calls` at once. `close` it when they have ended."""

    def __init__(self, calls: int) -> None:
        sys.setswitchinterval(min(sys.getswitchinterval(), _SWITCH_SECONDS))
        self._main, self._express = _Lane(), _Lane()
        self._waiters = ThreadPoolExecutor(calls, "zoracle-turn")
        self._in_main: Counter[str] = Counter()
        self._short_until: dict[str, float] = {}
        self._lock = threading.Lock()

    def shared(
        self, plan: Plan, work: Work, caller: str, wanted: Callable[[], bool], streams: bool
    ) -> Iterator[Answer]:
        """The blocks of the plan's `work`, while they are `wanted`.

        They leave between turns, so a slow reader holds none. A call that `streams` also gets empty ones as it waits.
        """
        query, hardware = plan.query, plan.engine.hardware
        with self._lock:
            is_shared = self._in_main.total() > self._in_main[caller]
        # Probes are faster on the thread that is used to them, but to wake it can take as long as one plain pass.
        if plan.light and (is_shared or (query.probes is None and query.evaluations == query.rows)):
            turns = _Turns(work(replace(plan, express=True)), wanted, _TURN_SECONDS)
            while turns.more:
                self._express.run(caller, lambda: turns.take(hardware.compute_here))
                yield from turns.done()
            return

        # A light query keeps the lane that it found free, or it could find itself behind a long turn after all.
        length = _LIGHT_TURN_SECONDS if plan.light else _TURN_SECONDS
        turns = _Turns(work(replace(plan, hurried=lambda: self._is_hurried(caller))), wanted, length)
        turn = functools.partial(self._main.run, caller, lambda: turns.take(hardware.compute))
        with self._counted(caller):
            while turns.more:
                if streams:
                    yield from self._with_signs_of_life(turn)
                else:
                    turn()
                yield from turns.done()
        if turns.were_short:
            now = time.monotonic()
            recent = {other: until for other, until in self._short_until.items() if until > now}
            self._short_until = recent | {caller: now + _HURRY_SECONDS}

    def close(self) -> None:
        self._waiters.shutdown()

    def _with_signs_of_life(self, turn: Callable[[], None]) -> Iterator[Answer]:
        """Another thread waits in the lane, since this one may be held up by its reader just as its turn comes."""
        taken = self._waiters.submit(turn)
        try:
            while not wait([taken], _SIGN_OF_LIFE_SECONDS).done:
                yield Answer()
        finally:
            wait([taken])
        taken.result()

    def _is_hurried(self, caller: str) -> bool:
        return any(other != caller and time.monotonic() < until for other, until in self._short_until.items())

    @contextlib.contextmanager
    def _counted(self, caller: str) -> Iterator[None]:
        with self._lock:
            self._in_main[caller] += 1
        try:
            yield
        finally:
            with self._lock:
                self._in_main -= Counter([caller])


class _Turns:
    """One call's work, in turns that end with the first piece of work after `length` seconds."""

    def __init__(self, work: Iterator[Answer], wanted: Callable[[], bool], length: float) -> None:
        self._work, self._wanted, self._length = work, wanted, length
        self._blocks: list[Answer] = []
        self._seconds = 0.0
        self.more = True

    @property
    def were_short(self) -> bool:
        return self._seconds < _SHORT_SECONDS

    def take(self, compute: Callable[[Callable[[], bool]], bool]) -> None:
        self.more = self._wanted() and compute(self._advance)

    def done(self) -> list[Answer]:
        """The blocks of the last turn."""
        blocks, self._blocks = self._blocks, []
        return blocks

    def _advance(self) -> bool:
        began, more = time.monotonic(), False
        for block in self._work:
            self._blocks.append(block)
            if more := time.monotonic() - began > self._length:
                break
        self._seconds += time.monotonic() - began
        return more


class _Lane:
    """Callers compute in rotation, however many calls each has open."""

    def __init__(self) -> None:
        # The first call of the first caller has the turn. Each call waits on a lock of its own.
        self._waiting: dict[str, deque[threading.Lock]] = {}
        self._lock = threading.Lock()

    def run(self, caller: str, turn: Callable[[], None]) -> None:
        mine = threading.Lock()
        mine.acquire()
        with self._lock:
            first = not self._waiting
            self._waiting.setdefault(caller, deque()).append(mine)
        if not first:
            mine.acquire()
        try:
            turn()
        finally:
            with self._lock:
                others = self._waiting.pop(caller)
                others.popleft()
                if others:
                    self._waiting[caller] = others
                if self._waiting:
                    next(iter(self._waiting.values()))[0].release()
