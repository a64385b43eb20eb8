"""Exact differences of nonlinear functions: each gives (f(x + μd) − f(x))/μ in a form where nothing cancels.

Until they are compiled, each operation is a pass over memory. So they work out what they can from x alone, which a
stack shares; they overwrite d, which is theirs; and they avoid `where`, which takes a CPU 30 times as long as a sum.
"""

import math
from collections.abc import Sequence

import torch

from .windows import Windows, greatest

Tensor = torch.Tensor
_MASKED = 1e8
_FAR = 1e38  # for the way to a kink from an infinity, which would not cancel
_SHORT = 0.05  # half a step


def relu(x: Tensor, d: Tensor, mu: Tensor) -> Tensor:
    kink = (x * (-1 / mu)).clamp_max_(_FAR)
    return d.clamp_min_(kink).sub_(kink.relu_())


def leaky_relu(x: Tensor, d: Tensor, mu: Tensor, alpha: float = 0.01) -> Tensor:
    leak = alpha * d
    return relu(x, d, mu).mul_(1 - alpha).add_(leak)


def absolute(x: Tensor, d: Tensor, mu: Tensor) -> Tensor:
    return leaky_relu(x, d, mu, -1.0)


def clip(x: Tensor, d: Tensor, mu: Tensor, low: float, high: float) -> Tensor:
    least, most = (low - x).mul_(1 / mu).clamp_max_(_FAR), (high - x).mul_(1 / mu).clamp_min_(-_FAR)
    return d.clamp_min_(least).clamp_max_(most).sub_(least.relu_().clamp_max_(most))


def maximum(xs: Sequence[Tensor], ds: Sequence[Tensor], mu: Tensor) -> Tensor:
    """Each candidate starts from its gap to the winner."""
    best, scale = greatest(xs), 1 / mu
    return greatest([d + (x - best).mul_(scale) for x, d in zip(xs, ds, strict=True)])


def max_pool(x: Tensor, d: Tensor, mu: Tensor, geometry: Windows) -> Tensor:
    return maximum(geometry.taps(x, -math.inf), geometry.taps(d), mu)


def reduce_max(x: Tensor, d: Tensor, mu: Tensor, axes: Sequence[int], keep: bool) -> Tensor:
    return ((x - x.amax(list(axes), True)) * (1 / mu) + d).amax(list(axes), keep)


def sigmoid(x: Tensor, d: Tensor, mu: Tensor) -> Tensor:
    """σ(a) − σ(b) = tanh((a − b)/2) · (σ(a)σ(−b) + σ(−a)σ(b)), in which nothing overflows."""
    step = d.mul_(mu)
    probed = step + x
    both = probed.sigmoid().mul_((-x).sigmoid()).add_(probed.neg_().sigmoid_().mul_(x.sigmoid()))
    return step.mul_(0.5).tanh_().mul_(both).mul_(1 / mu)


def tanh(x: Tensor, d: Tensor, mu: Tensor) -> Tensor:
    return sigmoid(2 * x, d.mul_(2), mu).mul_(2)


def erf(x: Tensor, d: Tensor, mu: Tensor) -> Tensor:
    """A long step is subtracted. For a short one, this series about the midpoint is exact to float32."""
    half = d.mul_(mu / 2)
    middle = half + x
    long = (middle + half).erf_().sub_(x.erf())
    half = half.clamp_min_(-_SHORT).clamp_max_(_SHORT)
    s, m = half * half, middle.mul_(middle).clamp_max_(60)
    series = (m * (2 / 3)).sub_(1 / 3).mul_(s).mul_(half).add_(half)
    short = series.mul_((math.log(4 / math.sqrt(math.pi)) - m).exp_())
    # From 1 to 0 over the steps where both are exact.
    is_short = s.mul_(-2 / _SHORT**2).add_(1.5).clamp_min_(0).clamp_max_(1)
    return torch.lerp(long, short, is_short).mul_(1 / mu)


def _expm1(step: Tensor) -> Tensor:
    """For a step of at most 1. Compiled for a CPU, torch's own expm1 is exp − 1."""
    if not torch.compiler.is_compiling():
        return step.expm1_()
    half = (step / 2).tanh()
    return 2 * half / (1 - half)


def _softmax_terms(x: Tensor, d: Tensor, mu: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor]:
    """p, the steps μd less their mean under p, and p·expm1 of those. So centred, the terms sum to 0 or more."""
    log_p = x.log_softmax(axis)
    p = log_p.exp()
    # In the model's own arithmetic, a row whose scores all had a huge mask added has lost whatever a probe does.
    step = d.mul_((x.amax(axis, True) > -_MASKED) * mu)
    step = step.sub_((step * p).sum(axis, True))
    # The part of a step beyond 1 is taken in logarithms: p may have underflowed.
    beyond = (step + log_p).exp_().sub_(p, alpha=math.e).clamp_min_(0)
    return p, step, _expm1(step.clamp_max(1)).mul_(p).add_(beyond)


def softmax(x: Tensor, d: Tensor, mu: Tensor, axis: int) -> Tensor:
    p, _, terms = _softmax_terms(x, d, mu, axis)
    total = terms.sum(axis, True)
    return torch.addcmul(terms, p, -total).mul_(1 / ((1 + total) * mu))


def log_softmax(x: Tensor, d: Tensor, mu: Tensor, axis: int) -> Tensor:
    _, step, terms = _softmax_terms(x, d, mu, axis)
    return (step - terms.sum(axis, True).log1p()) / mu


def average(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Over a batch of images, compiled code is faster if it goes along each line first, in the order of memory."""
    return (x.mean(axes[-1], True) if len(axes) > 2 and torch.compiler.is_compiling() else x).mean(axes, True)


def standardize(z: Tensor, spread: Tensor, d: Tensor, mu: Tensor, axes: tuple[int, ...], epsilon: float) -> Tensor:
    """z = (x − mean)/spread, where each probe has its own mean and spread over the axes."""
    d_mean = average(d, axes)
    d_variance = 2 * spread * average(torch.addcmul(z, d, mu / (2 * spread)).mul_(d), axes) - mu * d_mean.square()
    probed_spread = (spread.square() + mu * d_variance).clamp(min=epsilon).sqrt()
    terms = -d_mean, -d_variance / (spread + probed_spread), 1 / probed_spread
    # Stacked, the compiler works these out once, and not for each value. Flat, they are not interleaved in memory.
    shift, slope, gain = torch.stack([term.flatten() for term in terms]).view(3, *spread.shape).unbind()
    return torch.addcmul(d, z, slope).add_(shift).mul_(gain)
