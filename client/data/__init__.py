"""Data in the forms that people have it, as rows that a model takes.

>>> rows = as_rows("train.npz", model.description)  # doctest: +SKIP
>>> inputs, targets = rows.take(torch.arange(128))  # doctest: +SKIP
"""

from .batching import batches
from .images import image_layout
from .options import DataOptions
from .rows import Batch, Rows
from .sources import Data, as_rows, labelled_rows

__all__ = ["Batch", "Data", "DataOptions", "Rows", "as_rows", "batches", "image_layout", "labelled_rows"]
