"""Features that need no labels and no backpropagation: filters for images, and random ones for tables."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from .images import Images

_LARGEST_SIDE = 40
_PATCHES = 30_000


class Standardised(nn.Module):
    """Flat rows, with each column's mean at 0 and its spread at 1."""

    mean: torch.Tensor
    spread: torch.Tensor

    def __init__(self, x: torch.Tensor) -> None:
        super().__init__()
        spread, mean = torch.std_mean(x.reshape(len(x), -1).float(), 0, correction=0)
        self.register_buffer("mean", mean)
        self.register_buffer("spread", spread.where(spread > 0, 1.0))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (x.reshape(x.shape[0], -1).float() - self.mean) / self.spread


def random_features(x: torch.Tensor, count: int = 1024) -> nn.Module:
    """One wide, random layer, which stands for a smooth kernel (Cho and Saul, 2009)."""
    layer = nn.Linear(columns := x[0].numel(), count)
    nn.init.normal_(layer.weight, std=columns**-0.5)
    nn.init.normal_(layer.bias)
    return nn.Sequential(Standardised(x), layer, nn.ReLU()).requires_grad_(False)


class Patches(nn.Module):
    """Filters that k-means finds among whitened patches, pooled over a coarse grid (Coates, Lee and Ng, 2011)."""

    filters: torch.Tensor
    down: torch.Tensor
    across: torch.Tensor

    def __init__(self, x: torch.Tensor, images: Images) -> None:
        super().__init__()
        self._images, shape = images, images.channels_first(x[:1]).shape
        self._shrink = min(math.ceil(max(shape[2:]) / _LARGEST_SIDE), min(shape[2:]))
        sample = self._small(x[torch.randperm(len(x))[:500]])
        side, count = 5 if min(sample.shape[2:]) > 16 else 3, 32 if shape[1] == 1 else 96
        self.register_buffer("filters", _filters(sample, side, count) / (sample.std().nan_to_num() + 1e-12))
        self.register_buffer("down", _pooling(sample.shape[2]))
        self.register_buffer("across", _pooling(sample.shape[3]))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        found = (F.conv2d(self._small(x), self.filters, padding=self.filters.shape[-1] // 2) - 0.15).relu_()
        return ((found @ self.across).transpose(2, 3) @ self.down).flatten(1).sqrt()

    def _small(self, x: torch.Tensor) -> torch.Tensor:
        images = self._images.channels_first(x)
        return F.avg_pool2d(images, self._shrink) if self._shrink > 1 else images


def _filters(images: torch.Tensor, side: int, count: int) -> torch.Tensor:
    patches = F.unfold(images, side, padding=side // 2).transpose(1, 2).flatten(0, 1)
    patches = patches[torch.randint(len(patches), (_PATCHES,))]
    patches = patches - patches.mean(1, keepdim=True)
    patches = patches[patches.norm(dim=1) >= patches.norm(dim=1).mean() / 2]
    variances, axes = torch.linalg.eigh(patches.T @ patches / len(patches))
    whitening = axes * (variances + 0.1 * variances.mean() + 1e-20).rsqrt() @ axes.T
    points = F.normalize(patches @ whitening)
    centres = points[torch.randint(len(points), (count,))]
    for _ in range(5):
        centres = F.normalize(centres.index_add(0, (points @ centres.T).argmax(1), points))
    filters = centres @ whitening
    return F.normalize(filters - filters.mean(1, keepdim=True)).view(count, -1, side, side)


def _pooling(size: int) -> torch.Tensor:
    """[size, cells]: Gaussian windows that overlap."""
    cells = min(6, max(1, size // 2))
    centres = (torch.arange(cells) + 0.5) * size / cells - 0.5
    return (-2 * ((torch.arange(size)[:, None] - centres) * cells / size) ** 2).softmax(0)
