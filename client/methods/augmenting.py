"""The crops and flips of published recipes."""

import numpy as np
import torch
import torch.nn.functional as F

from ...core.signs import derive_seed
from ..data import Batch, image_layout
from ..training import Setting


def augmented(batch: Batch, setting: Setting, step: int) -> Batch:
    """With a classifier's images cropped and flipped."""
    model, random = setting.model.description, np.random.default_rng(derive_seed(setting.seed, f"crops {step}"))
    layouts = {spec.name: model.classes and image_layout(spec) for spec in model.inputs}
    inputs = {n: crop_and_flip(x, str(layouts[n]), random) if layouts[n] else x for n, x in batch.inputs.items()}
    return Batch(inputs, batch.targets)


def crop_and_flip(images: torch.Tensor, layout: str, random: np.random.Generator) -> torch.Tensor:
    """Shift each image by up to an eighth of its size, filling with zeros, and mirror half of them."""
    axes = (1 + layout.index("h"), 1 + layout.index("w"))
    planes = images.movedim(axes, (-2, -1))
    height, width = planes.shape[-2:]
    padded = F.pad(planes, (width // 8, width // 8, height // 8, height // 8))
    crops = []
    for image in padded:
        top, left = random.integers(2 * (height // 8) + 1), random.integers(2 * (width // 8) + 1)
        crop = image[..., top : top + height, left : left + width]
        crops.append(crop.flip(-1) if random.random() < 0.5 else crop)
    return torch.stack(crops).movedim((-2, -1), axes)
