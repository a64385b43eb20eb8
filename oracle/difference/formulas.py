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
_TINY = 1e-30


def relu(x: Tensor, d: Tensor, mu: Tensor) -> Tensor:
    """A value that is off must first make up its way to the kink. One that is on can fall only as far as the kink."""
    height = x * (1 / mu)
    return d.sub_((-height).relu_()).clamp_min_(height.relu_().neg_())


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
    if not axes:  # which torch would take for all of them
        return d
    return ((x - x.amax(list(axes), True)) * (1 / mu) + d).amax(list(axes), keep)


def square(x: Tensor, d: Tensor, mu: Tensor) -> Tensor:
    return torch.addcmul(2 * x, d, mu).mul_(d)


def exp(x: Tensor, d: Tensor, mu: Tensor) -> Tensor:
    return _expm1(d.mul_(mu)).mul_(x.exp() / mu)


def away_from_zero(x: Tensor, d: Tensor, mu: Tensor, least: float) -> Tensor:
    """The probed value, or NaN where it is under `least` of the base's size or starts from 0.

    What is left there may be only the rounding of d, which a root, a logarithm or a division would magnify.
    """
    probed = torch.addcmul(x, d, mu)
    is_rounding = (probed.abs() < least * x.abs()) | ((x == 0) & (d != 0))
    return torch.where(is_rounding, torch.nan, probed)


def sqrt(x: Tensor, d: Tensor, mu: Tensor, probed: Tensor) -> Tensor:
    return d / (probed.sqrt() + x.sqrt()).clamp_min(_TINY)


def log(x: Tensor, d: Tensor, mu: Tensor, probed: Tensor) -> Tensor:
    ratio = mu * d / x
    return torch.where(ratio.abs() < 0.5, ratio.log1p(), (probed / x).log()) / mu


def reciprocal(x: Tensor, d: Tensor, mu: Tensor, probed: Tensor) -> Tensor:
    return -(d / x) / probed


def sigmoid(x: Tensor, d: Tensor, mu: Tensor) -> Tensor:
    """For a ≥ b, σ(a) − σ(b) = σ(a) · σ(−b) · (1 − exp(b − a)), in which nothing overflows."""
    step = d.mul_(mu)
    upper, lower = step.relu().add_(x), step.clamp_max(0).add_(x)
    return _expm1(step.abs().neg_()).mul_(upper.sigmoid_()).mul_(lower.neg_().sigmoid_()).mul_(step.sign_()).div_(-mu)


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
    """Compiled for a CPU, torch's own expm1 is exp − 1. So a short step takes a series, which is exact to float32."""
    if not torch.compiler.is_compiling():
        return step.expm1_()
    series = 1 + step * (1 / 2 + step * (1 / 6 + step * (1 / 24 + step * (1 / 120 + step * (1 / 720)))))
    return torch.where(step.abs() < 0.25, step * series, step.exp() - 1)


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
