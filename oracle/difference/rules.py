"""The table of difference rules. A rule is written for one probe, and is the only source of its compiled code too."""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, NamedTuple

import torch

from . import formulas, generic, products
from .change import Change, Reads, Site, as_float32, pinned_shape, widened
from .operators import LOOKUPS, OPERATORS, bounds, reduced_axes
from .windows import pool_windows

Tensor = torch.Tensor
# (site, base operands, their changes or None) -> the output's change
Formula = Callable[[Site, Sequence[Tensor], Sequence[Any]], Tensor]
# How an output value depends on the operands: on those at its own place, on a line along the attribute `axis`, or as
# their mean over the attribute `axes`.
Fusion = Literal["place", "axis", "mean"]


def _every(moving: Sequence[bool]) -> Sequence[bool]:
    return [True] * len(moving)


def _none(moving: Sequence[bool]) -> Sequence[bool]:
    return [False] * len(moving)


def _the_other(moving: Sequence[bool]) -> Sequence[bool]:
    return moving[::-1]


class Rule(NamedTuple):
    """`apply` gives the output's change, and `reads` says which base operands it needs.

    A `fresh` rule gives a whole tensor that is new, or a spare operand's: never a view, or a tensor still in use.
    One with a `fusion` can be compiled together with its neighbours. When one of the operands that it `passes` is
    alone in moving, its change is the output's too. A `fragile` rule needs more digits than 16 bits have. A `coarse`
    one loses no more by reading its base operands in 16 bits than by getting its changes so.
    """

    apply: Callable[[Site], Change]
    reads: Reads = _every
    fresh: bool = False
    fusion: Fusion | None = None
    passes: tuple[int, ...] = ()
    fragile: bool = False
    coarse: bool = False


def across(
    mixed: Callable[[Site], Collection[int]],
    formula: Formula,
    reads: Reads = _every,
    *,
    computes: bool = True,
    **properties: Any,
) -> Rule:
    """A rule for an operator that mixes values along some axes only. Pins on the others survive it.

    Its formula gets changes in float32 if it `computes`. One that only moves values gets them as they come.
    """

    def apply(site: Site) -> Change:
        rank = max(x.ndim for x in site.x)
        axes = [axis % rank - rank for axis in mixed(site)]
        xs, ds, pins = site.narrowed(axes, reads)
        if len(site.shape) < rank:  # the mixed axes are gone
            pins = tuple((axis + sum(gone > axis for gone in axes), source) for axis, source in pins)
        d = formula(site, xs, [d if d is None else as_float32(d) for d in ds] if computes else ds)
        shape = pinned_shape(site.shape, pins)
        return Change(d if list(d.shape) == shape else d.expand(shape), pins)

    return Rule(apply, reads, **properties)


def _no_axes(site: Site) -> Collection[int]:
    return ()


def _all_axes(site: Site) -> Collection[int]:
    return range(max(x.ndim for x in site.x))


def _spatial_axes(site: Site) -> Collection[int]:
    return range(2, site.x[0].ndim)


def _reduced_axes(site: Site) -> Sequence[int]:
    return reduced_axes(site.x[0].ndim, site.attrs.get("axes"), site.attrs.get("noop_with_empty_axes", 0))


def _by_place(formula: Formula, reads: Reads = _every, **properties: Any) -> Rule:
    return across(_no_axes, formula, reads, fusion="place", **properties)


def activation(formula: Callable[..., Tensor], mixed: Callable[[Site], Collection[int]] = _no_axes) -> Rule:
    """From a formula of x, its change d, μ and the node's attributes. It may overwrite d."""

    def of_site(site: Site, xs: Sequence[Tensor], ds: Sequence[Any]) -> Tensor:
        return formula(xs[0], site.own(ds), site.mu, **site.attrs)

    fusion = "place" if mixed is _no_axes else "axis" if mixed is _own_axis else None
    return across(mixed, of_site, fresh=True, fusion=fusion)


def _own_axis(site: Site) -> Collection[int]:
    return [site.attrs["axis"]]


def _away_from_zero(site: Site, x: Tensor, d: Tensor) -> Tensor:
    return formulas.away_from_zero(x, d, site.mu, 1e-3 if site.carry == torch.float32 else 1 / 16)


def _steep_at_zero(formula: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]) -> Rule:
    """From a formula of x, d, μ and the probed value."""
    return _by_place(lambda site, xs, ds: formula(xs[0], ds[0], site.mu, _away_from_zero(site, xs[0], ds[0])))


