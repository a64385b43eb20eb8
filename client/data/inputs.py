"""Bringing values to the shape, range and dtype of one of a model's inputs."""

import math
from typing import Any

import numpy as np
import torch

from ...core.description import FREE, Input, fits, shape_text
from ...protos.errors import NotFinite, WrongDtype, WrongShape
from .distances import SLACK, Distortion
from .images import Conversion, conversion, image_layout, square
from .options import DataOptions, option
from .rows import Array, Where, first

_WHITE = {"uint8": 255.0, "uint16": 65535.0}


class InputFit:
    """The way from rows of one shape and dtype to a model's input.

    It is settled without looking at values, so that a row gives the same tensor in whichever batch it is taken.
    With `table`, the dtype is the reader's choice and says nothing of what the values are.
    """

    def __init__(self, like: Array, spec: Input, options: DataOptions, source: str, table: bool = False) -> None:
        row, self._spec = like.shape[1:], spec
        self._dtype: np.dtype[Any] = np.dtype(spec.dtype)
        if like.dtype.kind not in "biuf":
            raise WrongDtype(f"{source}: input {spec.name!r} holds {like.dtype} values, which are not numbers")
        exact = fits(row, spec.shape)
        native = (like.dtype.kind == "f" and self._dtype.kind == "f") or like.dtype == self._dtype
        told = options.layout or options.size
        self._conversion: Conversion | None = None
        if not (exact and native and not told) and 0 not in row:
            self._conversion = conversion(row, spec, options, source)
        # A matrix of floats may be a series or a spectrogram, which resizing would quietly ruin.
        hint = ""
        if self._conversion and len(row) == len(spec.shape) == 2 and not (like.dtype.name in _WHITE or told or exact):
            self._conversion, hint = None, f"; if they are images to resize, set {option('layout')} to hw"
        if not (self._conversion or exact or _regroups(row, spec.shape)):
            raise WrongShape(
                f"{source}: rows have shape {list(row)}, but the model's input {spec.name!r} takes "
                f"{shape_text(spec.shape)}{hint}"
            )
        self._shape = spec.shape if FREE not in spec.shape else None

        # Values are divided by `_white`, which `_unit_range` says they may not pass, and multiplied by `_gain`.
        pixels = self._conversion is not None or (len(spec.shape) == 1 and square(spec.shape[0]) is not None)
        # A table holds the numbers that a uint8 input takes, and whole numbers elsewhere are those too.
        counts = self._dtype == np.uint8 and (table or like.dtype.kind in "iu") and like.dtype.name != "uint16"
        self._white, self._gain, self._unit_range = 1.0, 1.0, False
        self._drops_opacity = self._conversion is not None and self._conversion.drops_opacity
        if self._dtype.kind == "f":
            self._white = options.scale or (_WHITE.get(like.dtype.name, 1.0) if pixels else 1.0)
            doubtful = like.dtype == np.uint8 or (self._conversion is not None and not (exact and native))
            self._unit_range = self._drops_opacity or (doubtful and self._white == 1 and options.scale is None)
        elif self._dtype == np.uint8 and (image_layout(spec) or pixels):
            self._white = options.scale or (255.0 if counts else _WHITE.get(like.dtype.name, 1.0))
            self._gain, self._unit_range = 255.0, True
        # A table's decimals were rounded when they were parsed.
        lossless = not table and (like.dtype == self._dtype or like.dtype.itemsize < self._dtype.itemsize)
        rounds = self._dtype.kind == "f" and not (lossless and self._conversion is None and self._white == 1)
        self.distortion = Distortion(self._conversion, self._white, getattr(torch, spec.dtype) if rounds else None)

    def check(self, values: Array, where: Where) -> None:
        """Raise for the first row whose values the model cannot take."""
        low, high = float(values.min()), float(values.max())
        name = f"input {self._spec.name!r}"
        largest = float(np.finfo(self._dtype).max) * self._white if self._dtype.kind == "f" else math.inf
        if not -largest < low <= high < largest:
            wrong = ~(np.abs(values.astype(np.float64)) < largest)
            raise NotFinite(f"{where(first(wrong))}: {name} holds {values[wrong][0]}, not a finite {self._dtype}")
        if self._unit_range:
            bounds = -SLACK * self._white, (1 + SLACK) * self._white
            if low < bounds[0] or high > bounds[1]:
                raise WrongDtype(
                    f"{where(first((values < bounds[0]) | (values > bounds[1])))}: {name} runs from {low:g} to "
                    f"{high:g}, not from 0 to {self._white:g}; set {option('scale')} to what values are divided by: "
                    "255 for pixels" + ", or 1 to keep them" * (self._dtype.kind == "f" and not self._drops_opacity)
                )
        elif self._dtype.kind != "f" and not np.can_cast(values.dtype, self._dtype):
            with np.errstate(invalid="ignore"):
                wrong = values.astype(self._dtype) != values
            if wrong.any():
                raise WrongDtype(f"{where(first(wrong))}: {name} holds {values[wrong][0]}; it takes {self._dtype}")

    def __call__(self, values: Array, where: Where) -> torch.Tensor:
        """[rows, *the input's shape], in new memory."""
        self.check(values, where)
        if self._conversion is None and self._white == self._gain:
            tensor = torch.from_numpy(values.astype(self._dtype))
        else:
            tensor = torch.from_numpy(values.astype(np.promote_types(self._dtype, np.float32)))
            if self._conversion:
                tensor = self._conversion(tensor, self._white)
            # Grey that was expanded to colour shares its memory, so it is laid out before it is written to.
            tensor = tensor.contiguous().div_(self._white / self._gain)
            if self._dtype.kind != "f":
                tensor = tensor.round_().clamp_(0, 255)
            tensor = tensor.to(getattr(torch, self._spec.dtype))
        return (tensor if self._shape is None else tensor.reshape(len(values), *self._shape)).contiguous()


def _regroups(row: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Whether a reshape cannot mix values up: rows are flat, or differ only by axes of size 1."""
    if FREE in wanted or math.prod(row) != math.prod(wanted):
        return False
    return len(row) <= 1 or [size for size in row if size != 1] == [size for size in wanted if size != 1]
