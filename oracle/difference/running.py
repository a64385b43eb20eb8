"""Running a segment's chains on a stack of probes: fused where the changes are whole, and under vmap elsewhere."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from .base import Base
from .chains import Chain, Schedule, applied, schedule
from .change import Change, Index, Pins, Shared, widened_stack
from .kernels import Kernels
from .layout import Layout
from .route import Segment

Tensor = torch.Tensor
T = TypeVar("T")
_MOST_PLANS = 8192


class Plans:
    """Schedules and layouts, which depend on shapes and not on values, and so serve one pass after another."""

    def __init__(self) -> None:
        self._plans: dict[Hashable, Any] = {}

    def __len__(self) -> int:
        return len(self._plans)

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._plans and len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
        plan: T = self._plans.get(key) or self._plans.setdefault(key, make())
        return plan


@dataclass
class Runner:
    """Runs the segments of one base pass. `shapes` stands for all the shapes in it."""

    base: Base
    shapes: Hashable
    plans: Plans
    kernels: Kernels
    _viewed: dict[Layout, list[Tensor]] = field(default_factory=dict)

    def run(
        self, segment: Segment, entering: Sequence[Change], index: Index, shared: Shared, inexact: list[Tensor]
    ) -> list[Change]:
        """The changes that leave a segment, each [probes, ...]. `inexact` gains a flag for each probe, or several."""
        planned: Schedule = self.plans.get((segment, self.shapes), functools.partial(schedule, segment, self.base))
        changes = dict(zip(segment.entering, entering, strict=True))
        for chain in planned.chains:
            moved = [changes.pop(name) if name in chain.finished else changes[name] for name in chain.entering]
            xs = [self.base.values[name] for name in chain.bases]
            if chain.span is None or all(change.pins for change in moved):
                results = _stacked(chain, moved, xs, index, shared, inexact)
            else:
                results = self._fused(chain, moved, xs, index, shared)
            changes.update(zip(chain.leaving, results, strict=True))
        return [changes[name] for name in planned.leaving]

    def _fused(
        self, chain: Chain, moved: Sequence[Change], xs: Sequence[Tensor], index: Index, shared: Shared
    ) -> list[Change]:
        dtype = shared.carry if any(change.d.dtype == shared.carry for change in moved) else torch.float32
        likes = (self.base.values[name] for name in chain.entering)
        ds = [widened_stack(change, like, index, dtype) for change, like in zip(moved, likes, strict=True)]
        key = chain, shared.carry, *((d.dtype, d.stride()[1:]) for d in ds)
        layout = self.plans.get(key, functools.partial(Layout, chain, ds, xs, shared.carry))
        if layout not in self._viewed:
            self._viewed[layout] = layout.bases(xs, shared)
        results = self.kernels.run(layout, shared.mu, [*layout.changes(ds), *self._viewed[layout]])
        return [Change(d) for d in layout.restored(results)]


def _stacked(
    chain: Chain, moved: Sequence[Change], xs: Sequence[Tensor], index: Index, shared: Shared, inexact: list[Tensor]
) -> list[Change]:
    sources = sorted({source for change in moved for _, source in change.pins})
    pins: list[Pins] = []

    # Arguments that are nested or shared would take vmap longer to sort out than a small chain takes to run.
    def one(*own: Tensor) -> tuple[Tensor, ...]:
        entering = [Change(d, change.pins) for d, change in zip(own, moved, strict=False)]
        places: Mapping[int, Tensor] = dict(zip(sources, own[len(moved) :], strict=True))
        flags: list[Tensor] = []
        changes = applied(chain.steps, chain.shapes, xs, entering, shared, places, flags)
        pins.extend(changes[place].pins for place in chain.leaving.values())
        return *(changes[place].d for place in chain.leaving.values()), *flags

    results = torch.vmap(one)(*(change.d for change in moved), *(index[source] for source in sources))
    inexact.extend(results[len(pins) :])
    return [Change(d, own) for d, own in zip(results, pins, strict=False)]
