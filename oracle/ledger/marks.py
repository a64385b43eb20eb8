"""High-water marks: what a data set has spent, kept outside its ledger so that an older copy of that is noticed.

A mark is raised after a charge is committed and before its answer is sent. So no crash leaves a mark ahead of its
ledger, and nothing has been released that the marks do not cover.
"""

import contextlib
import functools
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError

from ...core.storage import locked, replacing, state_folder
from ...protos.errors import BadFile, LedgerDown

FORMAT_VERSION = 1
# The replica that holds a mark's lock may itself be waiting for the ledger's.
_WAIT_SECONDS = 10


class Mark(BaseModel):
    """`spent` is a cost. `trainings` has the part of it that each teacher of DP-SGD took, by the teacher's version."""

    format: int = FORMAT_VERSION
    spent: int
    trainings: dict[str, int] = {}


@dataclass(frozen=True)
class Marks:
    """The marks of one data set, each a file that is named after its id.

    The mark in `folder` must be kept up. Those in `others` and in the user's state folder are kept up wherever they
    can be written. The last is what ties several folders of teachers together.
    """

    data_set: str
    folder: Path | None = None
    others: tuple[Path, ...] = ()

    def file_in(self, folder: Path) -> Path:
        return folder.resolve() / f"{self.data_set}.mark"

    def highest(self) -> tuple[Mark, Path | None]:
        """The highest mark and its file; a mark of 0 if there is none."""
        found = [(mark, file) for file in self._files if (mark := _read(file))]
        return max(found, key=lambda pair: pair[0].spent) if found else (Mark(spent=0), None)

    def behind(self, mark: Mark) -> list[Path]:
        """The files that must be written to reach `mark`."""
        return [file for file in self._kept() if (old := _read(file)) is None or old.spent < mark.spent]

    def raise_to(self, mark: Mark) -> None:
        """Call this while they are `locked`. No mark is ever lowered."""
        for file in self.behind(mark):
            with replacing(file) as partial:
                partial.write_text(mark.model_dump_json(), "utf-8")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Take turns with all who share a mark, even if they charge another copy of the ledger."""
        deadline = time.monotonic() + _WAIT_SECONDS

        def waiting() -> None:
            if time.monotonic() > deadline:
                raise LedgerDown(f"another process has held the lock of {file} for {_WAIT_SECONDS} seconds")

        try:
            with contextlib.ExitStack() as stack:
                for file in self._kept():
                    stack.enter_context(locked(file, waiting))
                yield
        except BadFile as error:
            raise LedgerDown(f"cannot keep the mark of a data set's spending: {error}") from None

    def require_writable(self) -> None:
        if self.folder is not None and not (self.folder.is_dir() and os.access(self.folder, os.W_OK)):
            raise LedgerDown(
                f"cannot write to {self.folder}, where a mark of the ledger's spending is kept; set `marks` to a "
                "writable folder that outlasts the oracle, and is not restored with the ledger"
            )

    @functools.cached_property
    def _files(self) -> list[Path]:
        folders = [*([self.folder] if self.folder else []), *self.others]
        with contextlib.suppress(OSError, RuntimeError):  # a container may have no home, or a read-only one
            folders.append(state_folder())
        # Sorted, so that all take the locks in one order.
        return sorted(set(map(self.file_in, folders)))

    def _kept(self) -> list[Path]:
        self.require_writable()
        return [file for file in self._files if os.access(file.parent, os.W_OK)]


def _read(file: Path) -> Mark | None:
    try:
        mark = Mark.model_validate_json(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise LedgerDown(f"cannot read {file}: {error.strerror}") from None
    except ValidationError:
        raise LedgerDown(f"the mark {file} is damaged; if the ledger is the latest, delete the mark") from None
    if mark.format > FORMAT_VERSION:
        raise LedgerDown(f"{file} has mark format {mark.format}; upgrade zoracle to read it")
    return mark
