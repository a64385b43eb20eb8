"""A segment's rules, for the shapes of one pass, cut into chains that each run as one function.

Neighbouring rules that can be fused, and that span the same shape, make a chain that can be compiled. The rest make
chains that are stacked by vmap.
"""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from .base import Base
from .change import Change, Index, Shared, Site
from .operators import OPERATORS, reduced_axes
from .program import Attrs, Node
from .route import Segment
from .rules import Fusion, Rule, rule_for

Tensor = torch.Tensor
Shape = tuple[int, ...]


class Step(NamedTuple):
    """One node. `bases` and `changes` give its operands by their places in the chain's lists of them.

    The changes are those that enter the chain, and then one for each step. No later step reads those that are `done`,
    and the rule may overwrite those of its `spare` operands.
    """

    op: str
    jumps: bool
    attrs: Attrs
    bases: tuple[int, ...]
    changes: tuple[int | None, ...]
    spare: tuple[int, ...] = ()
    done: tuple[int, ...] = ()


class Span(NamedTuple):
    """The shape that fused rules go over. Some of them may work along its `axes`, in the manner of `fusion`."""

    shape: Shape
    fusion: Fusion = "place"
    axes: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Chain:
    """Values go by name. `shapes` are those of the steps' outputs, and a chain with no `span` cannot be fused."""

    steps: tuple[Step, ...]
    shapes: tuple[Shape, ...]
    bases: tuple[str, ...]
    entering: tuple[str, ...]
    leaving: Mapping[str, int]
    finished: tuple[str, ...]
    span: Span | None


class Schedule(NamedTuple):
    """`leaving` names, for each change that leaves the segment, the one that is the same tensor."""

    chains: Sequence[Chain]
    leaving: Sequence[str]


def applied(
    steps: Sequence[Step],
    shapes: Sequence[Sequence[int]],
    xs: Sequence[Tensor],
    entering: Sequence[Change],
    shared: Shared,
    index: Index,
    inexact: list[Tensor],
) -> dict[int, Change]:
    """The changes that are left after the steps, by their places."""
    changes = dict(enumerate(entering))
    for number, step in enumerate(steps):
        attrs = dict(step.attrs)
        bases, moved = [xs[place] for place in step.bases], [None if p is None else changes[p] for p in step.changes]
        function = functools.partial(OPERATORS[step.op], **attrs)
        site = Site(function, attrs, bases, moved, shapes[number], step.spare, shared, index, inexact)
        changes[len(entering) + number] = rule_for(step.op, step.jumps).apply(site)
        # Freed at once, their memory is used again while it is still in the cache.
        for place in step.done:
            del changes[place]
    return changes


def jumps(node: Node, moving: Sequence[bool], base: Base) -> bool:
    moved = [name for name, moves in zip(node.inputs, moving, strict=True) if moves]
    return node in base.steep or not all(base.values[name].is_floating_point() for name in (*moved, node.output))


@dataclass
class _Link:
    """A node, with the names of its operands' changes, which are None where they do not move."""

    node: Node
    jumps: bool
    sources: list[str | None]
    span: Span | None
    spare: list[int] = field(default_factory=list)

    @property
    def rule(self) -> Rule:
        return rule_for(self.node.op, self.jumps)


def schedule(segment: Segment, base: Base) -> Schedule:
    links: list[_Link] = []
    same = {name: name for name in segment.entering}
    for node in segment.nodes:
        sources = [same.get(name) for name in node.inputs]
        moving = [source is not None for source in sources]
        link = _Link(node, jumps(node, moving, base), sources, None)
        only = moving.index(True)
        if (
            sum(moving) == 1
            and only in link.rule.passes
            and _shape(node.inputs[only], base) == _shape(node.output, base)
        ):
            same[node.output] = same[node.inputs[only]]
        else:
            same[node.output] = node.output
            link.span = _span(node, link.rule, moving, base)
            links.append(link)
    leaving = [same[name] for name in segment.leaving]
    _find_spares(links, leaving, base)

    chains, wanted = [], set(leaving)
    for span, some in reversed(_cut(links)):
        chains.append(_chain(some, span, wanted, base))
        wanted.update(chains[-1].entering)
    return Schedule(chains[::-1], leaving)


