"""How one probe changes one value, and the bookkeeping for changes that are zero almost everywhere.

One weight moves one channel of its layer, and that stays so until channels are next mixed. Such a change is *pinned*:
it holds only the slice that moves, so its own layer and the next product need almost no work.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

Tensor = torch.Tensor
# Pairs of an axis of the value, counted from the end as broadcasting does, and an axis of the probed tensor.
Pins = tuple[tuple[int, int], ...]
# The place of the probed weight, [1] along each of its axes that a pin names.
Index = Mapping[int, Tensor]
# From which operands move, to those whose base values a rule needs. Of the others, the shapes are enough.
Reads = Callable[[Sequence[bool]], Sequence[bool]]


class Change(NamedTuple):
    """`d` is (probed − base)/μ; for a value that is not a float, it is the probed value itself.

    On a pinned axis `d` has size 1, and stands at the probe's own index along the paired axis of the probed tensor.
    """

    d: Tensor
    pins: Pins = ()


class Shared(NamedTuple):
    """What all the nodes under one stack of probes have in common.

    `carry` is the type in which products are worked out, and `rounded` keeps base values in that type, by their `id`.
    """

    mu: Tensor
    carry: torch.dtype
    rounded: dict[int, Tensor]

    def carried(self, x: Tensor) -> Tensor:
        """A base value in the type of the products, converted once for all the stacks of its pass."""
        if id(x) not in self.rounded and x.dtype != self.carry:
            self.rounded[id(x)] = x.to(self.carry)
        return x if x.dtype == self.carry else self.rounded[id(x)]


class Site(NamedTuple):
    """One node under one probe: all that a rule may look at. `changes` has None for an operand that does not move.

    The rule may overwrite the changes of the `spare` operands, since nothing else refers to them. A rule that cannot
    be exact for this probe says so by a NaN in its result, or by adding a true boolean to `inexact`.
    """

    f: Callable[..., Tensor]
    attrs: Mapping[str, Any]
    x: Sequence[Tensor]
    changes: Sequence[Change | None]
    shape: Sequence[int]  # of the output
    spare: Collection[int]
    shared: Shared
    where: Index
    inexact: list[Tensor]

    @property
    def mu(self) -> Tensor:
        return self.shared.mu

    @property
    def carry(self) -> torch.dtype:
        return self.shared.carry

    @property
    def change(self) -> Change:
        """The first operand's."""
        assert self.changes[0] is not None
        return self.changes[0]

    def own(self, ds: Sequence[Tensor], operand: int = 0) -> Tensor:
        """An operand's change, to overwrite."""
        return ds[operand] if operand in self.spare else ds[operand].clone()

    def carried(self, x: Tensor) -> Tensor:
        """A tensor, which may be a base operand, in the type of the products."""
        return self.shared.carried(x) if any(x is operand for operand in self.x) else x.to(self.carry)

    def at(self, x: Tensor, pins: Pins, read: bool) -> Tensor:
        """The slice of a base value under the pins; of floats that are not `read`, any slice of its shape."""
        for axis, source in pins:
            if -axis <= x.ndim and x.shape[axis] > 1:
                x = pick(x, axis, self.where[source]) if read or not x.is_floating_point() else x.narrow(axis, 0, 1)
        return x

    def widened(self, change: Change, shape: Sequence[int], keep: Pins = ()) -> Tensor:
        return as_float32(widened(change, shape, self.where, keep))

    def narrowed(self, mixed: Collection[int], reads: Reads) -> tuple[list[Tensor], list[Tensor | None], Pins]:
        """Base operands and their changes, both cut down to the pins that all changes share outside `mixed` axes."""
        moving = [change for change in self.changes if change is not None]
        pins = tuple(pin for pin in moving[0].pins if pin[0] not in mixed and all(pin in c.pins for c in moving))
        pairs = zip(self.x, self.changes, strict=True)
        ds = [None if change is None else widened(change, x.shape, self.where, pins) for x, change in pairs]
        read = reads([change is not None for change in self.changes])
        return [self.at(x, pins, bool(r)) for x, r in zip(self.x, read, strict=True)], ds, pins


def pick(x: Tensor, axis: int, index: Tensor) -> Tensor:
    """The slices at a list of indices. Under vmap, this is faster than `index_select`."""
    key: list[slice | Tensor] = [slice(None)] * (axis % x.ndim)
    return x[(*key, index)]


def as_float32(d: Tensor) -> Tensor:
    """A tensor in the type that rules compute in. A ReLU could hide float16's overflow to −∞, so that becomes a NaN."""
    if d.dtype == torch.float16:
        return torch.where(d.isinf(), torch.nan, d.float())
    return d.float() if d.is_floating_point() else d


def widened(change: Change, shape: Sequence[int], index: Index, keep: Pins = ()) -> Tensor:
    """The change with its zeros written out, but for the pins to `keep`."""
    d = change.d
    for axis, source in change.pins:
        if (axis, source) not in keep:
            here = torch.arange(shape[axis], device=d.device) == index[source]
            d = d * here.view(-1, *[1] * (-axis - 1)).to(d.dtype)
    return d


def widened_stack(change: Change, like: Tensor, index: Index, dtype: torch.dtype) -> Tensor:
    """As `widened`, for a whole stack at once: [probes, *like.shape], in the same order in memory as `like`."""
    if not change.pins:
        return change.d
    count, order = len(change.d), memory_order(like)
    sizes = [count, *(like.shape[axis] for axis in order)]
    whole = change.d.new_zeros(sizes, dtype=dtype).permute(0, *(1 + order.index(axis) for axis in range(like.ndim)))
    axes = [axis for axis, _ in change.pins]
    front = list(range(1, 1 + len(axes)))
    places = torch.arange(count, device=whole.device), *(index[source][:, 0] for _, source in change.pins)
    whole.movedim(axes, front)[places] = change.d.squeeze(axes).to(dtype)
    return whole


def memory_order(x: Tensor) -> list[int]:
    """The axes, from the one whose steps in memory are longest. Those of a broadcast tensor keep their order."""
    strides = x.stride()
    return sorted(range(x.ndim), key=lambda axis: -strides[axis]) if all(strides) else list(range(x.ndim))


def pinned_shape(shape: Sequence[int], pins: Pins) -> list[int]:
    sizes = list(shape)
    for axis, _ in pins:
        sizes[axis] = 1
    return sizes
