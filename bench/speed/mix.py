"""The standard mix: the coordinates of ResNet-20 that DeepZero's ZO-GraSP keeps at 90% sparsity."""

import functools
import math
from collections.abc import Callable

import torch

from ...oracle.difference.windows import channels_last
from ...oracle.hardware import Hardware
from ..networks import ResNet

# The share of each convolution that is probed, then that of the dense layer. Norms are probed whole.
_CONVOLUTION_SHARES = (0.85, *[0.51] * 6, 0.41, *[0.215] * 5, 0.13, *[0.025] * 5)
_HEAD_SHARE = 0.76
# The convolutions alone are timed for so many evaluations.
_SAMPLED_ROWS = {"cpu": 12_800, "cuda": 1_280_000}

Coordinates = dict[str, torch.Tensor]


def standard_mix(net: ResNet, generator: torch.Generator) -> Coordinates:
    """In a deeper network, a convolution has the share of the one that is as far along in ResNet-20."""
    last = len(net.convs) - 1
    along = (math.ceil(number * (len(_CONVOLUTION_SHARES) - 1) / last) for number in range(last + 1))
    shares = {f"convs.{number}.weight": _CONVOLUTION_SHARES[place] for number, place in enumerate(along)}
    shares["head.weight"] = _HEAD_SHARE
    ordered = sorted(net.named_parameters(), key=lambda item: net.block_of(item[0]))
    return {
        n: torch.randperm(w.numel(), generator=generator)[: round(shares.get(n, 1) * w.numel())] for n, w in ordered
    }


def thinned(mix: Coordinates, count: int | None) -> Coordinates:
    """Evenly spaced probes of a mix, so that each layer keeps its share."""
    sizes = [len(indices) for indices in mix.values()]
    total = sum(sizes)
    count = min(count or total, total)
    taken = torch.zeros(total, dtype=torch.bool).index_fill(
        0, (2 * torch.arange(count) + 1) * total // (2 * count), True
    )
    return {name: mix[name][part] for name, part in zip(mix, taken.split(sizes), strict=True) if part.any()}


def convolutions_alone(
    net: ResNet, mix: Coordinates, rows: int, carry: torch.dtype, hardware: Hardware
) -> tuple[Callable[[], object], float]:
    """A run of the convolutions that some of the mix's probes need and of nothing else, and how many probes that is.

    A probe needs none in its own layer or the next, where one channel moves. The rest run in the oracle's stacks.
    """
    layers = [int(name.split(".")[1]) for name, indices in mix.items() if not name.startswith("head") for _ in indices]
    total = sum(map(len, mix.values()))
    share, runs, side = min(1.0, _SAMPLED_ROWS[hardware.device.type] / (rows * total)), [], 32
    for number, conv in enumerate(net.convs):
        assert isinstance(conv, torch.nn.Conv2d)
        stack = hardware.stack(rows * conv.out_channels * (side // conv.stride[0]) ** 2)
        x = torch.randn(stack * rows, conv.in_channels, side, side, device=hardware.device, dtype=carry)
        weight = channels_last(conv.weight.detach().to(hardware.device, carry))
        convolve = functools.partial(torch.conv2d, weight=weight, stride=conv.stride, padding=1)
        left, x = round(rows * share * sum(layer + 2 <= number for layer in layers)), channels_last(x)
        runs += [functools.partial(convolve, x[: left - done]) for done in range(0, left, len(x))]
        side //= conv.stride[0]

    def run() -> object:
        return [one()[0, 0, 0, 0].clone() for one in runs][-1].item() if runs else None

    return lambda: hardware.compute(run), share * total
