"""What the two engines have in common: how they are asked for probes."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch

from ..core.probes import Probes, WeightCoordinates, WeightDirections

Tensors = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Group:
    """Probes that move the same tensors, and so take the same way through the graph: `count` of them, from `first`.

    Either `indices` holds flat indices into the one tensor, or `source` gives [probes, *shape] for each tensor.
    """

    names: tuple[str, ...]
    count: int
    indices: torch.Tensor | None = None
    source: Callable[[slice, str, torch.Tensor], torch.Tensor] | None = None
    first: int = 0

    def part(self, start: int, stop: int) -> "Group":
        return replace(self, first=self.first + start, count=min(stop, self.count) - start)

    @property
    def coordinates(self) -> torch.Tensor | None:
        return None if self.indices is None else self.indices[self.first : self.first + self.count]

    def vectors(self, name: str, like: torch.Tensor) -> torch.Tensor:
        assert self.source is not None
        return self.source(slice(self.first, self.first + self.count), name, like)


# Probes that are run at once. Only coordinates make several groups.
Stack = Sequence[Group]


class Pass(Protocol):
    """One batch, run at one offset, with whatever probes can reuse."""

    @property
    def output(self) -> torch.Tensor: ...

    def stack(self, group: Group) -> int:
        """The most probes in a stack that has some of this group's."""

    def probed(self, stack: Stack, mu: float) -> torch.Tensor:
        """The outputs under probes of size `mu`, which may be negative: [probes, rows, ...]."""


def groups(probes: Probes, first_row: int) -> Iterator[Group]:
    """A query's probes in order, for its rows from `first_row`."""
    if isinstance(probes, WeightCoordinates):
        for name, indices in probes.indices.items():
            yield Group((name,), len(indices), indices=indices)
    elif isinstance(probes, WeightDirections):
        names = tuple(probes.scales)
        yield Group(names, len(probes), source=lambda some, name, x: probes.vectors(some, name, x.shape, x.device))
    else:
        yield Group(
            (probes.input,),
            len(probes),
            source=lambda some, _, x: probes.vectors(some, x, first_row).expand(-1, *x.shape),
        )


def evenly(count: int, most: int) -> Iterator[slice]:
    """The fewest slices of at most `most`, all of about one size."""
    size = math.ceil(count / math.ceil(count / most))
    return (slice(start, start + size) for start in range(0, count, size))


def stacks(groups: Iterable[Group], most: Callable[[Group], int]) -> Iterator[Stack]:
    """In order. Small groups share a stack, and a large one is cut evenly."""
    stack: list[Group] = []
    room = 0
    for group in groups:
        own = most(group)
        for some in evenly(group.count, own):
            part = group.part(some.start, some.stop)
            room = min(room, own - sum(other.count for other in stack))
            if part.count > room:
                yield from [stack] if stack else ()
                stack, room = [], own
            stack.append(part)
            room -= part.count
    yield from [stack] if stack else ()
