"""What a run has spent, counted a unit of work at a time."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass

from ..backends.backend import Tag
from ..model import RemoteModel

Done = Callable[[], AbstractContextManager[None]]
Unit = AbstractContextManager[tuple[RemoteModel, Done]]


@dataclass
class Spent:
    """`apart` is the evaluations of the units that count toward nothing else."""

    evaluations: int = 0
    seconds: float = 0.0
    bytes_sent: int = 0
    apart: int = 0

    @contextlib.contextmanager
    def unit(self, model: RemoteModel, name: str, apart: bool) -> Iterator[tuple[RemoteModel, Done]]:
        """The model to query, and a block in which to record the results. Only a unit that gets there is counted."""
        meter = model.backend.meter
        tag, began, sent = Tag(name), time.monotonic(), meter.bytes_sent

        @contextlib.contextmanager
        def done() -> Iterator[None]:
            with uninterrupted():
                if apart:
                    self.apart += tag.evaluations
                else:
                    self.evaluations += tag.evaluations
                    self.seconds += time.monotonic() - began
                    self.bytes_sent += meter.bytes_sent - sent
                yield

        yield model.tagged(tag), done


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back, so that it cannot leave a step half taken."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is None:
        yield
        return
    held = []
    handler = signal.signal(signal.SIGINT, lambda *_: held.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if held:
        signal.raise_signal(signal.SIGINT)
