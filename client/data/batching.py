"""Going through many rows once, in batches that fit a request."""

import math
from collections.abc import Iterator

import numpy as np
import torch

from ...core.description import Description
from ..backends.waiting import ahead
from .rows import Batch, Rows

Placed = Iterator[tuple[torch.Tensor, Batch]]
_STATISTICS_ROWS = 256
_BATCH_BYTES = 16 << 20


def batches(rows: Rows, indices: torch.Tensor, model: Description, seed: int | None = None) -> Placed:
    """Batches of about one size, with their places in `indices`. Each is read while the one before is answered.

    Where rows affect one another they are shuffled, the same way every time: data is often sorted by class, and the
    statistics of one class are not those that the model knows. `seed` is that of `Rows.take`.
    """
    if model.independent_rows:
        row_bytes = sum(x.nbytes for x in rows.take(indices[:1], seed).inputs.values())
        places, size = torch.arange(len(indices)), max(1, _BATCH_BYTES // row_bytes)
    else:
        places = torch.from_numpy(np.random.default_rng(0).permutation(len(indices)))
        size = min(_STATISTICS_ROWS, model.limits.rows)
    parts = places.tensor_split(math.ceil(len(indices) / size))
    return ahead((some, rows.take(indices[some], None if seed is None else seed + int(some[0]))) for some in parts)
