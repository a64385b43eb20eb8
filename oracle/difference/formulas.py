"""Exact differences of nonlinear functions: each gives (f(x + μd) − f(x))/μ in a form where nothing cancels."""

import math
from collections.abc import Sequence

import torch

from .windows import Windows, greatest

Tensor = torch.Tensor
_MASKED = 1e8


def relu(x: Tensor, d: Tensor, mu: Tensor) -> Tensor:
    margin = x * (1 / mu)
    return torch.maximum(d + margin.clamp(max=0), (-margin).clamp(max=0))


def leaky_relu(x: Tensor, d: Tensor, mu: Tensor, alpha: float = 0.01) -> Tensor:
    return alpha * d + (1 - alpha) * relu(x, d, mu)


def absolute(x: Tensor, d: Tensor, mu: Tensor) -> Tensor:
    return leaky_relu(x, d, mu, -1.0)


def clip(x: Tensor, d: Tensor, mu: Tensor, low: float, high: float) -> Tensor:
    inside, scale = x.clamp(low, high), 1 / mu
    return torch.minimum(torch.maximum(d + (x - inside) * scale, (low - inside) * scale), (high - inside) * scale)


def maximum(xs: Sequence[Tensor], ds: Sequence[Tensor], mu: Tensor) -> Tensor:
    """Each candidate starts from its gap to the winner."""
    best = greatest(xs)
    return greatest([(x - best) * (1 / mu) + d for x, d in zip(xs, ds, strict=True)])


def max_pool(x: Tensor, d: Tensor, mu: Tensor, geometry: Windows) -> Tensor:
    return maximum(geometry.taps(x, -math.inf), geometry.taps(d), mu)


def reduce_max(x: Tensor, d: Tensor, mu: Tensor, axes: Sequence[int], keep: bool) -> Tensor:
    return ((x - x.amax(list(axes), True)) * (1 / mu) + d).amax(list(axes), keep)


def sigmoid(x: Tensor, d: Tensor, mu: Tensor) -> Tensor:
    """σ(a) − σ(b) = tanh((a − b)/2) · (σ(a)σ(−b) + σ(−a)σ(b))"""
    step = mu * d
    probed = x + step
    return (step / 2).tanh() / mu * (probed.sigmoid() * (-x).sigmoid() + (-probed).sigmoid() * x.sigmoid())


def tanh(x: Tensor, d: Tensor, mu: Tensor) -> Tensor:
    return 2 * sigmoid(2 * x, 2 * d, mu)


def erf(x: Tensor, d: Tensor, mu: Tensor) -> Tensor:
    """A long step is subtracted. For a short one, this series about the midpoint is exact to float32."""
    step = mu * d
    s, m = step.square(), (x + step / 2).square().clamp(max=100)
    series = 1 + s * ((2 * m - 1) / 12 + s * ((m - 3) * m * 4 + 3) / 480)
    short = d * (2 / math.sqrt(math.pi)) * (-m).exp() * series
    return torch.where(s < 0.04, short, ((x + step).erf() - x.erf()) / mu)


def _expm1(step: Tensor) -> Tensor:
    """For a step below 1. Compiled for a CPU, torch's own expm1 is exp − 1."""
    half = (step / 2).tanh()
    return 2 * half / (1 - half)


def _unless_masked(x: Tensor, d: Tensor) -> Tensor:
    """In the model's own arithmetic, a score that had a huge mask added has lost whatever a probe does to it."""
    return torch.where(x < -_MASKED, 0, d)


def _softmax_terms(x: Tensor, d: Tensor, mu: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor]:
    """p, the steps μd less a constant, and p·expm1 of those. The constant keeps the terms from overflowing."""
    log_p = x.log_softmax(axis)
    p, step = log_p.exp(), mu * _unless_masked(x, d)
    step = step - ((log_p + step).amax(axis, True) - log_p.amax(axis, True))
    return p, step, torch.where(step < 1, p * _expm1(step), (log_p + step).exp() - p)


def softmax(x: Tensor, d: Tensor, mu: Tensor, axis: int) -> Tensor:
    p, _, terms = _softmax_terms(x, d, mu, axis)
    total = terms.sum(axis, True)
    return (terms - p * total) / ((1 + total) * mu)


def log_softmax(x: Tensor, d: Tensor, mu: Tensor, axis: int) -> Tensor:
    _, step, terms = _softmax_terms(x, d, mu, axis)
    return (step - terms.sum(axis, True).log1p()) / mu


def average(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Over a batch of images, go down each image first: that reads memory in order, and is faster."""
    return (x.mean(axes[1], True) if len(axes) > 2 else x).mean(axes, True)


def standardize(
    x: Tensor, mean: Tensor, spread: Tensor, d: Tensor, mu: Tensor, axes: tuple[int, ...], epsilon: float
) -> Tensor:
    """(x − mean)/spread, where each probe has its own mean and spread over the axes."""
    centred = x - mean
    d_mean = average(d, axes)
    d_variance = average(d * (2 * centred + mu * d), axes) - mu * d_mean.square()
    probed_spread = (spread.square() + mu * d_variance).clamp(min=epsilon).sqrt()
    # Stacked, the compiler works these out once. Otherwise it would repeat the root and the divisions for each value.
    terms = torch.stack([d_mean, d_variance / (spread * (spread + probed_spread)), 1 / probed_spread])
    shift, slope, gain = terms.unbind()
    return (d - shift - centred * slope) * gain
