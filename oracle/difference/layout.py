"""Viewing the tensors of a fused chain with as few axes as will do, in their order in memory.

A batch of images with one gain for each channel becomes [probes, lines, lanes], and so does a batch of tokens. Chains
in every layer and of every size thus come to a handful of forms.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .chains import Chain, Shape, Step
from .change import Shared, memory_order
from .forms import PACK, Form, Operand
from .rules import rule_for

Tensor = torch.Tensor
# Shorter lanes are slow, so several lines are folded into one. A mean reads memory in order only if they are short.
_LEAST_LANES = 64
# A mean over lines is taken in blocks of at most so many, which keeps its digits and gives every core a share.
_BLOCK = 64


class _View(NamedTuple):
    """How one value becomes an operand. `merged` is its shape before its lanes are repeated so many times."""

    padded: Shape
    merged: Shape
    repeats: int
    final: Shape


class Layout:
    """For one chain, whose entering changes have the types and the order in memory of `ds`."""

    def __init__(self, chain: Chain, ds: Sequence[Tensor], xs: Sequence[Tensor], carry: torch.dtype) -> None:
        assert chain.span is not None
        self._chain, self._span = chain, chain.span
        narrow = any(d.dtype != torch.float32 for d in ds)
        self._coarse = _bases_read(chain, xs, narrow)
        self.read = list(self._coarse)
        rank = len(chain.span.shape)
        shapes = [d.shape[1:] for d in ds] + [xs[place].shape for place in self.read]
        padded = [(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes]
        whole = [x for x in (*(d[0] for d in ds), *(xs[place] for place in self.read)) if x.shape == chain.span.shape]
        self._order = memory_order(whole[0]) if whole else list(range(rank))
        self._permutation = (0, *(1 + axis for axis in self._order))
        self._inverse = (0, *(1 + self._order.index(axis) for axis in range(rank)))

        # Neighbouring axes merge where all the tensors, and the rules that work along some, treat them alike.
        long = [axis for axis in self._order if chain.span.shape[axis] > 1]
        kinds = itertools.groupby(long, lambda axis: (axis in self._span.axes, *(shape[axis] > 1 for shape in padded)))
        groups = [(kind, math.prod(chain.span.shape[axis] for axis in axes)) for kind, axes in kinds]
        sizes, along = [size for _, size in groups], [kind[0] for kind, _ in groups]
        has = [[kind[1 + number] for kind, _ in groups] for number in range(len(padded))]
        self._lanes = sizes[-1] if sizes else 1

        means_lines = self._span.fusion == "mean" and along == [False] * (len(along) - 2) + [True, False]
        may_fold = len(sizes) > 1 and (means_lines or not any(along)) and all(own[-1] >= own[-2] for own in has)
        fold = _fold(sizes[-2], sizes[-1], PACK if means_lines else _LEAST_LANES) if may_fold else 1
        if fold > 1:
            sizes[-2:] = sizes[-2] // fold, sizes[-1] * fold
        repeats = [fold if fold > 1 and own[-1] and not own[-2] else 1 for own in has]
        if means_lines:
            block = _block(sizes[-2])
            sizes[-2:-1], along[-2:-1] = [sizes[-2] // block, block], [False, True]
            has = [[*own[:-1], *own[-2:]] for own in has]
        self._means_lines = means_lines

        packed = bool(sizes) and sizes[-1] % PACK == 0
        self._views = [
            _view(shape, sizes, own, times, packed) for shape, own, times in zip(padded, has, repeats, strict=True)
        ]
        dtypes = [d.dtype for d in ds] + [carry if self._coarse[place] else xs[place].dtype for place in self.read]
        operands = [Operand(_name(dtypes[number]), (number < len(ds), *own)) for number, own in enumerate(has)]
        axes = tuple(1 + axis for axis, is_along in enumerate(along) if is_along)
        self.steps = tuple(_renumbered(step, self.read, axes) for step in chain.steps)
        # Small results, such as statistics, come from changes in float32 and keep all their digits.
        self._is_mean = [_is_mean(chain.steps[place - len(ds)]) for place in chain.leaving.values()]
        types = [_name(carry if narrow and not is_mean else torch.float32) for is_mean in self._is_mean]
        self.form = Form(
            steps=tuple(step._replace(spare=(), done=()) for step in self.steps),
            entering=tuple(operands[: len(ds)]),
            bases=tuple(operands[len(ds) :]),
            results=tuple(zip(chain.leaving.values(), types, strict=True)),
            reduced=axes if self._span.fusion == "mean" else (),
            packed=packed,
            carry=_name(carry),
            device=str(ds[0].device),
        )
        self.values_per_probe = math.prod(chain.span.shape)

    def changes(self, ds: Sequence[Tensor]) -> list[Tensor]:
        return [self._viewed(d, view) for d, view in zip(ds, self._views, strict=False)]

    def bases(self, xs: Sequence[Tensor], shared: Shared) -> list[Tensor]:
        read = (shared.carried(xs[place]) if coarse else xs[place] for place, coarse in self._coarse.items())
        return [
            self._viewed(x[None], view) for x, view in zip(read, self._views[len(self.form.entering) :], strict=True)
        ]

    def restored(self, results: Sequence[Tensor]) -> list[Tensor]:
        """The results as [probes, *shape], each with its value's own shape."""
        restored, first = [], len(self._chain.entering)
        for d, place, is_mean in zip(results, self._chain.leaving.values(), self._is_mean, strict=True):
            count, shape = len(d), self._span.shape
            if is_mean:
                shape = tuple(1 if axis in self._span.axes else size for axis, size in enumerate(shape))
                d = d.view(*d.shape[:-3], -1, self._lanes).mean(-2) if self._means_lines else d
            d = d.reshape(count, *(shape[axis] for axis in self._order)).permute(self._inverse)
            restored.append(d.reshape(count, *self._chain.shapes[place - first]) if is_mean else d)
        return restored

    def _viewed(self, x: Tensor, view: _View) -> Tensor:
        count = len(x)
        x = x.view(count, *view.padded).permute(self._permutation)
        if view.repeats > 1:
            x = x.reshape(count, *view.merged).tile(view.repeats)
        return x.contiguous().view(count, *view.final)


