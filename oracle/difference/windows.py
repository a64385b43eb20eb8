"""The geometry that convolutions and pools share."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

_CONVOLUTIONS = {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}
_TRANSPOSED = {3: F.conv_transpose1d, 4: F.conv_transpose2d, 5: F.conv_transpose3d}


class Windows(NamedTuple):
    """For each spatial axis. `overhang` is the padding beyond `after` that `ceil_mode` needs."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]
    overhang: tuple[int, ...]
    counts: tuple[int, ...]

    def padded(self, x: torch.Tensor, value: float = 0.0) -> torch.Tensor:
        ends = [(self.before[axis], self.after[axis] + self.overhang[axis]) for axis in range(len(self.kernel))]
        pads = [amount for pair in reversed(ends) for amount in pair]
        return F.pad(x, pads, value=value) if any(pads) else x

    def taps(self, x: torch.Tensor, padding: float = 0.0) -> list[torch.Tensor]:
        """For each place in the kernel, the values that it meets: views of the shape of the output."""
        x = self.padded(x, padding)
        along = [
            [slice(tap * dilation, tap * dilation + (count - 1) * stride + 1, stride) for tap in range(size)]
            for size, stride, dilation, count in zip(
                self.kernel, self.strides, self.dilations, self.counts, strict=True
            )
        ]
        return [x[(slice(None),) * (x.ndim - len(along)) + slices] for slices in itertools.product(*along)]


def windows(sizes: Sequence[int], kernel: Sequence[int], attrs: Mapping[str, Any], *, pool: bool = False) -> Windows:
    """Resolve the ONNX attributes of a Conv or a `pool`, for an input with these spatial sizes."""
    rank = len(sizes)
    strides, dilations = attrs.get("strides", (1,) * rank), attrs.get("dilations", (1,) * rank)
    mode = attrs.get("auto_pad", "NOTSET")
    pads = attrs.get("pads", (0,) * 2 * rank) if mode == "NOTSET" else (0,) * 2 * rank
    axes = []
    for axis, size in enumerate(sizes):
        stride, span = strides[axis], (kernel[axis] - 1) * dilations[axis] + 1
        before, after = pads[axis], pads[rank + axis]
        if mode.startswith("SAME"):
            # ONNX Runtime pads a pool as if it had no dilation, and crops where its stride exceeds its kernel.
            covered = (math.ceil(size / stride) - 1) * stride - size
            total = covered + kernel[axis] if pool else max(0, covered + span)
            before = math.trunc((total + (mode == "SAME_LOWER")) / 2)
            after = total - before
        room = size + before + after - span
        count = room // stride + 1
        # A last, partial window counts only if it starts inside the input or its leading padding.
        if attrs.get("ceil_mode", 0) and room % stride and count * stride < size + before:
            count += 1
        axes.append((kernel[axis], stride, dilations[axis], before, after, max(0, (count - 1) * stride - room), count))
    return Windows(*(tuple(column) for column in zip(*axes, strict=True)))


def channels_last(x: torch.Tensor) -> torch.Tensor:
    """The layout in which convolutions are fastest. Unlike `memory_format`, this works under vmap."""
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def convolve(x: torch.Tensor, weight: torch.Tensor, **attrs: Any) -> torch.Tensor:
    geometry = windows(x.shape[2:], weight.shape[2:], attrs)
    even = geometry.before == geometry.after
    x, padding = (x, geometry.before) if even else (geometry.padded(x), (0,) * len(geometry.before))
    settings = geometry.strides, padding, geometry.dilations, attrs.get("group", 1)
    return _CONVOLUTIONS[x.ndim](channels_last(x), channels_last(weight), None, *settings)


def convolve_transposed(x: torch.Tensor, weight: torch.Tensor, **attrs: Any) -> torch.Tensor:
    rank = x.ndim - 2
    if "output_shape" in attrs or attrs.get("auto_pad", "NOTSET").startswith("SAME"):
        raise NotImplementedError("a ConvTranspose that works out its own padding")
    strides, dilations = attrs.get("strides", (1,) * rank), attrs.get("dilations", (1,) * rank)
    pads, extra = attrs.get("pads", (0,) * 2 * rank), attrs.get("output_padding", (0,) * rank)
    whole = _TRANSPOSED[x.ndim](channels_last(x), weight, None, strides, 0, 0, attrs.get("group", 1), dilations)
    ends = [amount for axis in reversed(range(rank)) for amount in (-pads[axis], extra[axis] - pads[rank + axis])]
    return F.pad(whole, ends) if any(ends) else whole


def pool_windows(x: torch.Tensor, attrs: Mapping[str, Any]) -> Windows:
    return windows(x.shape[2:], attrs["kernel_shape"], attrs, pool=True)


def max_pool(x: torch.Tensor, **attrs: Any) -> torch.Tensor:
    return greatest(pool_windows(x, attrs).taps(x, -math.inf))


def average_pool(x: torch.Tensor, **attrs: Any) -> torch.Tensor:
    geometry = pool_windows(x, attrs)
    counted, rest = torch.ones(x.shape[2:], dtype=x.dtype, device=x.device), geometry
    if attrs.get("count_include_pad", 0):
        none = (0,) * counted.ndim
        counted, rest = (
            geometry._replace(overhang=none).padded(counted, 1.0),
            geometry._replace(before=none, after=none),
        )
    taps, counts = geometry.taps(x), rest.taps(counted)
    return sum(taps[1:], taps[0]) / sum(counts[1:], counts[0])


def greatest(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    result = tensors[0]
    for tensor in tensors[1:]:
        result = torch.maximum(result, tensor)
    return result
