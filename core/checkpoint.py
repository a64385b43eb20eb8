"""Saving a job and taking it up again: a run of training, the votes of a certification, or paid private answers."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from ..protos.errors import BadFile, VersionMismatch
from . import storage
from .storage import PathLike

Kind = Literal["checkpoint", "tally", "answers"]
FORMAT_VERSION = 1
_SAVE_SECONDS = 30


@dataclass(frozen=True)
class Checkpoint:
    """All that a job needs to go on as if it had never stopped. The job must not change these tensors any more."""

    tensors: dict[str, torch.Tensor]
    fields: dict[str, Any]
    kind: Kind = "checkpoint"

    def save(self, path: PathLike) -> None:
        storage.write(path, self.kind, FORMAT_VERSION, self.tensors, self.fields)

    @staticmethod
    def at(path: PathLike | None, kind: Kind = "checkpoint") -> "Checkpoint | None":
        """None if there is no such file yet."""
        if path is None or not Path(path).exists():
            return None
        return Checkpoint(*storage.read(path, kind, FORMAT_VERSION), kind)


def require_same(saved: Mapping[str, object], wanted: Mapping[str, object]) -> None:
    """A checkpoint belongs to a job only if all that decides the job's course is the same."""
    for key, value in wanted.items():
        if saved.get(key) != value:
            error = VersionMismatch if key in ("model", "version") else BadFile
            raise error(f"the checkpoint is of a run with another {key}; use the same, or start afresh (--force)")


@contextlib.contextmanager
def saving(path: PathLike | None, checkpoint: Callable[[], Checkpoint]) -> Iterator[Callable[[], None]]:
    """Gives a function that saves now and then, while the job goes on. However the block ends, all is saved.

    The first save is at once, so that a file that cannot be written costs nothing.
    """
    if path is None:
        yield lambda: None
        return
    checkpoint().save(path)
    saved, writer, writes = time.monotonic(), ThreadPoolExecutor(1, "zoracle-save"), list[Future[None]]()

    def save() -> None:
        nonlocal saved
        if writes and writes[0].done():
            writes.pop().result()
        if not writes and time.monotonic() - saved > _SAVE_SECONDS:
            writes.append(writer.submit(checkpoint().save, path))
            saved = time.monotonic()

    try:
        yield save
    finally:
        with uninterrupted():
            writer.shutdown()
            checkpoint().save(path)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back, so that it cannot leave a job's state half changed."""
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