def _bases_read(chain: Chain, xs: Sequence[Tensor], narrow: bool) -> dict[int, bool]:
    """For each, whether to read it in 16 bits. Memory is the limit of most kernels, so that pays for large ones."""
    assert chain.span is not None
    read: dict[int, bool] = {}
    for step in chain.steps:
        rule = rule_for(step.op, step.jumps)
        for place, is_read in zip(step.bases, rule.reads([place is not None for place in step.changes]), strict=True):
            is_float = xs[place].is_floating_point()
            if is_read or not is_float:
                coarse = narrow and is_float and rule.coarse and xs[place].shape == chain.span.shape
                read[place] = coarse and read.get(place, True)
    return read


def _is_mean(step: Step) -> bool:
    return rule_for(step.op, step.jumps).fusion == "mean"


def _renumbered(step: Step, read: Sequence[int], axes: tuple[int, ...]) -> Step:
    """The step for the form's own operands and axes."""
    fusion = rule_for(step.op, step.jumps).fusion
    attrs = {"mean": (("axes", axes),), "axis": (("axis", axes[0] if axes else 0),)}.get(fusion or "", step.attrs)
    return step._replace(attrs=attrs, bases=tuple(read.index(place) if place in read else -1 for place in step.bases))


def _fold(lines: int, lanes: int, least: int) -> int:
    """How many lines to take as one: best of all, enough to make the `least` lanes, and such as can be packed."""
    folds = [fold for fold in range(1, 1 + max(PACK, 2 * least // lanes)) if lines % fold == 0]
    return max(folds, key=lambda fold: (fold * lanes % PACK == 0, min(fold * lanes, least), -fold))


def _block(lines: int) -> int:
    return next((block for block in range(min(lines, _BLOCK), _BLOCK // 8, -1) if lines % block == 0), lines)


def _view(padded: Shape, sizes: Sequence[int], has: Sequence[bool], repeats: int, packed: bool) -> _View:
    shape = [size if own else 1 for size, own in zip(sizes, has, strict=True)]
    merged = (*shape[:-1], shape[-1] // repeats) if shape else ()
    if packed:
        shape[-1:] = [shape[-1] // PACK, PACK] if has[-1] else [1, 1]
    return _View(padded, merged, repeats, tuple(shape))


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
