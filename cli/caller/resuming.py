"""Where `certify`, `predict` and `eval` keep what they have paid for, until they are done."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ...client import RemoteModel
from ...client.data import Rows
from ...core.storage import locked, state_folder
from ...protos.errors import ZoracleError
from .. import output


@contextlib.contextmanager
def keeping(
    what: str, out: Path | None, force: bool, model: RemoteModel, rows: Rows, settings: Mapping[str, Any]
) -> Iterator[Path | None]:
    """Give a folder for a run's checkpoints, whose names end in `what`.

    It is `out`, or else one that is named after the run and goes once that is done. Where the user's own folder cannot
    be written, the run goes on without any.
    """
    if (folder := out or _interim(model, rows, settings)) is None:
        yield None
        return

    def stamp() -> list[int]:
        return sorted(file.stat().st_mtime_ns for file in folder.glob(f"*{what}"))

    new, before = not (out and out.exists()), stamp()
    folder.mkdir(exist_ok=True)
    try:
        with locked(folder / "run"):
            yield folder
            for file in () if out else folder.glob(f"*{what}"):
                file.unlink()
    except (KeyboardInterrupt, ZoracleError):
        if stamp() != before:
            output.say(f"the {what} so far are kept in {folder}; {output.to_go_on(force)}")
        raise
    finally:
        if new:
            with contextlib.suppress(OSError):  # it stays if it holds anything
                folder.rmdir()


def _interim(model: RemoteModel, rows: Rows, settings: Mapping[str, Any]) -> Path | None:
    run = model.description.version, model.plugin_digest, rows.fingerprint, sorted(settings.items())
    try:
        folder = state_folder() / hashlib.sha256(json.dumps(run).encode()).hexdigest()[:32]
        folder.mkdir(exist_ok=True)
    except (OSError, RuntimeError):  # the second is for a user with no home
        return None
    return folder


def keeping_answers(
    force: bool, model: RemoteModel, rows: Rows, loss: str | None
) -> contextlib.AbstractContextManager[Path | None]:
    """For one plain pass over the rows. Under other smoothing or another owner's loss, that is another run."""
    return keeping("answers", None, force, model, rows, {"pin": model.description.pin, "loss": loss})
