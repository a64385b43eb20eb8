"""Networks for benchmarks and demos."""

import torch
import torch.nn.functional as F
from torch import nn


class ResNet(nn.Module):
    """The CIFAR ResNet of He et al. (2016), with shortcuts that have no weights. `depth` is 20, 32, 56, ..."""

    def __init__(self, depth: int = 20, classes: int = 10) -> None:
        super().__init__()
        widths = [3, 16, *(width for width in (16, 32, 64) for _ in range((depth - 2) // 3))]
        steps = list(zip(widths, widths[1:], strict=False))  # noqa: RUF007
        self.convs = nn.ModuleList(nn.Conv2d(a, b, 3, 2 if 3 < a < b else 1, 1, bias=False) for a, b in steps)
        self.norms = nn.ModuleList(nn.BatchNorm2d(b) for _, b in steps)
        self.head = nn.Linear(64, classes)
        for weight in self.parameters():
            if weight.ndim > 1:
                nn.init.kaiming_normal_(weight)

    @property
    def blocks(self) -> int:
        """The stem counts as one, and so does the head."""
        return len(self.convs) // 2 + 2

    def block_of(self, weight: str) -> int:
        return self.blocks - 1 if weight.startswith("head") else (int(weight.split(".")[1]) + 1) // 2

    def block(self, number: int, x: torch.Tensor) -> torch.Tensor:
        """Block n holds the convolutions 2n − 1 and 2n."""
        if number == 0:
            return self._layer(0, x).relu_()
        if number == self.blocks - 1:
            logits: torch.Tensor = self.head(x.mean((2, 3)))
            return logits
        y = self._layer(2 * number, self._layer(2 * number - 1, x).relu_())
        if y.shape[1] != x.shape[1]:
            x = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, y.shape[1] // 4, y.shape[1] // 4))
        return y.add_(x).relu_()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for number in range(self.blocks):
            x = self.block(number, x)
        return x

    def _layer(self, number: int, x: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = self.norms[number](self.convs[number](x))
        return y


def digits_cnn() -> nn.Module:
    """1,898 weights, for 8×8 grey images."""
    layers = [nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 16, 3, padding=1), nn.ReLU()]
    return nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(64, 10))


def small_cnn(blocks: int = 3) -> nn.Sequential:
    """DeepZero's small CNN for CIFAR-10: 6,670 weights with three blocks."""
    layers: list[nn.Module] = []
    for block in range(blocks):
        layers += [nn.Conv2d(18 if block else 3, 18, 3, padding=1), nn.BatchNorm2d(18), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(18, 10))
