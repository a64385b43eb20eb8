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


class Site(NamedTuple):
    """One node under one probe: all that a rule may look at. `changes` has None for an operand that does not move.

    The rule may overwrite the changes of the `spare` operands, since nothing else refers to them.
    """

    f: Callable[..., Tensor]
    attrs: Mapping[str, Any]
    x: Sequence[Tensor]
    changes: Sequence[Change | None]
    shape: Sequence[int]  # of the output
    mu: Tensor
    where: Index
    carry: torch.dtype
    spare: Collection[int]

    @property
    def change(self) -> Change:
        """The first operand's."""
        assert self.changes[0] is not None
        return self.changes[0]

    def own(self, ds: Sequence[Tensor], operand: int = 0) -> Tensor:
        """An operand's change, to overwrite."""
        return ds[operand] if operand in self.spare else ds[operand].clone()

    def at(self, x: Tensor, pins: Pins, read: bool) -> Tensor:
        """The slice of a base value under the pins; of floats that are not `read`, any slice of its shape."""
        for axis, source in pins:
            if -axis <= x.ndim and x.shape[axis] > 1:
                x = pick(x, axis, self.where[source]) if read or not x.is_floating_point() else x.narrow(axis, 0, 1)
        return x

    def widened(self, change: Change, shape: Sequence[int], keep: Pins = ()) -> Tensor:
        return widened(change, shape, self.where, keep)

    def narrowed(self, mixed: Collection[int], reads: Reads) -> tuple[list[Tensor], list[Tensor | None], Pins]:
        """Base operands and their changes, both cut down to the pins that all changes share outside `mixed` axes."""
        moving = [change for change in self.changes if change is not None]
        pins = tuple(pin for pin in moving[0].pins if pin[0] not in mixed and all(pin in c.pins for c in moving))
        ds = [None if c is None else self.widened(c, x.shape, pins) for x, c in zip(self.x, self.changes, strict=True)]
        read = reads([change is not None for change in self.changes])
        return [self.at(x, pins, bool(r)) for x, r in zip(self.x, read, strict=True)], ds, pins


def pick(x: Tensor, axis: int, index: Tensor) -> Tensor:
    """The slices at a list of indices. Under vmap, this is faster than `index_select`."""
    key: list[slice | Tensor] = [slice(None)] * (axis % x.ndim)
    return x[(*key, index)]


def widened(change: Change, shape: Sequence[int], index: Index, keep: Pins = ()) -> Tensor:
    """The change in float32 with its zeros written out, but for the pins to `keep`."""
    d = change.d.float() if change.d.is_floating_point() else change.d
    for axis, source in change.pins:
        if (axis, source) not in keep:
            here = torch.arange(shape[axis], device=d.device) == index[source]
            d = d * here.view(-1, *[1] * (-axis - 1)).to(d.dtype)
    return d


def pinned_shape(shape: Sequence[int], pins: Pins) -> list[int]:
    sizes = list(shape)
    for axis, _ in pins:
        sizes[axis] = 1
    return sizes
