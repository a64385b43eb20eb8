"""The one way in for sensitive data: each row beside its subject's id, and made of nothing but its own record."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils import data as torch_data

from ...core.description import Input
from ...protos.errors import BadFile, InvalidArgument, WrongShape
from ..data import Data, DataOptions, Rows
from ..data.arrays import ArrayRows
from ..data.datasets import DatasetRows, has_random_access
from ..data.fields import as_array, split
from ..data.items import Collator, is_picture, stacked_targets
from ..data.rows import Array, Batch, among, concatenated, digest
from ..data.sheet import open_sheet
from ..data.sources import Location, holds_arrays
from ..data.views import Joined
from ..local.public import classified_rows, classifier, paths_of, with_classes
from .id_readers import TABLES, ids_at, ids_in_file, ids_in_list, ids_in_names
from .overlap import row_digests
from .subjects import canonical_ids

Subjects: TypeAlias = Sequence[Any] | np.ndarray | torch.Tensor | str | os.PathLike[str]

# The owner's word that each row is a different person.
EACH_ROW = "each-row"
# Before a regular expression that finds the id in the name of each image's file.
IN_NAME = "name:"
_PLAIN_SAMPLERS = torch_data.SequentialSampler, torch_data.RandomSampler
_ROWS_AT_ONCE = 256
_INSTEAD = "give files, arrays or a Dataset of the records as they are stored, before any shuffling or augmentation"


@dataclass(frozen=True)
class Sensitive:
    """Row i of `rows` belongs to the subject `ids[i]`. With `each_row`, rows that share an id are different people."""

    rows: Rows
    ids: list[str]
    each_row: bool


def read_sensitive(
    data: Data, subjects: Subjects, spec: Input, class_names: Sequence[str], options: DataOptions
) -> Sensitive:
    """Read the forms of data in which no row depends on another, and refuse the rest."""
    reader = _Reader(subjects, spec, class_names, options)
    data = _dataset_of(data) if isinstance(data, torch_data.DataLoader) else data
    data = data.tensors if type(data) is torch_data.TensorDataset else data
    if any(isinstance(part, Rows) for part in (data if isinstance(data, list | tuple) else [data])):
        raise InvalidArgument(f"sensitive rows that were read already may depend on one another; {_INSTEAD}")
    if paths := paths_of(data):
        rows, ids = reader.files(paths)
    elif holds_arrays(data):
        rows, ids = reader.arrays(data)
    elif has_random_access(data):
        rows, ids = reader.items(data)
    else:
        raise InvalidArgument(
            f"the sensitive data is a {type(data).__name__}, and in a stream a row may depend on those before it; "
            f"{_INSTEAD}"
        )
    labels = rows.take(torch.arange(1)).targets
    if labels is None or labels.ndim != 1:
        raise InvalidArgument(f"{rows.source}: every sensitive row needs one label")
    return Sensitive(rows, ids, reader.each_row)


def without_ids(subjects: Subjects, options: DataOptions) -> DataOptions:
    """Give options under which a column of subject ids is neither a feature nor the label."""
    return replace(options, ignore=",".join(filter(None, [options.ignore, _column_name(subjects)])) or None)


class _Reader:
    """Each of `files`, `arrays` and `items` reads one family of forms, and gives its rows and their canonical ids."""

    def __init__(self, subjects: Subjects, spec: Input, class_names: Sequence[str], options: DataOptions) -> None:
        self._subjects = subjects
        self._spec = spec
        self._class_names = class_names
        self._options = options
        self._model = classifier(spec, len(class_names))
        self._column = _column_name(subjects)
        word = subjects if isinstance(subjects, str) else ""
        self._pattern = word.removeprefix(IN_NAME) if word.startswith(IN_NAME) else None
        self.each_row = word == EACH_ROW

    def files(self, paths: Sequence[Location]) -> tuple[Rows, list[str]]:
        parts = [self._rows(path) for path in paths]
        rows = parts[0] if len(parts) == 1 else Joined(parts)
        rows.feature_names = next((part.feature_names for part in parts if part.feature_names), ())
        found: list[Any] = []
        for location, part in zip(paths, parts, strict=True):
            path = Path(location).expanduser()
            if path.is_dir():
                found += self._in_folder(part)
                continue
            _require_no_titles(path, self._options)
            if self.each_row:
                found += _contents(part)
            elif self._column:
                found += _one_for_each(ids_in_file(path, self._column, self._options), len(part))
        return rows, _canonical(found or self._given(), len(rows))

    def arrays(self, data: Any) -> tuple[Rows, list[str]]:
        inputs, labels = split(data, self._model, self._options, "the sensitive data")
        x = inputs[self._spec.name]
        listed = isinstance(x, list | tuple) or (not isinstance(x, torch.Tensor) and np.asarray(x).dtype == object)
        # NumPy finds one dtype for a whole list, so one row of floats would keep all bytes from being scaled.
        rows = self._rows(_pairs(x, labels) if listed and labels is not None else data)
        found = _contents(rows) if self.each_row else ids_at(data, self._column) if self._column else self._given()
        return rows, _canonical(found, len(rows))

    def items(self, dataset: Any) -> tuple[Rows, list[str]]:
        reader = DatasetRows if type(dataset) is list else _CheckedRows
        rows = reader(dataset, self._model, with_classes(self._options, self._class_names), "the sensitive data")
        if self._column:
            found = [ids_at(dataset[index], self._column) for index in range(len(rows))]
        else:
            found = _contents(rows) if self.each_row else self._given()
        return rows, _canonical(found, len(rows))

    def _rows(self, data: Any) -> Rows:
        return classified_rows(data, self._spec, self._class_names, self._options)

    def _given(self) -> Any:
        """Give the ids that the owner lists apart from the data."""
        if self._pattern is not None:
            raise InvalidArgument(f"'{IN_NAME}REGEX' finds ids in the names of images, so every source is a folder")
        if isinstance(self._subjects, str | os.PathLike):
            return ids_in_list(Path(self._subjects).expanduser())
        return self._subjects

    def _in_folder(self, rows: Rows) -> list[str]:
        from ..data.folders import FolderRows

        assert isinstance(rows, FolderRows)
        files = rows.files
        if self.each_row:
            return [digest(np.fromfile(file, np.uint8)) for file in files]
        if self._pattern is None:
            # Ids in another order than the files' would go unnoticed, and protect nobody.
            raise InvalidArgument(
                f"a folder's images have no order to give ids in; use '{IN_NAME}REGEX' or '{EACH_ROW}'"
            )
        return ids_in_names(files, self._pattern)


class _CheckedRows(DatasetRows):
    """It reads each item alone and twice, and refuses one that differs.

    A random item may be mixed with another subject's, as in mixup, or take its draws by how many were read before it.
    Nothing is lost by that refusal: a teacher reads a row once, so it would see only one draw.
    """

    def _raw(self, indices: Array, collator: Collator | None = None) -> tuple[dict[str, torch.Tensor], Array | None]:
        xs, ys = [], []
        for index in indices.reshape(-1, 1):
            inputs, y = super()._raw(index, collator)
            again, y_again = super()._raw(index)
            ((name, x),) = inputs.items()
            if not torch.equal(x, again[name]) or digest(y) != digest(y_again):
                raise InvalidArgument(
                    f"{self._where(index[0])} differs when it is read again, so it may depend on other rows; give a "
                    "Dataset that keeps no state and has no random transforms"
                )
            xs.append(Batch(inputs, None))
            ys.append(None if y is None else y[0])
        where = among(self._where, indices)
        return concatenated(xs, where).inputs, stacked_targets(ys, where)


def _dataset_of(loader: torch_data.DataLoader[Any]) -> Any:
    """Give the data set of a loader that does no more than batch all of it, in order or shuffled."""
    batches: Any = loader.batch_sampler
    dataset: Any = loader.dataset
    sampler: Any = batches.sampler if type(batches) is torch_data.BatchSampler else None
    if type(loader) is not torch_data.DataLoader or not has_random_access(dataset):
        cause = "is read as a stream, in which a row may depend on those before it"
    elif type(sampler) not in _PLAIN_SAMPLERS or len(sampler.data_source) != len(dataset):
        cause = "has a sampler or batches of its own, which part rows from their ids"
    elif loader.collate_fn is not torch_data.default_collate:
        cause = "has a collate_fn, which sees several subjects' rows together"
    elif loader.num_workers and loader.worker_init_fn:
        cause = "has a worker_init_fn, so a row may depend on which worker reads it"
    else:
        return dataset
    raise InvalidArgument(f"the sensitive DataLoader {cause}; {_INSTEAD}")


def _pairs(x: Any, labels: Any) -> list[tuple[Any, Any]]:
    x = x if isinstance(x, list | tuple) else np.asarray(x)
    labels = as_array(labels, "y")
    if labels.shape[:1] != (len(x),):
        raise WrongShape(f"there are {len(x):,} sensitive rows, and y has shape {list(labels.shape)}")
    return [(row if is_picture(row) else as_array(row, "x"), label) for row, label in zip(x, labels, strict=True)]


def _contents(rows: Rows) -> list[str]:
    """A row's place would shift when an earlier one is removed, so its id is its content.

    That is taken as it is stored, or else read alone, since a conversion may round a row by its place in a batch.
    """
    if isinstance(rows, ArrayRows):
        parts = np.array_split(np.arange(len(rows)), -(-len(rows) // _ROWS_AT_ONCE))
        return [one for indices in parts for one in row_digests(*rows.stored(indices))]
    alone = (rows.take(index).inputs.values() for index in torch.arange(len(rows)).split(1))
    return [row_digests(x.numpy())[0] for (x,) in alone]


def _require_no_titles(path: Path, options: DataOptions) -> None:
    """Without a header, a title is told from a row by how full the other rows are."""
    if path.suffix.lower() in TABLES:
        with open_sheet(path, options) as sheet:
            if sheet.names is None and (line := sheet.head[0].line) > 1:
                raise BadFile(f"{path} has no header, and its rows start on line {line}; remove the lines above them")


def _one_for_each(found: Any, rows: int) -> list[Any]:
    if not isinstance(found, Sequence) and not getattr(found, "ndim", 0):
        raise InvalidArgument(f"subjects is a {type(found).__name__}; give a sequence with an id for each row")
    if len(found) != rows:
        raise InvalidArgument(f"there are {len(found):,} subject ids for {rows:,} sensitive rows; give one for each")
    # Only an array has one dtype already. To make one of a list would round its integers beside a float.
    return list(found if isinstance(found, Sequence | np.ndarray | torch.Tensor) else np.asarray(found))


def _canonical(found: Any, rows: int) -> list[str]:
    return canonical_ids(_one_for_each(found, rows), lambda row: f"sensitive row {row}")


def _column_name(subjects: Subjects) -> str | None:
    if not isinstance(subjects, str) or subjects == EACH_ROW or subjects.startswith(IN_NAME):
        return None
    return None if Path(subjects).suffix.lower() in (".npy", ".txt") else subjects
