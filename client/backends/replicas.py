"""Calling whichever replica answers, and trying again with backoff."""

import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import grpc

from ...protos import errors, oracle_pb2_grpc
from .offsets import SentOffsets

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
# How long a replica that has failed is asked last.
_REST_SECONDS = 2.0
_CLOSE_SECONDS = 0.5
# The caller's own seeded randomness must not depend on how often a call failed.
_jitter = random.SystemRandom()


@dataclass(eq=False)
class Replica:
    """One address, which may itself be a proxy or a name for several oracles."""

    address: str
    open_channel: Callable[[str], grpc.Channel]
    offsets: SentOffsets = field(default_factory=SentOffsets)
    calls: int = 0
    resting_until: float = 0.0

    def __post_init__(self) -> None:
        self._interrupted: list[grpc.Channel] = []
        self._open()

    def replace_channel(self) -> None:
        """For after Ctrl-C, which can strike within gRPC and leave a channel whose calls and closing never end."""
        self._interrupted.append(self.channel)
        self._open()

    def close(self) -> None:
        self.channel.close()
        while self._interrupted:
            closing = threading.Thread(target=self._interrupted.pop().close, name="zoracle-close", daemon=True)
            closing.start()
            closing.join(_CLOSE_SECONDS)

    def _open(self) -> None:
        self.channel = self.open_channel(self.address)
        self.stub = oracle_pb2_grpc.OracleStub(self.channel)


class Stop:
    """Ends the calls that other threads are making for one query."""

    def __init__(self) -> None:
        self._event, self._lock = threading.Event(), threading.Lock()
        self._calls: list[Any] = []

    def watch(self, call: Any) -> None:
        with self._lock:
            self._calls.append(call)
        if self._event.is_set():
            call.cancel()

    def set(self) -> None:
        self._event.set()
        with self._lock:
            for call in self._calls:
                call.cancel()

    def wait(self, seconds: float) -> bool:
        return self._event.wait(seconds)


class Replicas:
    """`patience` is how long to go on trying, in seconds from a call's first failure."""

    def __init__(self, members: Sequence[Replica], patience: float) -> None:
        self.members, self._patience = members, patience
        self._lock, self._closed = threading.Lock(), False

    def call(
        self, attempt: Callable[[Replica], T], *, patient: bool = True, long: bool = False, stop: Stop | None = None
    ) -> T:
        """Every replica gets a try, and then the pauses begin. A request's id makes its repeats free.

        A `long` call that outlasts its deadline would do so again, while a short one has met a replica that hangs.
        """
        pauses, failed = _pauses(self._patience if patient else 0), set[Replica]()
        while True:
            replica = self._take(failed)
            try:
                return attempt(replica)
            except grpc.RpcError as raw:
                error = errors.from_rpc_error(raw, replica.address)
            except (KeyboardInterrupt, SystemExit):
                replica.replace_channel()
                raise
            finally:
                with self._lock:
                    replica.calls -= 1
            hopeless = isinstance(error, errors.NotAnOracle) or (isinstance(error, errors.TimedOut) and long)
            if hopeless or not isinstance(error, errors.Unreachable) or (stop and stop.wait(0)):
                raise error
            replica.resting_until = time.monotonic() + _REST_SECONDS
            failed.add(replica)
            if len(failed) == len(self.members):
                failed.clear()
                if (pause := next(pauses, None)) is None or (stop.wait if stop else time.sleep)(pause):
                    raise error

    def close(self) -> None:
        self._closed = True
        for replica in self.members:
            replica.close()

    def _take(self, failed: set[Replica]) -> Replica:
        """The least busy; and of equals the first, so that a series of small queries finds its offsets cached."""
        if self._closed:
            raise errors.InvalidArgument("the connection is closed")
        now = time.monotonic()
        with self._lock:
            replica = min(self.members, key=lambda r: (r in failed, r.resting_until > now, r.calls))
            replica.calls += 1
        return replica


def _pauses(seconds: float) -> Iterator[float]:
    """Doubling, with jitter, so that callers who failed together do not return together."""
    pause, until = _FIRST_PAUSE, time.monotonic() + seconds
    while (left := until - time.monotonic()) > 0:
        yield min(left, pause * _jitter.uniform(0.5, 1))
        pause = min(2 * pause, _LONGEST_PAUSE)
