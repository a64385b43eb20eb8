"""A segment's rules as one function of a stack of probes."""

import functools
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .base import Base
from .change import Change, Index, Pins, Site
from .operators import OPERATORS
from .route import Segment
from .rules import Rule, rule_for
from .windows import channels_last

Tensor = torch.Tensor


class _Step(NamedTuple):
    """One node, with values by their places in the segment. No later step reads the changes that are `done`."""

    rule: Rule
    function: Callable[..., Tensor]
    attrs: Mapping[str, Any]
    operands: tuple[int, ...]
    output: int
    shape: tuple[int, ...]
    spare: Collection[int]
    done: Collection[int]


def _steps(segment: Segment, base: Base) -> list[_Step]:
    values, steps, alone = [base.values[name] for name in segment.names], [], set[int]()
    moving = {*segment.entering, *(output for _, output in segment.wiring)}
    last_reader = {place: output for operands, output in segment.wiring for place in operands if place in moving}
    for node, (operands, output) in zip(segment.nodes, segment.wiring, strict=True):
        discrete = any(not values[place].is_floating_point() for place in moving & {*operands, output})
        rule, attrs, shape = rule_for(node.op, discrete), dict(base.attrs[node]), tuple(values[output].shape)
        done = {place for place in operands if last_reader.get(place) == output and place not in segment.leaving}
        spare = [
            number
            for number, place in enumerate(operands)
            if place in alone & done and operands.count(place) == 1 and values[place].shape == shape
        ]
        # A sum is its one moving operand as it stands, or else a new tensor.
        if rule.fresh or (node.op in ("Add", "Sub") and not discrete and (spare or moving.issuperset(operands))):
            alone.add(output)
        else:
            alone.difference_update(operands)
        function = functools.partial(OPERATORS[node.op], **attrs)
        steps.append(_Step(rule, function, attrs, operands, output, shape, spare, done))
    return steps


class Kernel:
    """For one set of shapes, pins and types, and any number of probes. `work` counts the values made eagerly."""

    def __init__(self, segment: Segment, base: Base, pins: Sequence[Pins], carry: torch.dtype) -> None:
        self._entering = list(zip(segment.entering, pins, strict=True))
        self._leaving = [(place, _is_channels_last(base, segment, place)) for place in segment.leaving]
        self._carry, self._steps = carry, _steps(segment, base)
        self.pins: list[Pins] = []  # of the results; known after the first run
        self.values_per_probe = 0
        self.work = 0.0
        self.compiled: Callable[..., list[Tensor]] | None = None

    def eager(self, *arguments: Any) -> list[Tensor]:
        def noting(*arguments: Any) -> list[Tensor]:
            changes, self.values_per_probe = self._changes(*arguments)
            self.pins = [changes[place].pins for place, _ in self._leaving]
            return self._results(changes)

        return _stacked(noting, *arguments)

    def compile(self) -> Callable[..., list[Tensor]]:
        def stacked(*arguments: Any) -> list[Tensor]:
            return _stacked(lambda *one: self._results(self._changes(*one)[0]), *arguments)

        # The compiler keeps only a few variants for each code object, so each kernel gets one of its own.
        name = f"kernel_{id(self)}"
        own = types.FunctionType(stacked.__code__.replace(co_name=name), globals(), name, None, stacked.__closure__)
        return torch.compile(own, fullgraph=True, dynamic=False)

    def _changes(self, ds: list[Tensor], index: Index, xs: list[Tensor], mu: Tensor) -> tuple[dict[int, Change], int]:
        """Those that leave, and how many values were made on the way."""
        made = 0
        changes = {place: Change(d, pins) for (place, pins), d in zip(self._entering, ds, strict=True)}
        for rule, function, attrs, operands, output, shape, spare, done in self._steps:
            bases, moved = [xs[place] for place in operands], [changes.get(place) for place in operands]
            changes[output] = rule.apply(Site(function, attrs, bases, moved, shape, mu, index, self._carry, spare))
            made += changes[output].d.numel()
            # Freed at once, their memory is used again while it is still in the cache.
            for place in done:
                del changes[place]
        return changes, made

    def _results(self, changes: dict[int, Change]) -> list[Tensor]:
        results = []
        for place, last in self._leaving:
            d, pins = changes[place]
            # A pinned change is small, so it keeps all its digits.
            d = d.to(torch.float32 if pins else self._carry) if d.is_floating_point() else d
            results.append(channels_last(d) if last else d)
        return results


def _stacked(one: Callable[..., list[Tensor]], ds: list[Tensor], index: Index, *shared: Any) -> list[Tensor]:
    # Arguments that are nested or shared would take vmap longer to sort out than a small segment takes to run.
    def flat(*own: Tensor) -> tuple[Tensor, ...]:
        return tuple(one(own[: len(ds)], dict(zip(index, own[len(ds) :], strict=True)), *shared))

    return list(torch.vmap(flat)(*ds, *index.values()))


def _is_channels_last(base: Base, segment: Segment, place: int) -> bool:
    value = base.values[segment.names[place]]
    return value.ndim == 4 and value.stride(1) == 1
