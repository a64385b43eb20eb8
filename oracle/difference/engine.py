"""The driver: one base pass, and then stacks of probes through the rules."""

import itertools
import math
import sys
from collections import Counter
from collections.abc import Collection, Sequence

import torch

from ...core.probes import InputProbes, Probes
from ..engine import Group, Stack, Tensors
from ..hardware import Hardware
from . import base
from .chains import jumps
from .change import Change, Shared
from .kernels import Compile, Kernels
from .passes import Float64Pass
from .program import Node, Program
from .route import Routes, Segment
from .rules import SATURATING, rule_for
from .running import Plans, Runner
from .simplifying import fusable_together, one_token, pooled_first
from .walking import Party, starts, walk

# A stack of coordinates starts as one, and goes through its wide layers in about so many parties.
_ROUNDS = 8


class DifferenceEngine:
    def __init__(self, program: Program, trial: Tensors, hardware: Hardware, compile: Compile) -> None:
        """`trial` is any batch: it shows the ranks of values, and which are floats."""
        self.hardware, self.device = hardware, hardware.device
        values = base.run(program, trial, {}, {}).values
        program = pooled_first(one_token(program, values))
        computed = base.run(program, trial, {}, {})
        values = computed.values
        self.program = program = fusable_together(program, values)
        self.routes, self.plans, self.kernels = Routes(program), Plans(), Kernels(compile)

        self.trial_output = values[program.output]
        if any(value.is_floating_point() and value.dtype != torch.float32 for value in values.values()):
            raise NotImplementedError("it computes in another float type than float32")
        inputs = [name for name, x in trial.items() if x.is_floating_point()]
        self._under_weights, self._under_inputs = (
            _Needs(program, some, computed) for some in (program.tunable, inputs)
        )
        kept = (needs.read - program.constants.keys() for needs in (self._under_weights, self._under_inputs))
        tensors = ({id(values[name]): values[name] for name in names} for names in kept)
        rows = len(next(iter(trial.values())))
        self.kept_per_row = max(sum(value.numel() for value in some.values()) for some in tensors) // rows

    def run(self, inputs: Tensors, offset: Tensors, probes: Probes | None = None) -> "DifferencePass":
        needs = self._under_inputs if isinstance(probes, InputProbes) else self._under_weights
        computed = base.run(self.program, inputs, offset, needs.done, needs.saturating)
        return DifferencePass(self, computed, needs.fragile or bool(computed.steep))

    def run_in_float64(self, inputs: Tensors, offset: Tensors) -> Float64Pass:
        return Float64Pass(self.program, inputs, offset)


class _Needs:
    """What the rules need of a base pass, when the `sources` move."""

    def __init__(self, program: Program, sources: Collection[str], trial: base.Base) -> None:
        nodes = program.moved_by(sources)
        moving = {*sources, *(node.output for node in nodes)}
        self.read: set[str] = set()
        self.saturating: set[Node] = set()
        self.fragile = False
        for node in nodes:
            moves = [name in moving for name in node.inputs]
            rule = rule_for(node.op, jumps(node, moves, trial))
            self.read.update(itertools.compress(node.inputs, rule.reads(moves)))
            self.fragile |= rule.fragile
            if node.op in SATURATING and not rule.fragile:
                self.saturating.add(node)
        self.done = base.last_uses(program, self.read)


class DifferencePass:
    """A `fragile` pass has rules that need more digits than 16 bits have."""

    def __init__(self, engine: DifferenceEngine, computed: base.Base, fragile: bool) -> None:
        program, values = engine.program, computed.values
        self._engine, self._values, self.fragile = engine, values, fragile
        self.output = values[program.output]
        shapes = tuple(values[name].shape for name in program.inputs), computed.steep
        self._runner = Runner(computed, shapes, engine.plans, engine.kernels)
        self._rounded: dict[int, torch.Tensor] = {}
        whole = (x for name, x in values.items() if name in program.from_data and any(x.stride()))
        self._kept = sum({x.data_ptr(): x.numel() for x in whole}.values())
        self._largest = engine.plans.get(("largest", shapes), lambda: _largest_ahead(program, values))

    def stack(self, group: Group) -> int:
        own = sum(2 * self._values[name].numel() for name in group.names if group.source)
        largest = max(1, *(self._largest[name] for name in group.names))
        return self._engine.hardware.stack(largest, own, kept=self._kept, rounds=1 if group.source else _ROUNDS)

    def probed(
        self,
        stack: Stack,
        mu: float,
        carry: torch.dtype = torch.float32,
        scale: float = 1.0,
        peaks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The probed outputs, from changes that are carried in `carry`, at `scale` times their size.

        A probe that the rules cannot answer exactly has NaNs. `peaks` is raised to each probe's largest change.
        """
        engine, count = self._engine, sum(group.count for group in stack)
        # The rules see only μ·D, so D may be scaled at will if μ makes up for it.
        shared = Shared(self.output.new_full((), abs(mu) / scale), carry, self._rounded)
        spoilt = self.output.new_zeros(count)

        def step(party: Party, entering: Sequence[Change]) -> list[Change]:
            inexact: list[torch.Tensor] = []
            leaving = self._runner.run(party.way[0], entering, party.index, shared, inexact)
            if inexact:
                marks = torch.where(torch.stack(inexact).any(0), torch.nan, 0.0)
                spoilt.index_add_(0, party.places_on(engine.device), marks)
            for d, _ in leaving:
                if peaks is not None and d.is_floating_point() and d.numel():
                    own = d[..., None].abs().amax(list(range(1, d.ndim + 1))).nan_to_num(0, 0)
                    peaks.scatter_reduce_(0, party.places_on(engine.device), own.float(), "amax")
            return leaving

        parties = starts(stack, self._values, math.copysign(scale, mu), engine.routes.starting_at)
        d = walk(parties, step, self._most, engine.program.output, self.output)
        return torch.addcmul(self.output.double(), d.double(), (shared.mu + spoilt).view(-1, *[1] * self.output.ndim))

    def _most(self, segment: Segment) -> int:
        """How many probes a segment takes at once. While only weights enter, the changes are thin."""
        if not any(name in self._engine.program.from_data for name in segment.entering):
            return sys.maxsize
        return self._engine.hardware.stack(max(self._values[node.output].numel() for node in segment.nodes))


def _largest_ahead(program: Program, values: Tensors) -> Counter[str]:
    """For each value, the size of the largest that follows from it. A weight's view keeps it pinned, and is small."""
    largest: Counter[str] = Counter()
    for node in reversed(program.nodes):
        own = 1 if node.op == "Transpose" else values[node.output].numel()
        for name in node.inputs:
            largest[name] = max(own, largest[node.output], largest[name])
    return largest
