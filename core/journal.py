"""Paid answers that a job's saved state does not include yet, so that it need not buy them again after a crash.

An oracle may answer the same query with other last bits. A job that asked again would drift from its first course,
and every later request would be a new one, at full price. So it takes the answers from here.

The file has one line of text, "zoracle.journal VERSION NAME", and then a record for each answer: a CRC-32 of the rest
of the record, the fields of `_HEAD`, the key in UTF-8, and the answer.
"""

import contextlib
import math
import os
import secrets
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from ..protos.errors import BadFile
from .storage import PathLike, replacing

FORMAT = b"zoracle.journal"
FORMAT_VERSION = 1
_CHECKSUM = struct.Struct("<I")
_HEAD = struct.Struct("<QQIQ")  # number, evaluations, bytes of the key, bytes of the answer


@dataclass(frozen=True)
class Entry:
    """An answer and what it cost. A job's answers are numbered from 1, in the order in which they came."""

    number: int
    key: str
    evaluations: int
    answer: bytes

    def packed(self) -> bytes:
        key = self.key.encode()
        record = _HEAD.pack(self.number, self.evaluations, len(key), len(self.answer)) + key + self.answer
        return _CHECKSUM.pack(zlib.crc32(record)) + record


def unpacked(data: bytes) -> Iterator[Entry]:
    """Yield the entries that come before the first record that is cut short or damaged."""
    start = 0
    while (key_at := start + _CHECKSUM.size + _HEAD.size) <= len(data):
        (checksum,) = _CHECKSUM.unpack_from(data, start)
        number, evaluations, key_bytes, answer_bytes = _HEAD.unpack_from(data, start + _CHECKSUM.size)
        answer_at = key_at + key_bytes
        end = answer_at + answer_bytes
        if end > len(data) or zlib.crc32(data[start + _CHECKSUM.size : end]) != checksum:
            return
        yield Entry(number, data[key_at:answer_at].decode(), evaluations, data[answer_at:end])
        start = end


def journal_path(checkpoint: PathLike) -> Path:
    return Path(f"{os.fspath(checkpoint)}.journal")


class JournalFile:
    """The answers that have come since the checkpoint beside it was written, to the job of this `name`."""

    def __init__(self, checkpoint: PathLike, name: str) -> None:
        self._path = journal_path(checkpoint)
        self._name = name.encode()
        self._file: BinaryIO | None = None
        self._unsynced = False

    def read(self) -> list[Entry]:
        """Give no entries if the file is missing or is another job's, and refuse one that is no journal."""
        try:
            line, _, records = self._path.read_bytes().partition(b"\n")
        except FileNotFoundError:
            return []
        except OSError as error:
            raise BadFile(f"cannot read {self._path}: {error.strerror}") from error
        words = line.split(b" ", 2)
        if len(words) < 3 or words[0] != FORMAT or not words[1].isdigit():
            raise BadFile(f"{self._path} is damaged, or not a journal that zoracle wrote; move it away")
        if words[2] != self._name:
            return []
        if (version := int(words[1])) > FORMAT_VERSION:
            raise BadFile(f"{self._path} has journal format {version}; upgrade zoracle to read it")
        return list(unpacked(records))

    def drop(self, covered: float = math.inf) -> None:
        """Leave out the entries up to the number that the checkpoint has `covered`, and any of another job."""
        kept = [entry.packed() for entry in self.read() if entry.number > covered]
        self.close()
        with replacing(self._path) as partial:
            partial.write_bytes(b"".join([b"%s %d %s\n" % (FORMAT, FORMAT_VERSION, self._name), *kept]))

    def append(self, entry: Entry) -> None:
        """From then on, the entry outlives a killed process."""
        with self._writing():
            self._file = self._file or self._path.open("ab")
            self._file.write(entry.packed())
            self._file.flush()
        self._unsynced = True

    def sync(self) -> None:
        """From then on, all entries outlive a power cut."""
        if self._file is not None and self._unsynced:
            with self._writing():
                os.fsync(self._file.fileno())
            self._unsynced = False

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise BadFile(f"cannot write {self._path}: {error.strerror}") from error

    def close(self) -> None:
        if self._file is not None:
            with contextlib.suppress(OSError):  # `append` has reported it
                self._file.close()
        self._file = None

    def remove(self) -> None:
        self.close()
        with contextlib.suppress(OSError):  # it would be passed over, as the checkpoint covers it
            self._path.unlink()


@dataclass(eq=False)
class Journal:
    """The `entries` of one job that its state does not include yet, by key, out of the `count` that it has paid for.

    A job looks for an answer with `find`, and otherwise calls `sync`, buys it and calls `add`. Once its state includes
    those answers, it calls `settle`. Its checkpoints hold a `copy`, and `saving` gives it a `file` for the meantime.
    """

    name: str = field(default_factory=lambda: secrets.token_hex(8))
    count: int = 0
    entries: dict[str, Entry] = field(default_factory=dict)
    file: JournalFile | None = None
    _used: set[str] = field(default_factory=set, init=False)

    @property
    def evaluations(self) -> int:
        """What the entries cost."""
        return sum(entry.evaluations for entry in self.entries.values())

    def find(self, key: str) -> bytes | None:
        if key not in self.entries:
            return None
        self._used.add(key)
        return self.entries[key].answer

    def add(self, key: str, evaluations: int, answer: bytes) -> None:
        self.count += 1
        self.entries[key] = entry = Entry(self.count, key, evaluations, answer)
        self._used.add(key)
        if self.file is not None:
            self.file.append(entry)

    def sync(self) -> None:
        """Put on disk all that the next request depends on. An answer that nothing depends on yet is free to repeat."""
        if self.file is not None:
            self.file.sync()

    def settle(self) -> None:
        """Forget the answers that were found or added."""
        while self._used:
            del self.entries[self._used.pop()]

    def write_off(self) -> int:
        """Forget every answer, since the job has taken another course, and return what they cost."""
        evaluations = self.evaluations
        self.entries.clear()
        self._used.clear()
        return evaluations

    def copy(self) -> "Journal":
        return Journal(self.name, self.count, dict(self.entries))

    def recover(self, checkpoint: PathLike) -> None:
        """Take in the answers that came after this journal was saved in the `checkpoint`."""
        for entry in JournalFile(checkpoint, self.name).read():
            if entry.number > self.count:
                self.entries[entry.key] = entry
                self.count = entry.number
