"""Files that must not change while their rows are in use."""

import contextlib
import io
import os
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...protos.errors import BadFile
from .rows import Array


@dataclass(frozen=True, slots=True)
class Stamp:
    """The size of a file and the time of its last write, which tell whether it has been written since."""

    path: str
    size: int
    written: int

    @staticmethod
    def of(path: str) -> "Stamp":
        status = os.stat(path)  # noqa: PTH116 (a Path costs more)
        return Stamp(path, status.st_size, status.st_mtime_ns)

    def changed(self) -> BadFile:
        return BadFile(
            f"{self.path} has changed while it was in use; run again to go on if its content is as it was, and "
            "otherwise start afresh"
        )

    @contextlib.contextmanager
    def unchanged(self, descriptor: int | None = None) -> Iterator[None]:
        """Refuse what the block read, and any error that it met, if the file has been written by the block's end.

        That is the open file, or else the one that now has the path, if any has.
        """
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                status = os.stat(self.path if descriptor is None else descriptor)  # noqa: PTH116
                if (status.st_size, status.st_mtime_ns) != (self.size, self.written):
                    raise self.changed() from None


class FileArray:
    """An array in C order that stays in a user's file, and whose rows are read when they are asked for.

    A memory map would kill the process with SIGBUS once another program cut the file short, as saving it again does.
    """

    def __init__(self, path: Path, offset: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        self.dtype = dtype
        self.shape = shape
        self.ndim = len(shape)
        self.nbytes = dtype.itemsize * int(np.prod(shape))
        self._offset = offset
        self._stamp = Stamp.of(str(path))
        self._lock = threading.Lock()
        self._file = io.BufferedReader(io.FileIO(path), 1)  # it fills what it is given, and reads no further
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, indices: Array) -> Array:
        """Rows that follow one another take one read."""
        rows = np.empty((len(indices), *self.shape[1:]), self.dtype)
        target, row_bytes = rows.reshape(-1).view(np.uint8).data, self.nbytes // len(self)
        starts = np.flatnonzero(np.diff(indices.astype(np.int64), prepend=-2) != 1).tolist()
        with self._lock, self._stamp.unchanged(self._file.fileno()):
            for row, start, stop in zip(indices[starts].tolist(), starts, [*starts[1:], len(indices)], strict=True):
                try:
                    self._file.seek(self._offset + row * row_bytes)
                    count = self._file.readinto(target[start * row_bytes : stop * row_bytes])
                except OSError as error:
                    raise BadFile(f"cannot read {self._stamp.path}: {error.strerror}") from None
                if count != (stop - start) * row_bytes:
                    raise self._stamp.changed()
        return rows
