"""The table of difference rules. A rule is written for one probe; vmap stacks it and the compiler fuses it."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from . import formulas, products
from .change import Change, Reads, Site, pinned_shape
from .operators import bounds, reduced_axes
from .windows import windows

Tensor = torch.Tensor
# (site, base operands, their changes or None) -> the output's change
Formula = Callable[[Site, Sequence[Tensor], Sequence[Any]], Tensor]


def _every(moving: Sequence[bool]) -> Sequence[bool]:
    return [True] * len(moving)


def _none(moving: Sequence[bool]) -> Sequence[bool]:
    return [False] * len(moving)


def _the_other(moving: Sequence[bool]) -> Sequence[bool]:
    return moving[::-1]


class Rule(NamedTuple):
    """A `fresh` rule gives a whole tensor that is new, or a spare operand's: never a view, or a tensor still in use."""

    apply: Callable[[Site], Change]
    reads: Reads = _every
    fresh: bool = False


def across(
    mixed: Callable[[Site], Collection[int]], formula: Formula, reads: Reads = _every, *, fresh: bool = False
) -> Rule:
    """A rule for an operator that mixes values along some axes only. Pins on the others survive it."""

    def apply(site: Site) -> Change:
        rank = max(x.ndim for x in site.x)
        axes = [axis % rank - rank for axis in mixed(site)]
        xs, ds, pins = site.narrowed(axes, reads)
        if len(site.shape) < rank:  # the mixed axes are gone
            pins = tuple((axis + sum(gone > axis for gone in axes), source) for axis, source in pins)
        d, shape = formula(site, xs, ds), pinned_shape(site.shape, pins)
        return Change(d if list(d.shape) == shape else d.expand(shape), pins)

    return Rule(apply, reads, fresh)


def _no_axes(site: Site) -> Collection[int]:
    return ()


def _all_axes(site: Site) -> Collection[int]:
    return range(max(x.ndim for x in site.x))


def _spatial_axes(site: Site) -> Collection[int]:
    return range(2, site.x[0].ndim)


def _reduced_axes(site: Site) -> Sequence[int]:
    return reduced_axes(site.x[0].ndim, site.attrs.get("axes"), site.attrs.get("noop_with_empty_axes", 0))


def activation(formula: Callable[..., Tensor], mixed: Callable[[Site], Collection[int]] = _no_axes) -> Rule:
    """From a formula of x, its change d, μ and the node's attributes. It may overwrite d."""
    return across(mixed, lambda site, xs, ds: formula(xs[0], site.own(ds), site.mu, **site.attrs), fresh=True)


def _zeros_for_still(xs: Sequence[Tensor], ds: Sequence[Tensor | None]) -> list[Tensor]:
    """An operand that is no float, such as a mask, chooses among values and stays as it is."""
    return [
        d if d is not None else x.new_zeros(()).expand(x.shape) if x.is_floating_point() else x
        for x, d in zip(xs, ds, strict=True)
    ]


def _linear(mixed: Callable[[Site], Collection[int]]) -> Rule:
    return across(mixed, lambda site, xs, ds: site.f(*_zeros_for_still(xs, ds)), _none)


def _signed(d: Tensor, sign: int) -> Tensor:
    return d if sign > 0 else -d


def _sum(sign: int) -> Rule:
    def formula(site: Site, xs: Sequence[Tensor], ds: Sequence[Any]) -> Tensor:
        a, b = ds
        if a is not None and b is not None and site.spare:
            return site.own(ds).add_(b, alpha=sign) if 0 in site.spare else _signed(site.own(ds, 1), sign).add_(a)
        result: Tensor = a if b is None else _signed(b, sign) if a is None else site.f(a, b)
        return result

    return across(_no_axes, formula, _none)


def _mul(site: Site, xs: Sequence[Tensor], ds: Sequence[Any]) -> Tensor:
    (a, b), (d_a, d_b) = xs, ds

    def times(operand: int, factor: Tensor) -> Tensor:
        result: Tensor = ds[operand].mul_(factor) if operand in site.spare else ds[operand] * factor
        return result

    if d_a is None or d_b is None:
        return times(0, b) if d_b is None else times(1, a)
    second = times(1, torch.addcmul(a, d_a, site.mu))
    return second.add_(times(0, b))


def _div(site: Site, xs: Sequence[Tensor], ds: Sequence[Any]) -> Tensor:
    (a, b), (d_a, d_b) = xs, _zeros_for_still(xs, ds)
    return d_a / b if ds[1] is None else (d_a - a / b * d_b) / (b + site.mu * d_b)


def _minimum(site: Site, xs: Sequence[Tensor], ds: Sequence[Any]) -> Tensor:
    return -formulas.maximum([-x for x in xs], [-d for d in _zeros_for_still(xs, ds)], site.mu)


def _max_pool(site: Site, xs: Sequence[Tensor], ds: Sequence[Any]) -> Tensor:
    return formulas.max_pool(xs[0], ds[0], site.mu, windows(xs[0].shape[2:], site.attrs["kernel_shape"], site.attrs))


