"""ONNX's Resize, which is linear: along each axis, an output value is a weighted sum of a few input values."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .change import pick


class _Sampling(NamedTuple):
    """The attributes that say which input values an output value reads."""

    mode: str = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    nearest_mode: str = "round_prefer_floor"
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0


def resize(
    x: torch.Tensor,
    *,
    scales: Sequence[float] = (),
    sizes: Sequence[int] = (),
    axes: Sequence[int] | None = None,
    antialias: int = 0,
    keep_aspect_ratio_policy: str = "stretch",
    roi: Any = None,  # only cropping reads this and the next
    extrapolation_value: float = 0.0,
    **sampling: Any,
) -> torch.Tensor:
    if antialias or keep_aspect_ratio_policy != "stretch":
        raise NotImplementedError("a Resize that antialiases, or keeps its aspect ratio")
    for place, axis in enumerate(axes or range(x.ndim)):
        old = x.shape[axis]
        # ONNX Runtime works these out in float32, which decides where the nearest value is a tie.
        scale = np.float32(sizes[place]) / np.float32(old) if sizes else np.float32(scales[place])
        new = sizes[place] if sizes else int(scale * np.float32(old))
        if scale != 1:
            places, weights = _taps(old, new, scale, _Sampling(**sampling), x.device)
            taps = [pick(x, axis, index) for index in places]
            if len(taps) > 1:
                along = weights.view(len(taps), new, *[1] * (x.ndim - 1 - axis % x.ndim))
                taps = [tap * weight for tap, weight in zip(taps, along, strict=True)]
            x = sum(taps[1:], taps[0])
    return x


@functools.lru_cache(256)
def _taps(
    old: int, new: int, scale: np.float32, how: _Sampling, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """The places that are read, and their weights: both [taps, new]."""
    at = _coordinates(old, new, scale, how.coordinate_transformation_mode)
    if how.mode == "nearest":
        rounded = {"floor": np.floor(at), "ceil": np.ceil(at)}
        rounded |= {"round_prefer_floor": np.ceil(at - 0.5), "round_prefer_ceil": np.floor(at + 0.5)}
        places, weights = rounded[how.nearest_mode][None], np.ones((1, new))
    elif how.mode == "linear":
        places = np.floor(at) + np.arange(2)[:, None]
        weights = 1 - np.abs(places - at)
    else:
        places = np.floor(at) + np.arange(-1, 3)[:, None]
        gap, a = np.abs(places - at), how.cubic_coeff_a
        weights = np.where(gap <= 1, ((a + 2) * gap - a - 3) * gap**2 + 1, a * (((gap - 5) * gap + 8) * gap - 4))
        if how.exclude_outside:
            weights = weights * ((places >= 0) & (places < old))
            weights = weights / weights.sum(0)
    inside = torch.tensor(places.clip(0, old - 1), dtype=torch.int64)
    return inside.to(device), torch.tensor(weights, dtype=torch.float32).to(device)


def _coordinates(old: int, new: int, scale: np.float32, mode: str) -> Any:
    """Where each output value lies along the input."""
    at = np.arange(new, dtype=np.float32)
    if mode == "asymmetric":
        return at / scale
    if mode == "align_corners":
        return at * np.float32(old - 1) / np.float32(max(1, new - 1))
    if mode == "pytorch_half_pixel" and new == 1:
        return at
    if mode in ("half_pixel", "pytorch_half_pixel"):
        return (at + 0.5) / scale - 0.5
    raise NotImplementedError(f"a Resize with the coordinates {mode}")
