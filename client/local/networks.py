"""Built-in networks, and reading a network's inner layer."""

from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from ...protos.errors import InvalidArgument
from .features import Standardised
from .images import Images

STUDENTS = ("auto", "cnn", "wide-cnn", "mlp")


class Pixels(nn.Module):
    """Images with their channels first, and at a standard scale."""

    def __init__(self, x: torch.Tensor, images: Images) -> None:
        super().__init__()
        spread, mean = torch.std_mean(x[:1000].float(), correction=0)
        self._images, self._mean, self._spread = images, float(mean), float(spread) or 1.0

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self._images.channels_first(x) - self._mean) / self._spread


def built_in(name: str, x: torch.Tensor, images: Images | None, classes: int) -> nn.Module:
    """A small classifier for rows like `x`. Each has a layer called `middle`."""
    if name not in STUDENTS:
        raise InvalidArgument(f"there is no built-in network {name!r}; there are {', '.join(STUDENTS)}")
    if name == "mlp" or (name == "auto" and not images):
        layers: dict[str, nn.Module] = {"input": Standardised(x)}
        layers |= {"middle": _dense(x[0].numel(), 128), "last": _dense(128, 64), "head": nn.Linear(64, classes)}
        return nn.Sequential(OrderedDict(layers))
    if not images:
        raise InvalidArgument(f"{name} is for images, and rows of shape {list(x.shape[1:])} are none; use mlp")
    _, channels, height, width = images.channels_first(x[:1]).shape
    size, side = 32 if name == "wide-cnn" or (name == "auto" and channels > 1) else 16, min(height, width)
    first = [_convolution(channels, size, 5, 2) if side > 16 else _convolution(channels, size, 3, 1)]
    first += [_convolution(size, size, 3, 2) for halvings in range(8) if side >> halvings > 40]
    layers = {"input": Pixels(x, images), "first": nn.Sequential(*first), "middle": _convolution(size, 2 * size, 3, 2)}
    last = [_convolution(2 * size, 2 * size, 3, 1), nn.MaxPool2d(2, ceil_mode=True)]
    last += [_convolution(2 * size, 2 * size, 3, 1)] if size > 16 else []
    network = nn.Sequential(OrderedDict(layers | {"last": nn.Sequential(*last, nn.Flatten())})).eval()
    network.add_module("head", nn.Linear(network(x[:1]).shape[1], classes))
    return network.to(memory_format=torch.channels_last)


class Tapped(nn.Module):
    """Gives a module's output and that of its inner `layer`; or with `alone`, only the layer's."""

    def __init__(self, module: nn.Module, layer: str, alone: bool = False) -> None:
        super().__init__()
        known = [name for name, _ in module.named_modules() if name]
        if layer not in known:
            others = f"there are {', '.join(known[:40])}" if known else "a linear model has no inner layer, so use mlp"
            raise InvalidArgument(f"there is no layer {layer!r} to take hints at; {others}")
        self.module, self._layer, self._alone = module, layer, alone

    def forward(self, x: torch.Tensor) -> Any:
        found: list[torch.Tensor] = []
        # A copy, since the next layer may work in place.
        layer = self.module.get_submodule(self._layer)
        with layer.register_forward_hook(lambda _, __, output: found.append(output.clone())):
            logits = self.module(x)
        if not found:
            raise InvalidArgument(f"the layer {self._layer!r} is never called, so it has no hints")
        return found[-1] if self._alone else (logits, found[-1])


def middle_layer(module: nn.Module) -> str:
    """The layer called `middle`, or else the middle one of those that have weights."""
    if hasattr(module, "middle"):
        return "middle"
    weighted = [name for name, layer in module.named_modules() if name and list(layer.parameters(recurse=False))]
    if len(weighted) < 2:
        raise InvalidArgument("the student has no inner layer to learn hints at")
    return str(weighted[(len(weighted) - 1) // 2])


def _dense(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, outputs), nn.ReLU())


def _convolution(inputs: int, outputs: int, side: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))