def _zeros_for_still(xs: Sequence[Tensor], ds: Sequence[Tensor | None]) -> list[Tensor]:
    """An operand that is no float, such as a mask, chooses among values and stays as it is."""
    like = next(d for d in ds if d is not None)
    return [
        d if d is not None else x.new_zeros((), dtype=like.dtype).expand(x.shape) if x.is_floating_point() else x
        for x, d in zip(xs, ds, strict=True)
    ]


def _linear(mixed: Callable[[Site], Collection[int]], **properties: Any) -> Rule:
    return across(mixed, lambda site, xs, ds: site.f(*_zeros_for_still(xs, ds)), _none, **properties)


def _signed(d: Tensor, sign: int) -> Tensor:
    return d if sign > 0 else -d


def _sum(sign: int) -> Rule:
    def formula(site: Site, xs: Sequence[Tensor], ds: Sequence[Any]) -> Tensor:
        a, b = ds
        if a is not None and b is not None and site.spare:
            return site.own(ds).add_(b, alpha=sign) if 0 in site.spare else _signed(site.own(ds, 1), sign).add_(a)
        result: Tensor = a if b is None else _signed(b, sign) if a is None else a.add(b, alpha=sign)
        return result

    return _by_place(formula, _none, passes=(0, 1) if sign > 0 else (0,))


def _mul(site: Site, xs: Sequence[Tensor], ds: Sequence[Any]) -> Tensor:
    (a, b), (d_a, d_b) = xs, ds

    def times(operand: int, factor: Tensor) -> Tensor:
        result: Tensor = ds[operand].mul_(factor) if operand in site.spare else ds[operand] * factor
        return result

    if d_a is None or d_b is None:
        return times(0, b) if d_b is None else times(1, a)
    # The term in both changes goes with the smaller operand, where it costs least.
    large, small = (1, 0) if a.numel() < b.numel() else (0, 1)
    probed = torch.addcmul(xs[small], ds[small], site.mu)
    return times(large, probed).add_(times(small, xs[large]))


def _div(site: Site, xs: Sequence[Tensor], ds: Sequence[Any]) -> Tensor:
    (a, b), (d_a, d_b) = xs, _zeros_for_still(xs, ds)
    return d_a / b if ds[1] is None else (d_a - a / b * d_b) / _away_from_zero(site, b, d_b)


def _mean(site: Site, xs: Sequence[Tensor], ds: Sequence[Any]) -> Tensor:
    return OPERATORS["ReduceMean"](ds[0], **site.attrs)


def _minimum(site: Site, xs: Sequence[Tensor], ds: Sequence[Any]) -> Tensor:
    return -formulas.maximum([-x for x in xs], [-d for d in _zeros_for_still(xs, ds)], site.mu)


def _max_pool(site: Site, xs: Sequence[Tensor], ds: Sequence[Any]) -> Tensor:
    return formulas.max_pool(xs[0], ds[0], site.mu, pool_windows(xs[0], site.attrs))


def _reduce_max(site: Site, xs: Sequence[Tensor], ds: Sequence[Any]) -> Tensor:
    return formulas.reduce_max(xs[0], ds[0], site.mu, _reduced_axes(site), bool(site.attrs.get("keepdims", 1)))


def _reshape(site: Site) -> Change:
    """A pin survives where its axis does: with the same size, and as many values after it."""
    old, new = site.x[0].shape, site.shape
    places = {(new[axis], math.prod(new[axis:])): axis for axis in range(-len(new), 0)}
    moved = {pin: places.get((old[pin[0]], math.prod(old[pin[0] :]))) for pin in site.change.pins}
    kept = tuple(pin for pin, axis in moved.items() if axis is not None)
    pins = tuple((axis, pin[1]) for pin, axis in moved.items() if axis is not None)
    return Change(widened(site.change, old, site.where, kept).reshape(pinned_shape(new, pins)), pins)


def _transpose(site: Site) -> Change:
    rank = len(site.shape)
    order = list(site.attrs.get("perm") or reversed(range(rank)))
    pins = tuple((order.index(axis + rank) - rank, source) for axis, source in site.change.pins)
    return Change(site.f(site.change.d), pins)


def _checked(mixed: Callable[[Site], Collection[int]], formula: Formula = generic.checked) -> Rule:
    return across(mixed, formula, fragile=True)


