"""Denoisers as the model sees them: from noisy rows in its own layout and units, to clean ones."""

import copy
import math

import torch
from torch import nn

from ..client.data import image_layout
from ..client.data.images import channels_first, laid_out
from ..core.description import Input
from ..protos.errors import InvalidArgument
from .networks import Dense, DnCNN, UNet

DENOISERS = ("auto", "unet", "dncnn", "dense")
# The U-Net's first width, for images of up to so many values.
_WIDTHS = ((1024, 24), (1 << 14, 64), (math.inf, 32))


def layout_of(rows: torch.Tensor) -> str | None:
    """chw, hwc or hw for images, of any number of channels; otherwise None."""
    layout = image_layout(Input("", "float32", tuple(rows.shape[1:])))
    return layout or (None if rows.ndim != 4 else "chw" if rows.shape[1] <= rows.shape[3] else "hwc")


class Frame(nn.Module):
    """Between the model's rows, and centred rows in which an image is [channels, height, width]."""

    mean: torch.Tensor

    def __init__(self, sample: torch.Tensor) -> None:
        super().__init__()
        self.layout = layout_of(sample)
        arranged = channels_first(sample, self.layout)
        self.register_buffer("mean", arranged.mean((0, 2, 3) if self.layout else 0, keepdim=True))
        self.spread = float((arranged - self.mean).square().mean().sqrt()) or 1.0

    def inward(self, x: torch.Tensor) -> torch.Tensor:
        return channels_first(x, self.layout) - self.mean

    def outward(self, x: torch.Tensor) -> torch.Tensor:
        return laid_out(x + self.mean, self.layout)


class Denoiser(nn.Module):
    """The best linear shrinking toward the mean, corrected by a network (as in Karras et al. 2022).

    The network's input and target then have unit variance, so one step size suits any units and any σ.
    """

    def __init__(self, network: DnCNN | UNet | Dense, frame: Frame, sigma: float) -> None:
        super().__init__()
        self.network, self.frame = network, frame
        self._noisy = math.hypot(frame.spread, sigma)
        self._kept, self._left = frame.spread**2 / self._noisy, sigma * frame.spread / self._noisy

    @property
    def features(self) -> int:
        """How many values sum up a row; 0 for a network that sees only patches."""
        return 0 if isinstance(self.network, DnCNN) else self.network.features

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.frame.inward(x) / self._noisy
        return self.frame.outward(self._kept * x + self._left * self.network(x))

    def with_features(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        assert not isinstance(self.network, DnCNN)
        x = self.frame.inward(x) / self._noisy
        correction, features = self.network.with_features(x)
        return self.frame.outward(self._kept * x + self._left * correction), features


def built(denoiser: str | nn.Module, frame: Frame, sample: torch.Tensor, sigma: float) -> nn.Module:
    """A built-in denoiser by its name, or a copy of the caller's."""
    if isinstance(denoiser, nn.Module):
        return copy.deepcopy(denoiser).cpu()
    if denoiser not in DENOISERS:
        raise InvalidArgument(f"there is no denoiser {denoiser!r}; choose {', '.join(DENOISERS)}, or give a module")
    if denoiser == "dense" or (denoiser == "auto" and not frame.layout):
        return Denoiser(Dense(sample[0].numel()), frame, sigma)
    if not frame.layout:
        raise InvalidArgument(f"rows of shape {list(sample.shape[1:])} are not images; use the denoiser dense")
    channels, *sides = frame.inward(sample).shape[1:]
    network = DnCNN(channels) if denoiser == "dncnn" else UNet(channels, max(sides), width_for(sample))
    return Denoiser(network, frame, sigma)


def width_for(sample: torch.Tensor) -> int:
    return next(width for values, width in _WIDTHS if sample[0].numel() <= values)