def _shape(name: str, base: Base) -> Shape:
    return tuple(base.values[name].shape)


def _span(node: Node, rule: Rule, moving: Sequence[bool], base: Base) -> Span | None:
    attrs, first = dict(base.attrs[node]), _shape(node.inputs[0], base)
    if not all(base.values[name].numel() for name in node.inputs):
        return None
    if rule.fusion == "place":
        uses = zip(node.inputs, moving, rule.reads(moving), strict=True)
        used = [name for name, moves, read in uses if moves or read or not base.values[name].is_floating_point()]
        shape = _shape(node.output, base)
        # A change that is only broadcast is cheaper as a view.
        return Span(shape) if torch.broadcast_shapes(*(_shape(name, base) for name in used)) == shape else None
    if rule.fusion is None or not first:
        return None
    if rule.fusion == "axis":
        axes: Collection[int] = [attrs["axis"] % len(first)]
    else:
        axes = reduced_axes(len(first), attrs.get("axes"), attrs.get("noop_with_empty_axes", 0))
    long = tuple(sorted(axis for axis in axes if first[axis] > 1))
    return Span(first, rule.fusion, long) if long else None


def _find_spares(links: Sequence[_Link], leaving: Collection[str], base: Base) -> None:
    last_reader = {source: link for link in links for source in link.sources if source not in leaving}
    unshared: set[str | None] = set()
    for link in links:
        shape = _shape(link.node.output, base)
        for number, source in enumerate(link.sources):
            is_last = source in unshared and last_reader.get(source) is link and link.sources.count(source) == 1
            if is_last and _shape(link.node.inputs[number], base) == shape:
                link.spare.append(number)
        # A sum of two changes is a new tensor, or a spare one.
        if link.rule.fresh or (len(link.sources) == 2 and link.rule.passes and None not in link.sources):
            unshared.add(link.node.output)
        else:
            unshared.difference_update(link.sources)


def _cut(links: Sequence[_Link]) -> list[tuple[Span | None, list[_Link]]]:
    runs: list[tuple[Span | None, list[_Link]]] = []
    for link in links:
        span, before = runs[-1] if runs else (None, [])
        if before and span is None and link.span is None:
            before.append(link)
        elif span is not None and link.span is not None and _continues(span, before, link):
            runs[-1] = link.span if link.span.axes else span, [*before, link]
        else:
            runs.append((link.span, [link]))
    return runs


def _continues(span: Span, before: Sequence[_Link], link: _Link) -> bool:
    assert link.span is not None
    # A mean is finished only after its chain.
    reads_mean = any(other.rule.fusion == "mean" and other.node.output in link.sources for other in before)
    agrees = link.span == span or not link.span.axes or not span.axes
    return link.span.shape == span.shape and agrees and not reads_mean


def _chain(links: Sequence[_Link], span: Span | None, wanted: Collection[str], base: Base) -> Chain:
    made = [link.node.output for link in links]
    read = dict.fromkeys(source for link in links for source in link.sources if source is not None)
    entering = [name for name in read if name not in made]
    places = {name: place for place, name in enumerate([*entering, *made])}
    bases = list(dict.fromkeys(name for link in links for name in link.node.inputs))
    last_reader = {source: link for link in links for source in link.sources if source and source not in wanted}
    steps = [
        Step(
            op=link.node.op,
            jumps=link.jumps,
            attrs=base.attrs[link.node],
            bases=tuple(bases.index(name) for name in link.node.inputs),
            changes=tuple(None if source is None else places[source] for source in link.sources),
            spare=tuple(link.spare),
            done=tuple(places[name] for name, last in last_reader.items() if last is link),
        )
        for link in links
    ]
    return Chain(
        steps=tuple(steps),
        shapes=tuple(_shape(name, base) for name in made),
        bases=tuple(bases),
        entering=tuple(entering),
        leaving={name: places[name] for name in made if name in wanted},
        finished=tuple(name for name in entering if name not in wanted),
        span=span,
    )
