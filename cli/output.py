"""Results go to stdout, as text or as one JSON object. All else goes to stderr."""

import contextlib
import json
import math
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

import typer


def say(text: str) -> None:
    """A job that is being paid for goes on, even if nobody reads this any more."""
    try:
        typer.echo(printable(text), err=True)
    except OSError:
        discard(sys.stderr)


def discard(stream: TextIO) -> None:
    """Drop all that is written to a stream that has failed. Python would try it again on exit, and complain."""
    with contextlib.suppress(OSError), Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def printable(text: str) -> str:
    """Names come from files and servers, and must not steer the terminal. Nor can a file's stray bytes be printed."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", text)


def result(fields: Mapping[str, Any], as_json: bool, text: str | None = None) -> None:
    if as_json:
        # JSON has no NaN or infinity.
        write(json.dumps(json.loads(json.dumps(fields, default=str), parse_constant=lambda _: None)) + "\n")
    else:
        write(printable(table(spaced(fields)) if text is None else text) + "\n")


def write(text: str | bytes) -> None:
    try:
        typer.echo(text, nl=False)
    except OSError as error:
        discard(sys.stdout)
        error.filename = "stdout"
        raise


def table(lines: Mapping[str, Any]) -> str:
    width = max(map(len, lines))
    return "\n".join(f"{name:{width}}  {_shown(value)}" for name, value in lines.items())


def spaced(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Turn the names of JSON fields into words. It is not for names that a user chose."""
    return {name.replace("_", " "): value for name, value in fields.items()}


def columns(rows: Sequence[Sequence[Any]]) -> str:
    cells = [[f"{cell:,}" if isinstance(cell, int) else str(cell) or "-" for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligns = [">" if any(isinstance(cell, int) for cell in column) else "<" for column in zip(*rows, strict=True)]
    lines = ["  ".join(f"{c:{a}{w}}" for c, a, w in zip(row, aligns, widths, strict=True)) for row in cells]
    return "\n".join(line.rstrip() for line in lines)


def _shown(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return {None: "-", True: "yes", False: "no"}[value]
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= abs(value) < math.inf else f"{value:.4g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def to_go_on(force: bool) -> str:
    return f"run the same command{' without --force' * force} to go on"


def require_writable(path: Path, force: bool, inputs: Iterable[str | Path | None]) -> None:
    """Before any work is done, and paid for."""
    from ..protos.errors import BadFile

    if path.exists() and not path.is_file():
        raise BadFile(f"cannot write {path}: it is a {'folder' if path.is_dir() else 'device or a pipe'}; name a file")
    _require_room(path)
    if path.exists() and any(given and Path(given).exists() and path.samefile(given) for given in inputs):
        raise BadFile(f"{path} would be written, but it is one of this command's inputs; choose another --out")
    if path.exists() and not force:
        raise BadFile(f"{path} exists; choose another name, or add --force to replace it")


def require_folder(path: Path) -> None:
    """That files can be written in it, once it is made."""
    from ..protos.errors import BadFile

    if path.exists() and not path.is_dir():
        raise BadFile(f"cannot write {path}: it is a file; name a folder")
    _require_room(path / "results" if path.exists() else path)


def _require_room(path: Path) -> None:
    """By trying, since permissions do not tell of a read-only disk or a name that is too long."""
    from ..protos.errors import BadFile

    try:
        # As long a name as that of the file which `core.storage.replacing` writes first.
        tempfile.NamedTemporaryFile(dir=path.parent, prefix=".", suffix=f".{path.name}").close()
    except OSError as error:
        cause = error.strerror if path.parent.is_dir() else "its folder does not exist"
        raise BadFile(f"cannot write {path}: {cause}; choose another --out") from None
