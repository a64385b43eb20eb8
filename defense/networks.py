"""The built-in networks. Images are [rows, channels, height, width], of any size, and of about unit variance."""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import nn

_SMALLEST_SIDE, _WIDEST = 4, 256


def _layer(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(True))


def _zeroed(layer: nn.Conv2d | nn.Linear) -> nn.Module:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def _enlarged(x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Four channels to a square of four pixels, cut to size where a side was odd."""
    return F.pixel_shuffle(x, 2)[..., : like.shape[-2], : like.shape[-1]]


class DnCNN(nn.Module):
    """A plain stack of convolutions at full size (Zhang et al. 2017)."""

    def __init__(self, channels: int, depth: int = 17, width: int = 64) -> None:
        super().__init__()
        first = nn.Conv2d(channels, width, 3, padding=1), nn.ReLU(True)
        last = _zeroed(nn.Conv2d(width, channels, 3, padding=1))
        self.layers = nn.Sequential(*first, *(_layer(width, width) for _ in range(depth - 2)), last)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = self.layers(x)
        return y


class UNet(nn.Module):
    """It works from half the size down to about 4 pixels a side, and doubles its `width` at each level.

    `features` sum up the whole image. They feed back into the way up, so that every pixel knows what it belongs to.
    """

    def __init__(self, channels: int, side: int, width: int) -> None:
        super().__init__()
        levels = max(2, math.ceil(math.log2(side / _SMALLEST_SIDE)))
        widths = [min(width << level, max(width, _WIDEST)) for level in range(levels)]
        pairs = list(itertools.pairwise(widths))
        self.features = widths[-1]
        self.down = nn.ModuleList(nn.Sequential(_layer(a, b, 2), _layer(b, b)) for a, b in [(channels, width), *pairs])
        self.context = nn.Linear(self.features, self.features)
        self.lift = nn.ModuleList(nn.Conv2d(b, 4 * a, 1) for a, b in reversed(pairs))
        self.up = nn.ModuleList(_layer(a, a) for a, _ in reversed(pairs))
        self.out = _zeroed(nn.Conv2d(width, 4 * channels, 3, padding=1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.with_features(x)[0]

    def with_features(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        levels = [x.contiguous(memory_format=torch.channels_last)]
        for block in self.down:
            levels.append(block(levels[-1]))
        features = levels[-1].mean((2, 3))
        y = levels.pop() + self.context(features)[..., None, None]
        for lift, block in zip(self.lift, self.up, strict=True):
            y = block(_enlarged(lift(y), levels[-1]) + levels.pop())
        return _enlarged(self.out(y), x), features


class Dense(nn.Module):
    """For rows that are no image."""

    def __init__(self, size: int, width: int = _WIDEST) -> None:
        super().__init__()
        self.features = width
        self.hidden = nn.Sequential(nn.Flatten(), nn.Linear(size, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU())
        self.out = _zeroed(nn.Linear(width, size))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.with_features(x)[0]

    def with_features(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        features = self.hidden(x)
        return self.out(features).view_as(x), features


class Autoencoder(nn.Module):
    """To a code of about `code` values, laid over a grid of at most 4 × 4, and back to an image."""

    def __init__(self, like: torch.Tensor, code: int, width: int) -> None:
        """`like` is a batch of the images."""
        super().__init__()
        channels, *self._size = like.shape[1:]
        levels = max(1, math.ceil(math.log2(max(self._size) / _SMALLEST_SIDE)))
        depth = max(1, code // math.prod(math.ceil(side / 2**levels) for side in self._size))
        widths = [channels, *(min(width << level, _WIDEST) for level in range(levels))]
        pairs = list(itertools.pairwise(widths))
        self.encode = nn.Sequential(*(_layer(a, b, 2) for a, b in pairs), nn.Conv2d(widths[-1], depth, 1))
        up = [(nn.ReLU(True), nn.ConvTranspose2d(b, a, 4, 2, 1)) for a, b in reversed(pairs)]
        self.decoder = nn.Sequential(nn.Conv2d(depth, widths[-1], 1), *itertools.chain(*up))

    def decode(self, code: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = self.decoder(code)
        return y[..., : self._size[0], : self._size[1]]
