"""PyTorch's data sets and loaders, and whatever else has their methods."""

import time
from collections.abc import Callable, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch.utils import data as torch_data

from ...core.description import Description
from ...protos.errors import EmptyBatch, WrongShape
from .arrays import from_arrays, settings
from .distances import Distortion
from .fields import LABEL_NAMES, as_array, split
from .items import Collator
from .options import DataOptions
from .rows import Array, Batch, Rows, among, digest, repeatable, spread
from .streams import spooled
from .targets import TargetFit

_SAMPLE_ROWS, _CHUNK_ROWS = 32, 256
# A data set that hides its labels is read through at the start, if that seems to take no longer than this.
_CHECK_SECONDS = 2


class DatasetRows(Rows):
    """Items are read when they are taken, so random transforms are drawn afresh each time."""

    random = True

    def __init__(
        self,
        dataset: Any,
        model: Description,
        options: DataOptions,
        source: str,
        subset: Sequence[int] | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        self.source, self._dataset, self._collate = source, dataset, collate
        self._keys = np.arange(len(dataset)) if subset is None else np.array(subset)
        self._model, self._options, self._collator = model, options, Collator(model, options)
        if not len(self):
            raise EmptyBatch(f"{source} has no rows")
        with repeatable(0):
            self._start()

    def __len__(self) -> int:
        return len(self._keys)

    def _where(self, row: int) -> str:
        return f"{self.source}, row {self._keys[row]}"

    def _start(self) -> None:
        sample = spread(len(self), _SAMPLE_ROWS)
        labels = _labels_at_hand(self._dataset, self._options)
        if labels is not None:
            # A transform may change labels, so the extreme ones only say which items to try.
            labels = labels[self._keys]
            sample = np.union1d(sample, [labels.argmin(), labels.argmax()])
        start = time.perf_counter()
        inputs, targets = self._raw(sample)
        quick = (time.perf_counter() - start) * len(self) / len(sample) < _CHECK_SECONDS
        self._digest = digest(*(tensor.numpy() for tensor in inputs.values()), targets, labels, self._keys)
        self.labelled, self._fit = targets is not None, None
        if targets is None:
            return
        # The order of classes that have names follows from all of them, so it takes a pass however slow.
        by_name = self._options.classes == "sorted" or (targets.dtype.kind in "US" and not self._options.classes)
        where = among(self._where, sample)
        if len(sample) < len(self) and (by_name or (quick and labels is None)):
            chunks = np.array_split(np.arange(len(self)), -(-len(self) // _CHUNK_ROWS))
            targets, where = np.concatenate([np.asarray(self._raw(chunk)[1]) for chunk in chunks]), self._where
        self._fit = TargetFit(targets, self._model, self._options, where)
        self._fit(targets, where)
        self.class_names = self._fit.inferred

    def distortions(self, indices: Array, name: str) -> list[Distortion]:
        self._raw(indices, collator := self._collator.recording())
        return collator.distortions[name]

    def _raw(self, indices: Array, collator: Collator | None = None) -> tuple[dict[str, torch.Tensor], Array | None]:
        collator = collator or self._collator
        items, where = [self._dataset[key] for key in self._keys[indices].tolist()], among(self._where, indices)
        if self._collate is None:
            fields = [split(item, self._model, self._options, where(i)) for i, item in enumerate(items)]
            return collator.items(fields, where)
        inputs, targets = collator.batch(split(self._collate(items), self._model, self._options, where(0)), where)
        if (rows := len(next(iter(inputs.values())))) != len(items):
            raise WrongShape(f"the collate_fn of {self.source} made {rows} rows of {len(items)} items")
        return inputs, targets

    def _read(self, indices: Array) -> Batch:
        inputs, targets = self._raw(indices)
        if targets is None or self._fit is None:
            return Batch(inputs, None)
        return Batch(inputs, torch.from_numpy(self._fit(targets, among(self._where, indices))))

    def _identity(self) -> Sequence[object]:
        return [settings(self._model, self._options), self._digest, self.class_names]


def from_dataset(dataset: Any, model: Description, options: DataOptions) -> Rows:
    source = f"the {type(dataset).__name__}"
    if type(dataset) is torch_data.TensorDataset:
        return from_arrays(dataset.tensors, model, options)
    if has_random_access(dataset):
        return DatasetRows(dataset, model, options, source)
    with repeatable(0):
        items = iter(dataset)
        chunks = iter(lambda: list(islice(items, _SAMPLE_ROWS)), [])
        return spooled(chunks, model, options, source, collated=False)


def from_loader(loader: torch_data.DataLoader[Any], model: Description, options: DataOptions) -> Rows:
    """The rows that a loader yields. Its batch size and its shuffling are left to whoever takes them."""
    source, plain = "the DataLoader", loader.collate_fn is torch_data.default_collate
    # Workers may shard a stream, or open what the data set reads, and then only they can read it.
    needs_workers = loader.num_workers > 0 and (loader.worker_init_fn or not has_random_access(loader.dataset))
    if loader.batch_sampler is not None and not needs_workers:
        with repeatable(0):
            subset = _subset(loader.batch_sampler, loader.dataset) if has_random_access(loader.dataset) else None
        if plain and subset is None:
            return from_dataset(loader.dataset, model, options)
        if has_random_access(loader.dataset):
            return DatasetRows(loader.dataset, model, options, source, subset, None if plain else loader.collate_fn)
    with repeatable(0):
        return spooled(loader, model, options, source, collated=True)


def has_random_access(dataset: Any) -> bool:
    indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    return indexed and not isinstance(dataset, torch_data.IterableDataset)


def _subset(batches: Any, dataset: Any) -> Sequence[int] | None:
    """The keys that a batch sampler draws from, or None for all. A random draw would differ from run to run."""
    match sampler := batches.sampler if type(batches) is torch_data.BatchSampler else None:
        case torch_data.SequentialSampler() | torch_data.RandomSampler():
            return None if len(sampler.data_source) == len(dataset) else range(len(sampler.data_source))
        case torch_data.SubsetRandomSampler():
            return [int(key) for key in sampler.indices]
        case torch_data.WeightedRandomSampler():
            return sampler.weights.nonzero().flatten().tolist()
    return list(sampler if sampler is not None else chain.from_iterable(batches))


def _labels_at_hand(dataset: Any, options: DataOptions) -> Array | None:
    """A number for each item, where torchvision and Hugging Face keep labels apart from what is slow to read."""
    if isinstance(dataset, torch_data.Subset):
        labels = _labels_at_hand(dataset.dataset, options)
        return None if labels is None else labels[np.asarray(dataset.indices)]
    found = getattr(dataset, "targets", getattr(dataset, "labels", None))
    wanted = [options.label] if options.label else LABEL_NAMES
    if hasattr(dataset, "with_format") and (columns := [name for name in dataset.column_names if name in wanted]):
        # Without its format, since a transform would be called on this column alone.
        found = dataset.with_format(None)[columns[0]][:]
    if not isinstance(found, list | np.ndarray | torch.Tensor) or len(found) != len(dataset) or np.ndim(found[0]):
        return None
    labels = as_array(found, "y")
    return labels if labels.dtype.kind in "iuf" else None
