"""Arrays that are written once, piece by piece, and may not fit in memory."""

import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, Literal

import numpy as np

from .rows import Array

# A memory map holds a file descriptor, which is not worth spending on a small array.
IN_MEMORY_BYTES = 1 << 22


class Spool:
    """Collects bytes in a temporary file, which lasts as long as the array that is made of it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.checksum = 0

    def write(self, data: bytes) -> None:
        self._file.write(data)
        self.checksum = zlib.crc32(data, self.checksum)

    def array(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
        return mapped(self._file, dtype, shape)


@contextmanager
def spool() -> Iterator[Spool]:
    with tempfile.TemporaryFile() as file:
        yield Spool(file)


def mapped(file: IO[bytes], dtype: np.dtype[Any], shape: tuple[int, ...], order: Literal["C", "F"] = "C") -> Array:
    """The array in a temporary file, which no other program can cut short. It outlives the file object."""
    file.flush()
    array = np.memmap(file, dtype, "r", 0, shape, order)
    return np.array(array) if array.nbytes <= IN_MEMORY_BYTES else np.asarray(array)
