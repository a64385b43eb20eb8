"""The way that a group of probes takes through a program, cut into segments: one product, and the nodes after it."""

import functools
import weakref
from collections.abc import Collection, Hashable
from dataclasses import dataclass

from .program import Node, Program

_PRODUCTS = ("Conv", "ConvTranspose", "MatMul")
_MOST_ROUTES = 4096


@dataclass(frozen=True, eq=False)
class Segment:
    position: int  # of its first node in the program
    nodes: tuple[Node, ...]
    entering: tuple[str, ...]  # the changes that come from earlier segments
    leaving: tuple[str, ...]  # the changes that later ones need
    finished: tuple[str, ...]  # the entering changes that they do not


class Routes:
    """The routes through one program. Where they run alike, they share their segments."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._segments: weakref.WeakValueDictionary[Hashable, Segment] = weakref.WeakValueDictionary()
        self.starting_at = functools.lru_cache(_MOST_ROUTES)(self._route)

    def _route(self, sources: Collection[str]) -> list[Segment]:
        program = self._program
        runs: list[list[Node]] = []
        for node in program.moved_by(sources):
            # What is done to a weight before it meets the data is too little for a segment.
            if not runs or (node.op in _PRODUCTS and any(other.output in program.from_data for other in runs[-1])):
                runs.append([])
            runs[-1].append(node)
        moving = {*sources, *(node.output for nodes in runs for node in nodes)}
        wanted, segments = {program.output}, []
        for nodes in reversed(runs):
            made = [node.output for node in nodes]
            read = dict.fromkeys(name for node in nodes for name in node.inputs)
            entering = tuple(name for name in read if name in moving and name not in made)
            leaving = tuple(name for name in made if name in wanted)
            finished = tuple(name for name in entering if name not in wanted)
            fields = program.positions[nodes[0]], tuple(nodes), entering, leaving, finished
            segments.append(self._segments.setdefault(fields, Segment(*fields)))
            wanted.update(read)
        return segments[::-1]
