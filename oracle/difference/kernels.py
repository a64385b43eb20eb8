"""Running a segment's rules on a stack of probes: eagerly at first, and compiled once that pays."""

import functools
import logging
import math
import types
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal

import torch

from .base import Base
from .change import Change, Pins, Site
from .operators import OPERATORS
from .route import Segment
from .rules import GENERIC, RULES, Rule
from .windows import channels_last

Tensor = torch.Tensor
Compile = Literal["auto", "always", "never"]
log = logging.getLogger(__name__)

# A kernel is compiled once it has produced this many values eagerly, by which time the wait for the compiler is no
# longer than the time already lost. So a small job never waits, and no series of odd shapes keeps the compiler busy.
_WORTH_COMPILING = {"cpu": 4e9, "cuda": 2e11}
_MOST_KERNELS = 2048


def rule_for(op: str, discrete: bool) -> Rule:
    """A node is `discrete` if its output, or an operand that moves, is no float."""
    return GENERIC if discrete else RULES.get(op, GENERIC)


class Kernel:
    """A segment's rules, for one set of shapes, pins and types, and any number of probes."""

    def __init__(self, segment: Segment, base: Base, pins: Sequence[Pins], carry: torch.dtype) -> None:
        values = [base.values[name] for name in segment.names]
        self._entering = list(zip(segment.entering, pins, strict=True))
        self._leaving = [(place, _is_channels_last(base, segment, place)) for place in segment.leaving]
        self._carry = carry
        self._steps = []
        moving = {*segment.entering, *(output for _, output in segment.wiring)}
        for node, (operands, output) in zip(segment.nodes, segment.wiring, strict=True):
            discrete = any(not values[place].is_floating_point() for place in moving & {*operands, output})
            attrs = dict(base.attrs[node])
            function = functools.partial(OPERATORS[node.op], **attrs)
            shape = tuple(values[output].shape)
            self._steps.append((rule_for(node.op, discrete).apply, function, attrs, operands, output, shape))
        self.pins: list[Pins] = []  # of the results; known after the first run
        self.values_per_probe = 0
        self.work = 0.0
        self.compiled: Callable[..., list[Tensor]] | None = None

    def eager(self, *arguments: Any) -> list[Tensor]:
        def noting(*arguments: Any) -> list[Tensor]:
            changes = self._changes(*arguments)
            self.pins = [changes[place].pins for place, _ in self._leaving]
            self.values_per_probe = sum(changes[step[4]].d.numel() for step in self._steps)
            return self._results(changes)

        return _stacked(noting, *arguments)

    def compile(self) -> Callable[..., list[Tensor]]:
        def stacked(*arguments: Any) -> list[Tensor]:
            return _stacked(lambda *one: self._results(self._changes(*one)), *arguments)

        # The compiler keeps only a few variants for each code object, so each kernel gets one of its own.
        name = f"kernel_{id(self)}"
        own = types.FunctionType(stacked.__code__.replace(co_name=name), globals(), name, None, stacked.__closure__)
        return torch.compile(own, fullgraph=True, dynamic=False)

    def _changes(self, ds: list[Tensor], index: list[Tensor], xs: list[Tensor], mu: Tensor) -> dict[int, Change]:
        changes = {place: Change(d, pins) for (place, pins), d in zip(self._entering, ds, strict=True)}
        for apply, function, attrs, operands, output, shape in self._steps:
            bases, moved = [xs[place] for place in operands], [changes.get(place) for place in operands]
            changes[output] = apply(Site(function, attrs, bases, moved, shape, mu, index, self._carry))
        return changes

    def _results(self, changes: dict[int, Change]) -> list[Tensor]:
        results = []
        for place, last in self._leaving:
            d, pins = changes[place]
            # A pinned change is small, so it keeps all its digits.
            d = d.to(torch.float32 if pins else self._carry) if d.is_floating_point() else d
            results.append(channels_last(d) if last else d)
        return results


def _stacked(one: Callable[..., list[Tensor]], *arguments: Any) -> list[Tensor]:
    results: list[Tensor] = torch.vmap(one, in_dims=(0, 0, None, None))(*arguments)
    return results


def _is_channels_last(base: Base, segment: Segment, place: int) -> bool:
    value = base.values[segment.names[place]]
    return value.ndim == 4 and value.stride(1) == 1


class Kernels:
    """The kernels that have run lately."""

    def __init__(self, compile: Compile) -> None:
        self._compile = compile
        self._kernels: OrderedDict[Hashable, Kernel] = OrderedDict()

    @property
    def compiled(self) -> int:
        return sum(kernel.compiled is not None for kernel in self._kernels.values())

    def run(
        self,
        segment: Segment,
        base: Base,
        changes: Sequence[Change],
        index: Sequence[Tensor],
        mu: Tensor,
        carry: torch.dtype,
        *,
        may_compile: bool,
    ) -> list[Change]:
        """The changes that leave a segment, from those that enter it: each is [probes, ...]."""
        xs, ds = [base.values[name] for name in segment.names], [change.d for change in changes]
        pins = tuple(change.pins for change in changes)
        index = list(index) if any(pins) else []
        form = (segment.wiring, segment.entering, segment.leaving, *((n.op, base.attrs[n]) for n in segment.nodes))
        key = (form, pins, len(index), carry, *((x.shape, x.stride(), x.dtype) for x in xs), *(d.dtype for d in ds))
        if (kernel := self._kernels.get(key)) is None:
            kernel = self._kernels[key] = Kernel(segment, base, pins, carry)
            if len(self._kernels) > _MOST_KERNELS:
                self._kernels.popitem(last=False)
        self._kernels.move_to_end(key)

        threshold = {"auto": _WORTH_COMPILING[mu.device.type], "always": 1, "never": math.inf}[self._compile]
        results = None
        if may_compile and kernel.work >= threshold:
            results = self._run_compiled(kernel, ds, index, xs, mu)
        if results is None:
            results = kernel.eager(ds, index, xs, mu)
            kernel.work += kernel.values_per_probe * len(ds[0])
        return [Change(d, pins) for d, pins in zip(results, kernel.pins, strict=True)]

    def _run_compiled(
        self, kernel: Kernel, ds: list[Tensor], index: list[Tensor], xs: list[Tensor], mu: Tensor
    ) -> list[Tensor] | None:
        kernel.compiled = kernel.compiled or kernel.compile()
        for stacked in (*ds, *index):
            torch._dynamo.maybe_mark_dynamic(stacked, 0)
        try:
            return kernel.compiled(ds, index, xs, mu)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            # The eager rules give the same answers. If nothing has compiled yet, there is probably no C++ compiler.
            log.warning("running without torch.compile, which failed: %s", str(error).strip().splitlines()[0])
            kernel.compiled, kernel.work = None, -math.inf
            self._compile = self._compile if self.compiled else "never"
            return None
