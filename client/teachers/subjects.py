"""Whose each sensitive row is, and which teacher learns from it."""

import hmac
import os
import re
import unicodedata
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch

from ...protos.errors import BadFile, InvalidArgument
from ..data import Data, DataOptions, Rows
from ..data.options import option, some
from ..data.rows import digest
from ..data.sheet import open_sheet

Subjects: TypeAlias = Sequence[Any] | np.ndarray | torch.Tensor | str | os.PathLike[str]

# The owner's word that each row is a different person.
EACH_ROW = "each-row"
# Before a regular expression that finds the id in the name of each image's file.
IN_NAME = "name:"
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "?", "-")
_WHOLE = re.compile(r"\+?0*(\d+)(\.0*)?")
_ROWS_AT_ONCE = 256


def shard_of(subject: object, key: bytes, teachers: int) -> int:
    """HMAC-SHA256(key, id) mod K. It depends on no other subject, so removing one moves nobody else."""
    return int.from_bytes(hmac.digest(key, canonical(subject).encode(errors="replace"), "sha256")) % teachers


def canonical(subject: object) -> str:
    """One spelling for ids that may be one person's, such as 007, 7 and 7.0. To merge two subjects is always safe."""
    text = subject.decode(errors="replace") if isinstance(subject, bytes) else str(subject)
    text = unicodedata.normalize("NFKC", text).strip().casefold()
    return match[1] if (match := _WHOLE.fullmatch(text)) else text


def subject_ids(subjects: Subjects, sensitive: Data, rows: Rows, options: DataOptions) -> list[str]:
    """From ids, a file of them, a column or an array in the sensitive files, the images' names, or EACH_ROW."""
    if isinstance(subjects, str) and subjects == EACH_ROW:
        return [*_contents(rows)]
    sources = list(sensitive) if isinstance(sensitive, list | tuple) else [sensitive]
    paths = [Path(source).expanduser() for source in sources if isinstance(source, str | os.PathLike)]
    folders = [path for path in paths if path.is_dir()]
    if isinstance(subjects, str) and subjects.startswith(IN_NAME):
        found: Any = _in_names(subjects.removeprefix(IN_NAME), folders, options)
    elif folders:
        # Ids in another order than the files' would go unnoticed, and protect nobody.
        raise InvalidArgument(f"a folder's images have no order to give ids in; use '{IN_NAME}REGEX' or '{EACH_ROW}'")
    elif isinstance(subjects, str | os.PathLike):
        found = _read(Path(subjects)) if _is_file(subjects) else _column(str(subjects), paths, options)
    else:
        found = np.asarray(subjects).tolist()
    if not isinstance(found, list) or len(found) != len(rows) or any(isinstance(one, list) for one in found):
        count = len(found) if isinstance(found, list) else 1
        raise InvalidArgument(f"there are {count:,} subject ids for {len(rows):,} sensitive rows; give one for each")
    ids = [*map(canonical, found)]
    if (row := next((row for row, one in enumerate(ids) if one in _MISSING), None)) is not None:
        raise InvalidArgument(f"sensitive row {row} has no subject id; fill it in, or remove the row")
    return ids


def without_ids(subjects: Subjects, options: DataOptions) -> DataOptions:
    """Options under which a table's column of subject ids is neither a feature nor the label."""
    named = [subjects] if isinstance(subjects, str) and not _is_file(subjects) else []
    return replace(options, ignore=",".join(filter(None, [options.ignore, *named])) or None)


def _is_file(subjects: str | os.PathLike[str]) -> bool:
    return not isinstance(subjects, str) or Path(subjects).suffix.lower() in (".npy", ".txt")


def _contents(rows: Rows) -> Iterable[str]:
    """A row's place would shift when an earlier one is removed, so its id is its content."""
    for indices in torch.arange(len(rows)).split(_ROWS_AT_ONCE):
        yield from map(digest, next(iter(rows.take(indices).inputs.values())).numpy().reshape(len(indices), -1))


def _read(path: Path) -> Any:
    try:
        if path.suffix.lower() == ".npy":
            return np.load(path, allow_pickle=False).tolist()
        return path.read_text("utf-8-sig").rstrip().splitlines()
    except (OSError, ValueError, EOFError) as error:
        raise BadFile(f"cannot read subject ids from {path}: {error}") from None


def _in_names(pattern: str, folders: Sequence[Path], options: DataOptions) -> list[str]:
    """What the pattern's first group, or else the whole of it, matches in each file's name."""
    from ..data.folders import listing

    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise InvalidArgument(f"subjects: {pattern!r} is not a regular expression: {error}") from None
    ids = []
    for file in (file for folder in folders for file in listing(folder.absolute(), options)[0]):
        if not (match := expression.search(Path(file).name)):
            raise InvalidArgument(f"the name of {file} holds no subject id that matches {pattern!r}")
        ids.append(match[min(1, expression.groups)])
    return ids


def _column(name: str, paths: Sequence[Path], options: DataOptions) -> list[Any]:
    if not paths or any(path.suffix.lower() not in (".npz", ".csv", ".tsv", ".txt") for path in paths):
        raise InvalidArgument(
            f"subjects is {name!r}, but only tables and .npz files have named columns; give a .npy or .txt file "
            f"with an id for each row, or '{EACH_ROW}' if each row is a different person"
        )
    found: list[Any] = []
    for path in paths:
        try:
            found += _array(path, name) if path.suffix.lower() == ".npz" else _cells(path, name, options)
        except (OSError, zipfile.BadZipFile) as error:
            raise BadFile(f"cannot read subject ids from {path}: {error}") from None
    return found


def _array(path: Path, name: str) -> list[Any]:
    with np.load(path, allow_pickle=False) as archive:
        if name not in archive:
            raise InvalidArgument(f"{path} has no array {name!r} of subject ids; it has {some(list(archive))}")
        try:
            return list(np.atleast_1d(archive[name]).tolist())
        except ValueError:
            raise BadFile(f"{path}: {name} holds pickled objects, which are never loaded; save it as str") from None


def _cells(path: Path, name: str, options: DataOptions) -> list[str]:
    with open_sheet(path, options) as sheet:
        titles = [title.casefold() for title in sheet.names or ()]
        if titles.count(name.strip().casefold()) != 1:
            has = some(sheet.names) if sheet.names else f"no header; see {option('header')}"
            raise InvalidArgument(f"{path} needs one column {name!r} of subject ids; it has {has}")
        return [record.cells[titles.index(name.strip().casefold())] for record in sheet.body]
