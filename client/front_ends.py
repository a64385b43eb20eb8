"""Small networks to learn in front of a model whose weights cannot be tuned.

Each starts as the identity, and takes its units from a sample of the data, so that one step size suits them all.
"""

import torch
from torch import nn


def _statistics(sample: torch.Tensor, axes: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
    spread, mean = torch.std_mean(sample.float(), axes, correction=0, keepdim=True)
    return mean[0], spread.where(spread > 0, spread.max() or 1.0)[0]


class Affine(nn.Module):
    """A gain and a shift for each value of a row: for the columns of a table."""

    mean: torch.Tensor
    spread: torch.Tensor

    def __init__(self, sample: torch.Tensor) -> None:
        super().__init__()
        for name, statistic in zip(("mean", "spread"), _statistics(sample, [0]), strict=True):
            self.register_buffer(name, statistic)
        self.log_gain, self.shift = nn.Parameter(torch.zeros_like(self.mean)), nn.Parameter(torch.zeros_like(self.mean))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (x - self.mean) * self.log_gain.exp() + self.mean + self.shift * self.spread


class Colour(nn.Module):
    """Contrast, a mixing of the channels and a shift, the same for every pixel. `layout` is chw, hwc or hw."""

    mean: torch.Tensor
    spread: torch.Tensor

    def __init__(self, sample: torch.Tensor, layout: str = "chw") -> None:
        super().__init__()
        self._layout = layout
        for name, statistic in zip(("mean", "spread"), _statistics(self._pixels(sample), [0, 1, 2]), strict=True):
            self.register_buffer(name, statistic.flatten())
        channels = len(self.mean)
        self.log_contrast = nn.Parameter(torch.zeros(1))
        self.mixing, self.shift = nn.Parameter(torch.zeros(channels, channels)), nn.Parameter(torch.zeros(channels))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        centred = self._pixels(x) - self.mean
        mixed = centred + centred @ self.mixing / len(self.mean)
        y = mixed * self.log_contrast.exp() + self.mean + self.shift * self.spread
        return y[..., 0] if self._layout == "hw" else y.movedim(-1, 1 + self._layout.index("c"))

    def _pixels(self, x: torch.Tensor) -> torch.Tensor:
        return x[..., None] if self._layout == "hw" else x.movedim(1 + self._layout.index("c"), -1)


class Prompt(nn.Module):
    """A visual prompt: one pattern that is added to every row."""

    def __init__(self, sample: torch.Tensor) -> None:
        super().__init__()
        self._unit = 0.1 * float(sample.float().std(correction=0) or 1.0)
        self.pattern = nn.Parameter(torch.zeros(sample.shape[1:]))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self._unit * self.pattern
