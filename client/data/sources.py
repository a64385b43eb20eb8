"""Which reader a form of data goes to."""

import os
import stat
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch.utils.data import DataLoader, Dataset

from ...core.description import Description
from ...protos.errors import BadFile, EmptyBatch, InvalidArgument
from .archives import read_npy, read_npz
from .arrays import from_arrays
from .datasets import from_dataset, from_loader
from .files import Stamp
from .items import is_picture
from .options import DataOptions
from .rows import Array, Rows
from .tables import read_csv
from .views import Joined

Values: TypeAlias = torch.Tensor | Array
Inputs: TypeAlias = Values | Mapping[str, Values] | tuple[Values, ...]
Location: TypeAlias = str | os.PathLike[str]
Data: TypeAlias = (
    Rows | Inputs | tuple[Inputs, Values | None] | Dataset[Any] | DataLoader[Any] | Location | Sequence[Location]
)

_READERS = {".npz": read_npz, ".npy": read_npy, ".csv": read_csv, ".tsv": read_csv, ".txt": read_csv}


def as_rows(data: Data, description: Description, options: DataOptions | None = None) -> Rows:
    """Data as rows for the model that is described. docs/reference/data.md lists the forms."""
    options = options or DataOptions()
    if isinstance(data, Rows):
        return data
    if isinstance(data, str | os.PathLike):
        return _read(data, description, options)
    if isinstance(data, list | tuple):
        if not data:
            raise EmptyBatch("the data is an empty list")
        if all(isinstance(part, str | os.PathLike | Rows) for part in data):
            parts = [as_rows(part, description, options) for part in data]
            return parts[0] if len(parts) == 1 else Joined(parts)
    if isinstance(data, DataLoader):
        return from_loader(data, description, options)
    if holds_arrays(data):
        return from_arrays(data, description, options)
    if isinstance(data, Dataset | Iterable) or hasattr(data, "__getitem__"):
        return from_dataset(data, description, options)
    raise InvalidArgument(f"the data is a {type(data).__name__}; give (x, y), a Dataset, a DataLoader or a path")


def holds_arrays(data: object) -> bool:
    """Whether the data is whole inputs and targets, and not a list of items."""
    if isinstance(data, list) and all(isinstance(item, tuple | Mapping) or is_picture(item) for item in data):
        return False
    return isinstance(data, list | tuple | Mapping) or hasattr(data, "__array__")


def labelled_rows(data: Data, model: Description, options: DataOptions | None = None) -> Rows:
    rows = as_rows(data, model, options)
    if not rows.labelled:
        raise InvalidArgument(f"{rows.source} has no targets to take a loss against; set the option label (--label)")
    return rows


def _read(location: Location, model: Description, options: DataOptions) -> Rows:
    # Pillow and torchvision are slow to import, so their readers are imported when they are needed.
    if isinstance(location, str) and location.startswith("torchvision:"):
        from .named import read_named

        return read_named(location, model, options)
    if not os.fspath(location):
        raise InvalidArgument("the path of the data is empty")
    path = Path(location).expanduser()
    try:
        if stat.S_ISDIR(path.stat().st_mode):
            from .folders import FolderRows

            return FolderRows(path.absolute(), model, options)
        if reader := _READERS.get(path.suffix.lower()):
            stamp = Stamp.of(str(path.absolute()))
            with stamp.unchanged():
                rows = reader(path, model, options)
            rows.stamp = stamp
            return rows
    except OSError as error:
        raise BadFile(f"cannot read {error.filename or path}: {error.strerror or error}") from None
    raise BadFile(f"{path} is not a folder of images, nor does its name end in {', '.join(_READERS)}")
