"""Reading subject ids as they are stored: in a file of their own, beside the rows, or in the names of images."""

import re
import unicodedata
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...protos.errors import BadFile, InvalidArgument
from ..data import DataOptions
from ..data.options import option, some
from ..data.sheet import open_sheet

TABLES = (".csv", ".tsv", ".txt")


def ids_in_list(path: Path) -> Any:
    """Read a .npy file, or a text file with an id on each line."""
    try:
        if path.suffix.lower() == ".npy":
            return np.load(path, allow_pickle=False)
        return path.read_text("utf-8-sig").rstrip().splitlines()
    except (OSError, ValueError, EOFError) as error:
        raise BadFile(f"cannot read subject ids from {path}: {error}") from None


def ids_in_names(files: Sequence[str], pattern: str) -> list[str]:
    """Give what the pattern's first group, or else the whole of it, matches in each file's name."""
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise InvalidArgument(f"subjects: {pattern!r} is not a regular expression: {error}") from None
    ids = []
    for file in files:
        # macOS writes an accent as a character of its own, at which \w would stop.
        if not (match := expression.search(unicodedata.normalize("NFC", Path(file).name))):
            raise InvalidArgument(f"the name of {file} holds no subject id that matches {pattern!r}")
        ids.append(match[min(1, expression.groups)])
    return ids


def ids_at(data: Any, key: str) -> Any:
    """Give the ids of a mapping of arrays, or the id of an item."""
    if not isinstance(data, Mapping):
        raise _no_columns(key)
    if key not in data:
        raise InvalidArgument(f"the sensitive data has no key {key!r} of subject ids; it has {some(list(data))}")
    return data[key]


def ids_in_file(path: Path, name: str, options: DataOptions) -> Any:
    """Read a table's column, or an array of a .npz file."""
    try:
        if path.suffix.lower() == ".npz":
            return _array(path, name)
        if path.suffix.lower() in TABLES:
            return _cells(path, name, options)
    except (OSError, zipfile.BadZipFile) as error:
        raise BadFile(f"cannot read subject ids from {path}: {error}") from None
    raise _no_columns(name)


def _no_columns(name: str) -> InvalidArgument:
    return InvalidArgument(
        f"subjects is {name!r}, but only tables, .npz files and dicts have named columns; give a .npy or .txt file "
        "with an id for each row, or 'each-row' if each row is a different person"
    )


def _array(path: Path, name: str) -> Any:
    with np.load(path, allow_pickle=False) as archive:
        if name not in archive:
            raise InvalidArgument(f"{path} has no array {name!r} of subject ids; it has {some(list(archive))}")
        try:
            return np.atleast_1d(archive[name])
        except ValueError:
            raise BadFile(f"{path}: {name} holds pickled objects, which are never loaded; save it as str") from None


def _cells(path: Path, name: str, options: DataOptions) -> list[str]:
    with open_sheet(path, options) as sheet:
        titles = [title.casefold() for title in sheet.names or ()]
        if titles.count(name.strip().casefold()) != 1:
            has = some(sheet.names) if sheet.names else f"no header; see {option('header')}"
            raise InvalidArgument(f"{path} needs one column {name!r} of subject ids; it has {has}")
        return [record.cells[titles.index(name.strip().casefold())] for record in sheet.body]
