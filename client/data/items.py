"""Turning rows that come one at a time, perhaps as Pillow images and in many sizes, into batches."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch

from ...core.description import Description, Input
from ...protos.errors import WrongShape
from .arrays import count
from .distances import Distortion
from .fields import Fields, as_array
from .inputs import InputFit
from .options import DataOptions
from .rows import Array, Where, among, require_alike

if TYPE_CHECKING:
    from PIL.Image import Image

_WHITE_IS_ZERO = 0


class Collator:
    """Gives the model's inputs, and the targets as they came, for items or for a batch of the caller's making."""

    def __init__(self, model: Description, options: DataOptions) -> None:
        self._model, self._options = model, options
        self.distortions: dict[str, list[Distortion]] = {}

    def recording(self) -> Self:
        """A collator like this one that keeps the `distortions` of all its rows, by input and in order."""
        twin = type(self)(self._model, self._options)
        twin.distortions = {spec.name: [] for spec in self._model.inputs}
        return twin

    def items(self, items: Sequence[Fields], where: Where) -> tuple[dict[str, torch.Tensor], Array | None]:
        inputs = {
            spec.name: self._column([item.inputs[spec.name] for item in items], spec, where)
            for spec in self._model.inputs
        }
        return inputs, stacked_targets([item.target for item in items], where)

    def batch(self, batch: Fields, where: Where) -> tuple[dict[str, torch.Tensor], Array | None]:
        arrays = {name: as_array(values, where(0)) for name, values in batch.inputs.items()}
        targets = None if batch.target is None else as_array(batch.target, where(0))
        count([*arrays.items(), *([] if targets is None else [("y", targets)])], f"the batch at {where(0)}")
        inputs = {}
        for spec in self._model.inputs:
            inputs[spec.name], distortion = _fitted(arrays[spec.name], spec, self._options, where)
            self.distortions.get(spec.name, []).extend([distortion] * len(inputs[spec.name]))
        return inputs, targets

    def _column(self, values: Sequence[Any], spec: Input, where: Where) -> torch.Tensor:
        # Rows of one shape and dtype are converted together, which is many times faster for small ones.
        arrays = [
            pixels(value, self._options.scale) if is_picture(value) else as_array(value, where(i))
            for i, value in enumerate(values)
        ]
        groups: dict[object, list[int]] = defaultdict(list)
        for i, array in enumerate(arrays):
            groups[is_picture(values[i]), array.shape, array.dtype, i * array.size >> 22].append(i)
        column = None
        distortions: dict[int, Distortion] = {}
        for rows in groups.values():
            options = replace(self._options, layout="hwc") if is_picture(values[rows[0]]) else self._options
            tensor, distortion = _fitted(np.stack([arrays[i] for i in rows]), spec, options, among(where, rows))
            if column is None:
                column = tensor.new_empty(len(values), *tensor.shape[1:])
            require_alike(tensor.shape[1:], column.shape[1:], f"input {spec.name!r}", where(rows[0]), where(0))
            column[rows] = tensor
            distortions |= dict.fromkeys(rows, distortion)
        assert column is not None
        self.distortions.get(spec.name, []).extend(distortions[i] for i in range(len(values)))
        return column


def stacked_targets(targets: Sequence[Any], where: Where) -> Array | None:
    if all(target is None for target in targets):
        return None
    arrays = [as_array(target, where(i)) for i, target in enumerate(targets)]
    for i, array in enumerate(arrays):
        if targets[i] is None:
            raise WrongShape(f"{where(i)} has no target, though other rows have")
        require_alike(array.shape, arrays[0].shape, "y", where(i), where(0))
    return np.stack(arrays)


def is_picture(value: object) -> bool:
    # Whoever holds a Pillow image has imported Pillow, so nobody else need pay for that.
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(value, pillow.Image)


def pixels(image: "Image", scale: float | None) -> Array:
    """[height, width, channels] as a viewer shows the image: upright, and grey, RGB or RGBA. `scale` is the option."""
    from PIL import ExifTags, ImageOps

    tags = getattr(image, "tag_v2", {})  # a TIFF file's
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    # Pillow's conversions clip deeper images to 8 bits, where they should scale them.
    if not image.mode.startswith(("I", "F")):
        mode = "RGBA" if image.has_transparency_data else "L" if image.mode in ("1", "L") else "RGB"
        image = image if image.mode == mode else image.convert(mode)
        return np.atleast_3d(np.asarray(image))
    # Pillow gives the deeper values of a TIFF file as they are stored, even if they have 12 bits or 0 is white.
    values = np.atleast_3d(np.asarray(image))
    if scale is None and tags.get(ExifTags.Base.BitsPerSample) == (12,):
        values = values << 4 | values >> 8
    if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        values = (scale or 1) - values if image.mode == "F" else ~values
    return values


def _fitted(values: Array, spec: Input, options: DataOptions, where: Where) -> tuple[torch.Tensor, Distortion]:
    fit = InputFit(values, spec, options, where(0))
    return fit(values, where), fit.distortion
