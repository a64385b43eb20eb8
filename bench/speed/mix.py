"""The standard mix: the coordinates of ResNet-20 that DeepZero's ZO-GraSP keeps at 90% sparsity."""

import time

import torch

from ..networks import ResNet

# The share of each convolution that is probed, then that of the dense layer. Norms are probed whole.
_CONVOLUTION_SHARES = (0.85, *[0.51] * 6, 0.41, *[0.215] * 5, 0.13, *[0.025] * 5)
_HEAD_SHARE = 0.76

Coordinates = dict[str, torch.Tensor]


def standard_mix(net: ResNet, generator: torch.Generator) -> Coordinates:
    shares = {f"convs.{number}.weight": share for number, share in enumerate(_CONVOLUTION_SHARES)}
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


def bandwidth_limit(net: ResNet, mix: Coordinates, rows: int, carry: torch.dtype, device: torch.device) -> float:
    """Probes a second, if each convolution after a probe's own did no more than write D once and read it once."""
    sizes = [rows * 16 * 32 * 32 * 16 // len(weight) for weight in net.convs.parameters()]
    after = {name: 0 if name.startswith("head") else sum(sizes[int(name.split(".")[1]) + 1 :]) for name in mix}
    values = sum(after[name] * len(indices) for name, indices in mix.items()) / sum(map(len, mix.values()))
    return _bytes_a_second(device) / (2 * values * carry.itemsize)


def _bytes_a_second(device: torch.device) -> float:
    """Read and written, by the best of some copies that are too large for any cache."""
    source, target = torch.ones(2, 1 << 27, device=device)
    times = []
    for _ in range(6):
        began = time.perf_counter()
        target.copy_(source)[0].item()
        times.append(time.perf_counter() - began)
    return 2 * int(source.nbytes) / min(times)