RULES: dict[str, Rule] = {
    "Conv": Rule(products.conv, _the_other, fresh=True),
    "ConvTranspose": Rule(products.transposed_conv, _the_other, fresh=True),
    "MatMul": Rule(products.matmul, _the_other, fresh=True),
    "Gather": Rule(products.gather, _none),
    "Add": _sum(1),
    **dict.fromkeys(("Sub", "Recentre"), _sum(-1)),
    "Mul": _by_place(_mul, _the_other, fresh=True, coarse=True),
    "Div": _by_place(_div, lambda moving: (moving[1], True), fresh=True),
    "Max": _by_place(lambda site, xs, ds: formulas.maximum(xs, _zeros_for_still(xs, ds), site.mu)),
    "Min": _by_place(_minimum),
    "Square": _by_place(lambda site, xs, ds: formulas.square(xs[0], ds[0], site.mu), fresh=True, coarse=True),
    "Sqrt": _steep_at_zero(formulas.sqrt),
    "Log": _steep_at_zero(formulas.log),
    "Reciprocal": _steep_at_zero(formulas.reciprocal),
    "Exp": activation(formulas.exp),
    "Relu": activation(formulas.relu)._replace(coarse=True),
    "LeakyRelu": activation(formulas.leaky_relu)._replace(coarse=True),
    "Abs": activation(formulas.absolute)._replace(coarse=True),
    "Clip": activation(lambda x, d, mu, **ends: formulas.clip(x, d, mu, *bounds(**ends))),
    "Sigmoid": activation(formulas.sigmoid),
    "Tanh": activation(formulas.tanh),
    "Erf": activation(formulas.erf),
    "Softmax": activation(formulas.softmax, _own_axis),
    "LogSoftmax": activation(formulas.log_softmax, _own_axis),
    "MaxPool": across(_spatial_axes, _max_pool, fresh=True),
    "ReduceMax": across(_reduced_axes, _reduce_max),
    "ReduceMean": across(_reduced_axes, _mean, _none, fusion="mean"),
    "Drift": across(_reduced_axes, _mean, _none, fusion="mean", fresh=True),
    "ReduceSum": _linear(_reduced_axes),
    "AveragePool": _linear(_spatial_axes),
    "Cast": _linear(_no_axes, passes=(0,)),
    **dict.fromkeys(("Neg", "Where"), _linear(_no_axes, fusion="place")),
    **dict.fromkeys(("CumSum", "Resize", "ScatterND"), _linear(_all_axes)),
    # These only move values about.
    "Slice": _linear(lambda site: site.attrs.get("axes") or range(len(site.attrs["starts"])), computes=False),
    **dict.fromkeys(("Concat", "Part", "Expand", "Tile", "Trilu"), _linear(_all_axes, computes=False)),
    **dict.fromkeys(("GatherElements", "GatherND"), _linear(_all_axes, computes=False)),
    # What is padded with does not move.
    "Pad": across(_all_axes, lambda site, xs, ds: site.f(ds[0], value=0), _none, computes=False),
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), Rule(_reshape, _none)),
    "Transpose": Rule(_transpose, _none),
    # These have no formula, and neither jump nor grow steep.
    **dict.fromkeys(("Elu", "Selu", "Celu", "Softplus", "Softsign", "Mish"), _by_place(generic.smooth)),
    **dict.fromkeys(("Sin", "Cos", "Atan", "Sinh", "Cosh", "Asinh"), _by_place(generic.smooth)),
    **dict.fromkeys(("ReduceMin", "ReduceProd", "ReduceL2", "ReduceLogSumExp"), across(_reduced_axes, generic.smooth)),
    "Einsum": across(_all_axes, generic.smooth),
}

# For a node that `RULES` does not serve. An operator that has no row here either takes `_checked(_all_axes)`.
_CHECKED_RULES: dict[str, Rule] = {
    "Where": _checked(_all_axes, generic.where),
    "ArgMax": _checked(_all_axes, generic.arg_max),
    **{op: _checked(_all_axes, functools.partial(generic.lookup, op)) for op in LOOKUPS},
}
_CHECKED = _checked(_all_axes)

# These flatten out, so on very large operands they act as a step, and then their formulas do not serve.
SATURATING = ("Clip", "Min", "Max", "Sigmoid", "Tanh", "Erf")


def rule_for(op: str, jumps: bool) -> Rule:
    """A node `jumps` if it acts as a step, or if its output or an operand that moves is no float."""
    return RULES[op] if op in RULES and not jumps else _CHECKED_RULES.get(op, _CHECKED)
