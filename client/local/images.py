"""Changing images in ways that mostly keep their class, and inventing new ones."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from ...core.description import Input
from ..data import image_layout
from ..data.images import channels_first, laid_out

# The most that each entry of an affine map moves, in halves of the image: scale, shear and shift.
_REACH = ((0.12, 0.2, 0.08), (0.16, 0.12, 0.08))


@dataclass(frozen=True)
class Images:
    """How a model's rows hold images: chw, hwc or hw. With `flip`, a mirror image keeps its class."""

    layout: str
    flip: bool = False

    @staticmethod
    def of(spec: Input, x: torch.Tensor, flip: bool | None = None) -> "Images | None":
        """Colour images are mostly photographs, which may be flipped. Grey ones are often writing, which may not."""
        if (layout := image_layout(Input(spec.name, spec.dtype, tuple(x.shape[1:])))) is None:
            return None
        return Images(layout, Images(layout).channels_first(x[:1]).shape[1] > 1 if flip is None else flip)

    def channels_first(self, x: torch.Tensor) -> torch.Tensor:
        return channels_first(x, self.layout).float()

    def distorted(self, x: torch.Tensor, strength: torch.Tensor | float = 1.0) -> torch.Tensor:
        """Each image under its own random affine map. `strength` is a number, or [rows, 1, 1]."""
        images = self.channels_first(x)
        maps = torch.eye(2, 3) + strength * (2 * torch.rand(len(x), 2, 3) - 1) * torch.tensor(_REACH)
        if self.flip:
            maps[:, :, 0] *= 2 * torch.randint(2, (len(x), 1)) - 1
        grid = F.affine_grid(maps.to(x.device), list(images.shape), align_corners=False)
        return self._like(F.grid_sample(images, grid, padding_mode="border", align_corners=False), x)

    def spliced(self, x: torch.Tensor, count: int) -> torch.Tensor:
        """New images, each of two that meet at a soft, straight seam. Some are of neither parent's class."""
        first, second = (self.channels_first(self.distorted(x[torch.randint(len(x), (count,))])) for _ in range(2))
        down, across = (torch.linspace(-1, 1, size) for size in first.shape[2:])
        angle, offset = 2 * torch.pi * torch.rand(count, 1, 1, 1), 0.3 * (2 * torch.rand(count, 1, 1, 1) - 1)
        seam = (15 * (angle.cos() * down[:, None] + angle.sin() * across - offset)).sigmoid()
        turned = torch.rand(count, 1, 1, 1) < 0.5
        joined = first * seam + second * (1 - seam)
        return self._like(torch.where(turned, joined.flip(2, 3), joined), x)

    def _like(self, images: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return laid_out(images if x.is_floating_point() else images.round(), self.layout).to(x.dtype)
