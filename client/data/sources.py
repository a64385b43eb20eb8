"""Which reader a form of data goes to."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch.utils.data import DataLoader, Dataset

from ...core.description import Description
from ...protos.errors import BadFile, EmptyBatch
from .archives import read_npy, read_npz
from .arrays import from_arrays
from .options import DataOptions
from .rows import Array, Joined, Rows

Values: TypeAlias = torch.Tensor | Array
Inputs: TypeAlias = Values | Mapping[str, Values] | tuple[Values, ...]
Location: TypeAlias = str | os.PathLike[str]
Data: TypeAlias = (
    Rows | Inputs | tuple[Inputs, Values | None] | Dataset[Any] | DataLoader[Any] | Location | Sequence[Location]
)

_READERS = {".npz": read_npz, ".npy": read_npy}


def as_rows(data: Data, description: Description, options: DataOptions = DataOptions()) -> Rows:  # noqa: B008
    """Data as rows for the model that is described. docs/data.md lists the forms."""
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
    return from_arrays(data, description, options)


def _read(location: Location, model: Description, options: DataOptions) -> Rows:
    path = Path(location).expanduser()
    try:
        path.stat()
        if reader := _READERS.get(path.suffix.lower()):
            return reader(path, model, options)
    except OSError as error:
        raise BadFile(f"cannot read {error.filename or path}: {error.strerror or error}") from None
    raise BadFile(f"{path} is not a folder of images, nor does its name end in {', '.join(_READERS)}")