def _reduce_max(site: Site, xs: Sequence[Tensor], ds: Sequence[Any]) -> Tensor:
    return formulas.reduce_max(xs[0], ds[0], site.mu, _reduced_axes(site), bool(site.attrs.get("keepdims", 1)))


def _standardize(site: Site, xs: Sequence[Tensor], ds: Sequence[Any]) -> Tensor:
    return formulas.standardize(xs[1], xs[2], site.own(ds), site.mu, **site.attrs)


def _reshape(site: Site) -> Change:
    """A pin survives where its axis does: with the same size, and as many values after it."""
    old, new = site.x[0].shape, site.shape
    places = {(new[axis], math.prod(new[axis:])): axis for axis in range(-len(new), 0)}
    moved = {pin: places.get((old[pin[0]], math.prod(old[pin[0] :]))) for pin in site.change.pins}
    kept = tuple(pin for pin, axis in moved.items() if axis is not None)
    pins = tuple((axis, pin[1]) for pin, axis in moved.items() if axis is not None)
    return Change(site.widened(site.change, old, kept).reshape(pinned_shape(new, pins)), pins)


def _transpose(site: Site) -> Change:
    rank = len(site.shape)
    order = list(site.attrs.get("perm") or reversed(range(rank)))
    pins = tuple((order.index(axis + rank) - rank, source) for axis, source in site.change.pins)
    return Change(site.f(site.change.d), pins)


def _generic(site: Site, xs: Sequence[Tensor], ds: Sequence[Any]) -> Tensor:
    """Run the operator twice in float64, which has the digits to spare for the subtraction."""
    mu = site.mu.double()
    bases = [x.double() if x.is_floating_point() else x for x in xs]
    probed = site.f(
        *(
            x if d is None else x + mu * d.double() if x.is_floating_point() else d
            for x, d in zip(bases, ds, strict=True)
        )
    )
    return ((probed - site.f(*bases)) / mu).float() if probed.is_floating_point() else probed


GENERIC = across(_all_axes, _generic)

RULES: dict[str, Rule] = {
    "Conv": Rule(products.conv, _the_other, fresh=True),
    "MatMul": Rule(products.matmul, _the_other, fresh=True),
    "Gather": Rule(products.gather, _none),
    "Add": _sum(1),
    "Sub": _sum(-1),
    "Mul": across(_no_axes, _mul, _the_other, fresh=True),
    "Div": across(_no_axes, _div),
    "Max": across(_no_axes, lambda site, xs, ds: formulas.maximum(xs, _zeros_for_still(xs, ds), site.mu)),
    "Min": across(_no_axes, _minimum),
    "Relu": activation(formulas.relu),
    "LeakyRelu": activation(formulas.leaky_relu),
    "Abs": activation(formulas.absolute),
    "Clip": activation(lambda x, d, mu, **ends: formulas.clip(x, d, mu, *bounds(**ends))),
    "Sigmoid": activation(formulas.sigmoid),
    "Tanh": activation(formulas.tanh),
    "Erf": activation(formulas.erf),
    "Softmax": activation(formulas.softmax, lambda site: [site.attrs["axis"]]),
    "LogSoftmax": activation(formulas.log_softmax, lambda site: [site.attrs["axis"]]),
    "Standardize": across(lambda site: site.attrs["axes"], _standardize, lambda _: (False, True, True), fresh=True),
    "MaxPool": across(_spatial_axes, _max_pool, fresh=True),
    "ReduceMax": across(_reduced_axes, _reduce_max),
    "AveragePool": _linear(_spatial_axes),
    "ReduceMean": _linear(_reduced_axes),
    "ReduceSum": _linear(_reduced_axes),
    "Slice": _linear(lambda site: site.attrs.get("axes") or range(len(site.attrs["starts"]))),
    **dict.fromkeys(("Neg", "Cast", "Where"), _linear(_no_axes)),
    **dict.fromkeys(("Concat", "Part", "Expand", "Tile", "Trilu", "CumSum"), _linear(_all_axes)),
    **dict.fromkeys(("GatherElements", "GatherND"), _linear(_all_axes)),
    # What is padded with does not move.
    "Pad": across(_all_axes, lambda site, xs, ds: site.f(ds[0], value=0), _none),
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), Rule(_reshape, _none)),
    "Transpose": Rule(_transpose, _none),
    # These act on each value alone, so the generic rule need only see the slice that moves.
    **dict.fromkeys(("Elu", "Selu", "Celu", "Softplus", "Softsign", "Mish"), across(_no_axes, _generic)),
    **dict.fromkeys(("Pow", "Sqrt", "Exp", "Log", "Reciprocal"), across(_no_axes, _generic)),
}


def rule_for(op: str, discrete: bool) -> Rule:
    """A node is `discrete` if its output, or an operand that moves, is no float."""
    return GENERIC if discrete else RULES.get(op, GENERIC)
