"""The way that a group of probes takes through a program, cut into segments that are compiled apart.

A segment is one product and the cheap nodes after it. Names do not enter its form, so the repeated blocks of a
network share their compiled code, as do all the routes through a block.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from .program import Node, Program

_PRODUCTS = ("Conv", "MatMul")


@dataclass(frozen=True, eq=False)
class Segment:
    """`names` numbers the values in order of first use; `wiring` gives each node's operands and output by number."""

    position: int  # of its first node in the program
    nodes: tuple[Node, ...]
    names: tuple[str, ...]
    wiring: tuple[tuple[tuple[int, ...], int], ...]
    entering: tuple[int, ...]  # the changes that come from earlier segments
    leaving: tuple[int, ...]  # the changes that later ones need
    finished: tuple[str, ...]  # the changes that they do not


def route(program: Program, sources: Collection[str]) -> list[Segment]:
    runs: list[list[Node]] = []
    for node in program.moved_by(sources):
        # What is done to a weight before it meets the data is too little for a segment.
        if not runs or (node.op in _PRODUCTS and any(other.output in program.from_data for other in runs[-1])):
            runs.append([])
        runs[-1].append(node)
    moving = {*sources, *(node.output for nodes in runs for node in nodes)}
    wanted, segments = {program.output}, []
    for nodes in reversed(runs):
        segments.append(_segment(program.positions[nodes[0]], nodes, moving, wanted))
        wanted.update(name for node in nodes for name in node.inputs)
    return segments[::-1]


def _segment(position: int, nodes: Sequence[Node], moving: Collection[str], wanted: Collection[str]) -> Segment:
    names = tuple(dict.fromkeys(name for node in nodes for name in (*node.inputs, node.output)))
    number = {name: place for place, name in enumerate(names)}
    made = {node.output for node in nodes}
    entering = [name for name in names if name in moving and name not in made]
    return Segment(
        position=position,
        nodes=tuple(nodes),
        names=names,
        wiring=tuple((tuple(number[name] for name in node.inputs), number[node.output]) for node in nodes),
        entering=tuple(number[name] for name in entering),
        leaving=tuple(number[name] for name in names if name in made and name in wanted),
        finished=tuple(name for name in entering if name not in wanted),
    )
