"""Taking a stack of probes through the graph.

Probes of different tensors start apart. Once their changes are of the same values, pinned alike, the rest of their way
is the same, and they go on as one: so a few probes of each of many tensors still make large products.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import torch

from ...core.devices import to_device
from ..engine import Group, Stack, evenly
from .change import Change, Index, as_float32, memory_order, widened_stack
from .route import Segment

Tensor = torch.Tensor


@dataclass(frozen=True)
class Party:
    """Probes that travel together. `places` are their numbers in the stack, and `way` is what lies ahead."""

    places: list[int]
    way: Sequence[Segment]
    changes: Mapping[str, Change]
    index: Index

    def places_on(self, device: torch.device) -> Tensor:
        return to_device(torch.tensor(self.places), device)


# The changes that leave a party's next segment, from those that enter it.
Step = Callable[[Party, Sequence[Change]], list[Change]]


def starts(
    stack: Stack, values: Mapping[str, Tensor], size: float, route: Callable[[tuple[str, ...]], Sequence[Segment]]
) -> list[Party]:
    """With the changes of the probed tensors themselves, `size` times each probe."""
    parties, first = [], 0
    for group in stack:
        parties.append(Party([*range(first, first + group.count)], route(group.names), *_start(group, values, size)))
        first += group.count
    return parties


def _start(group: Group, values: Mapping[str, Tensor], size: float) -> tuple[dict[str, Change], Index]:
    if (flat := group.coordinates) is None:
        vectors = {name: group.vectors(name, values[name]) for name in group.names}
        return {name: Change(d if size == 1 else d * size) for name, d in vectors.items()}, {}
    (name,) = group.names
    shape, flat = values[name].shape, to_device(flat, values[name].device)[:, None]
    index = {axis: flat // math.prod(shape[axis + 1 :]) % length for axis, length in enumerate(shape) if length > 1}
    pins = tuple((axis - len(shape), axis) for axis in index)
    return {name: Change(values[name].new_full((len(flat), *[1] * len(shape)), size), pins)}, index


def walk(parties: Sequence[Party], step: Step, most: Callable[[Segment], int], output: str, like: Tensor) -> Tensor:
    """The change of the output, which is `like` this: [probes, *output]. A segment takes its `most` probes at once."""
    result = like.new_zeros(sum(len(party.places) for party in parties), *like.shape)
    waiting: dict[tuple[int, Hashable], list[Party]] = {}
    ready: list[Party] = []

    def arrive(party: Party) -> None:
        if party.way:
            key = party.way[0].position, frozenset((name, change.pins) for name, change in party.changes.items())
            room = most(party.way[0])
            for part in reversed(_split(party, room)):
                waiting.setdefault(key, []).append(part)
                if 2 * len(part.places) > room:
                    ready.append(waiting[key].pop())
                elif 2 * sum(len(other.places) for other in waiting[key]) > room:
                    ready.append(_joined(waiting.pop(key)))
        elif output in party.changes:
            d = widened_stack(party.changes[output], like, party.index, torch.float32)
            result.index_copy_(0, party.places_on(like.device), as_float32(d))

    for party in parties:
        arrive(party)
    # A party that is large enough goes on at once, while its values are in the cache. The rest wait for company.
    while ready or any(waiting.values()):
        if not ready:
            ready.append(_joined(waiting.pop(min(filter(waiting.get, waiting), key=lambda key: key[0]))))
        arrive(_advanced(ready.pop(), step))
    return result


def _advanced(party: Party, step: Step) -> Party:
    segment = party.way[0]
    leaving = step(party, [party.changes[name] for name in segment.entering])
    changes = {name: change for name, change in party.changes.items() if name not in segment.finished}
    changes.update(zip(segment.leaving, leaving, strict=True))
    index = {source: party.index[source] for change in changes.values() for _, source in change.pins}
    return Party(party.places, party.way[1:], changes, index)


def _split(party: Party, most: int) -> list[Party]:
    if len(party.places) <= most:
        return [party]
    return [
        Party(
            party.places[part],
            party.way,
            {name: Change(d[part], pins) for name, (d, pins) in party.changes.items()},
            {source: index[part] for source, index in party.index.items()},
        )
        for part in evenly(len(party.places), most)
    ]


def _joined(parties: Sequence[Party]) -> Party:
    first, *others = parties
    if not others:
        return first
    return Party(
        [place for party in parties for place in party.places],
        first.way,
        {name: Change(_cat([p.changes[name].d for p in parties]), c.pins) for name, c in first.changes.items()},
        {source: torch.cat([party.index[source] for party in parties]) for source in first.index},
    )


def _cat(parts: Sequence[Tensor]) -> Tensor:
    """In the first one's order in memory, which `torch.cat` would lose."""
    axes = [0, *(1 + axis for axis in memory_order(parts[0][0]))]
    return torch.cat([part.permute(axes) for part in parts]).permute([axes.index(axis) for axis in range(len(axes))])
