"""Saving a job and taking it up again: a run of training, votes under noise, or paid private answers."""

import contextlib
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from ..protos.errors import BadFile, VersionMismatch
from . import storage
from .journal import Journal, JournalFile, unpacked
from .storage import PathLike

Kind = Literal["checkpoint", "tally", "predictions", "scores", "answers"]
# A run's checkpoint and a tally have held a journal since their versions 2.
FORMAT_VERSIONS: dict[Kind, int] = {"checkpoint": 2, "tally": 2, "predictions": 2, "scores": 2, "answers": 2}
# A job is saved at least so often, and up to 15 times as often while that takes under a hundredth of its time.
_SAVE_SECONDS, _MOST_SAVES, _SAVING_SHARE = 30, 15, 0.01


@dataclass(frozen=True)
class Checkpoint:
    """All that a job needs to go on as if it had never stopped. The job must not change these tensors any more."""

    tensors: dict[str, torch.Tensor]
    fields: dict[str, Any]
    kind: Kind = "checkpoint"
    journal: Journal | None = None

    def save(self, path: PathLike) -> None:
        tensors = dict(self.tensors)
        fields = dict(self.fields)
        if (journal := self.journal) is not None:
            records = b"".join(entry.packed() for entry in journal.entries.values())
            tensors["journal"] = torch.from_numpy(np.frombuffer(records, np.uint8).copy())
            fields["journal"] = {"name": journal.name, "count": journal.count}
        storage.write(path, self.kind, FORMAT_VERSIONS[self.kind], tensors, fields)

    @staticmethod
    def at(path: PathLike | None, kind: Kind = "checkpoint") -> "Checkpoint | None":
        """Read a checkpoint and the journal beside it. It is None if there is no such file yet."""
        if path is None or not Path(path).exists():
            return None
        tensors, fields = storage.read(path, kind, FORMAT_VERSIONS[kind])
        if (about := fields.pop("journal", None)) is None:
            return Checkpoint(tensors, fields, kind)
        entries = {entry.key: entry for entry in unpacked(tensors.pop("journal").numpy().tobytes())}
        journal = Journal(about["name"], about["count"], entries)
        journal.recover(path)
        return Checkpoint(tensors, fields, kind, journal)


def require_same(saved: Mapping[str, object], wanted: Mapping[str, object]) -> None:
    """A checkpoint belongs to a job only if all that decides the job's course is the same."""
    for key, value in wanted.items():
        if saved.get(key) != value:
            error = VersionMismatch if key in ("model", "version") else BadFile
            raise error(f"the checkpoint is of a run with another {key}; use the same, or start afresh (--force)")


class Saver:
    """It writes a job's checkpoint to `path`, and then drops what that covers from the journal's `file`."""

    def __init__(self, path: PathLike | None, checkpoint: Callable[[], Checkpoint], file: JournalFile | None) -> None:
        self._path = path
        self._checkpoint = checkpoint
        self._file = file
        self._saved = time.monotonic()
        self._cost = 0.0
        self._writing: Future[Checkpoint] | None = None

    def __call__(self) -> None:
        """Save now and then, while the job goes on."""
        if self._path is None:
            return
        if self._writing is not None and self._writing.done():
            writing, self._writing = self._writing, None
            journal = writing.result().journal
            if self._file is not None and journal is not None:
                with uninterrupted():
                    self._file.drop(journal.count)
        pause = min(_SAVE_SECONDS, max(_SAVE_SECONDS / _MOST_SAVES, self._cost / _SAVING_SHARE))
        if self._writing is None and time.monotonic() - self._saved > pause:
            with uninterrupted():
                writer = ThreadPoolExecutor(1, "zoracle-save")
                self._writing = writer.submit(self._written, time.monotonic(), self._checkpoint(), self._path)
                writer.shutdown(wait=False)
            self._saved = time.monotonic()

    def now(self) -> None:
        """Save before the job goes on."""
        if self._path is None:
            return
        with uninterrupted():
            if self._writing is not None:
                wait([self._writing])  # or it could replace the newer file
                self._writing = None
            self._written(time.monotonic(), self._checkpoint(), self._path)
            if self._file is not None:
                self._file.drop()
        self._saved = time.monotonic()

    def _written(self, began: float, checkpoint: Checkpoint, path: PathLike) -> Checkpoint:
        checkpoint.save(path)
        self._cost = time.monotonic() - began
        return checkpoint


@contextlib.contextmanager
def saving(
    path: PathLike | None, checkpoint: Callable[[], Checkpoint], journal: Journal | None = None
) -> Iterator[Saver]:
    """Keep a job saved at `path`, and its `journal` beside that. However the block ends, the checkpoint then has all.

    The first save is at once, so that a file that cannot be written costs nothing. If the last one fails, the job still
    gives its result, and the journal stays.
    """
    file = None if path is None or journal is None else JournalFile(path, journal.name)
    save = Saver(path, checkpoint, file)
    save.now()
    if journal is not None:
        journal.file = file
    try:
        yield save
    finally:
        with uninterrupted():
            if journal is not None:
                journal.file = None
            if file is not None:
                file.close()
            try:
                save.now()
            except BadFile as error:
                warnings.warn(f"{error}; the result is whole, but this file is behind it", stacklevel=2)
            else:
                if file is not None:
                    file.remove()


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
