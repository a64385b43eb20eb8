"""Ordinary classifiers, trained by backpropagation on clean rows, for a benchmark to hide behind an oracle."""

import torch
from torch import nn

from ..client.local.fitting import backpropagate


def small_cnn(channels: int, side: int, classes: int) -> nn.Module:
    """Two convolutions, each with a max-pool, and two dense layers: 215,000 weights for 28 × 28 grey images."""
    layers = [nn.Conv2d(channels, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3, padding=1)]
    dense = [nn.Flatten(), nn.Linear(32 * (side // 4) ** 2, 128), nn.ReLU(), nn.Linear(128, classes)]
    return nn.Sequential(*layers, nn.ReLU(), nn.MaxPool2d(2), *dense)


def fitted(net: nn.Module, x: torch.Tensor, y: torch.Tensor, steps: int, rate: float = 5e-3) -> nn.Module:
    """Adam on batches of 128, drawn from torch's own generator."""
    optimiser = torch.optim.Adam(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, total_steps=steps)

    def update(step: int) -> None:
        optimiser.step()
        schedule.step()

    backpropagate(net, ((x[rows], y[rows]) for rows in torch.randint(len(x), (steps, 128))), update)
    return net.eval()
