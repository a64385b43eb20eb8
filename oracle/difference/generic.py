"""The rules for operators that have no formula: run the operator twice in float64, and subtract.

The probed operands are rebuilt as x + μD from a rounded D, so they miss an exact zero or tie. A smooth operator does
not mind. For any other, the checked rule moves them a little either way, and reports a probe whose result then jumps.
"""

from collections.abc import Sequence
from typing import Any

import torch

from .change import Site
from .operators import out_of_range

Tensor = torch.Tensor

# How far a rebuilt value may be off, relative to the values that it came from: about eight float32 roundings.
_ROUNDING = 1e-6
# The share of a change that this may alter.
_HARMLESS = 1e-4
# After a larger jump, as a moving mask makes, what the value jumped to is lost in the rounding of D.
_LARGEST_JUMP = 1e3


def smooth(site: Site, xs: Sequence[Tensor], ds: Sequence[Any]) -> Tensor:
    bases, probed = _operands(site, xs, ds)
    return _change(site, site.f(*bases), site.f(*probed))


def checked(site: Site, xs: Sequence[Tensor], ds: Sequence[Any]) -> Tensor:
    bases, probed = _operands(site, xs, ds)
    before, after = site.f(*bases), site.f(*probed)
    # Operands move by unlike amounts, so that a tie between two of them comes apart.
    slack = [_slack(x, d, site.mu, 1 + 2 * number) for number, (x, d) in enumerate(zip(bases, ds, strict=True))]
    above, below = (
        site.f(*(x if gap is None else x + sign * gap for x, gap in zip(probed, slack, strict=True)))
        for sign in (1, -1)
    )
    if after.is_floating_point():
        change = (after - before).nan_to_num(0)
        bend = (above + below - 2 * after).where(after.isfinite(), 0)
        site.inexact.append(~(bend.norm() <= _HARMLESS * change.norm() + 1e-12 * after.nan_to_num(0, 0, 0).norm()))
    else:
        site.inexact.append(((above != after) | (below != after)).any())
    # A NaN marks a change that an earlier rule could not give, and many of these operators would swallow it.
    site.inexact.extend(d.isnan().any() for d in ds if d is not None and d.is_floating_point())
    return _change(site, before, after)


def where(site: Site, xs: Sequence[Tensor], ds: Sequence[Any]) -> Tensor:
    """For a condition that moves. A NaN counts only if it is chosen."""
    bases, probed = _operands(site, xs, ds)
    before, after = site.f(*bases), site.f(*probed)
    if after.is_floating_point():
        site.inexact.append(((probed[0] != bases[0]) & ~((after - before).abs() < _LARGEST_JUMP)).any())
        # A masked value stays infinite, which is no change.
        return _change(site, before, after).where(after != before, 0)
    return after


def arg_max(site: Site, xs: Sequence[Tensor], ds: Sequence[Any]) -> Tensor:
    """The winner must stay so when it loses all that it may be off by, and the others gain as much."""
    (base,), (probed,) = _operands(site, xs, ds)
    axis, winner = site.attrs.get("axis", 0), site.f(probed)
    if (slack := _slack(base, ds[0], site.mu)) is not None:
        first = probed.argmax(axis, True)
        against = (probed + slack).scatter(axis, first, (probed - slack).gather(axis, first))
        site.inexact.append((site.f(against) != winner).any() | ds[0].isnan().any())
    return winner


def lookup(op: str, site: Site, xs: Sequence[Tensor], ds: Sequence[Any]) -> Tensor:
    """For indices that move."""
    bases, probed = _operands(site, xs, ds)
    site.inexact.append(out_of_range(op, probed, site.attrs))
    return _change(site, site.f(*bases), site.f(*probed))


def _operands(site: Site, xs: Sequence[Tensor], ds: Sequence[Any]) -> tuple[list[Tensor], list[Tensor]]:
    """The base operands and the probed ones, with floats in float64."""
    mu = site.mu.double()
    bases = [x.double() if x.is_floating_point() else x for x in xs]
    pairs = zip(bases, ds, strict=True)
    return bases, [x if d is None else x + mu * d.double() if x.is_floating_point() else d for x, d in pairs]


def _change(site: Site, before: Tensor, after: Tensor) -> Tensor:
    return ((after - before) / site.mu.double()).float() if after.is_floating_point() else after


def _slack(x: Tensor, d: Tensor | None, mu: Tensor, times: int = 1) -> Tensor | None:
    """How far each rebuilt value may be off. The change of one may be what is left of others like it."""
    if d is None or not d.is_floating_point() or not d.numel():
        return None
    step = (mu * d).abs().nan_to_num(0, 0)
    return (d != 0) * (x.abs().nan_to_num(0, 0) + step.amax(-1, keepdim=True)) * (times * _ROUNDING)
