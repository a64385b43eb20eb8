"""The driver: one base pass, and then stacks of probes through the rules."""

import functools
import itertools
import math
import sys
from collections.abc import Callable, Collection, Hashable

import torch

from ...core.probes import InputProbes, Probes
from ..engine import Engine, Group, Pass, Scorer, Stack, Tensors
from ..hardware import Hardware
from . import base
from .change import Change
from .kernels import Compile, Kernels
from .precision import Precision
from .program import Program, Unsupported
from .route import Segment, route
from .rules import rule_for
from .simplifying import one_token, pooled_first
from .walking import Party, starts, walk

_LARGEST_JUMP = 1e3
# A stack of coordinates starts as one, and goes through its wide layers in about so many parties.
_ROUNDS = 8


class DifferenceEngine:
    def __init__(
        self,
        program: Program,
        trial: Tensors,
        general: Engine,
        hardware: Hardware,
        carry: torch.dtype,
        compile: Compile,
    ) -> None:
        """`trial` is any batch: it shows which values are floats. `general` answers what the rules cannot."""
        self._general = general
        self.hardware, self.device = hardware, hardware.device
        self.precision, self.kernels = Precision(carry), Kernels(compile)
        self.program = program = pooled_first(one_token(program, base.run(program, trial, {}, {}).values))
        self.route = functools.lru_cache(4096)(functools.partial(route, program))

        values = base.run(program, trial, {}, {}).values
        self.trial_output = values[program.output]
        if any(value.is_floating_point() and value.dtype != torch.float32 for value in values.values()):
            raise NotImplementedError("it computes in another float type than float32")
        inputs = [name for name, x in trial.items() if x.is_floating_point()]
        nodes = program.moved_by([*program.tunable, *inputs])
        discrete = {node.output for node in nodes if not values[node.output].is_floating_point()}
        switched = [name for node in nodes if node.op == "Where" and node.inputs[0] in discrete for name in node.inputs]
        # D would be the jump over μ, and what it jumped from or to would be lost in its rounding.
        if not all(values[name].float().abs().max() < _LARGEST_JUMP for name in switched):
            raise Unsupported("the data switches values to a huge or infinite one, as a moving mask does")
        kept = [_read_by_rules(program, sources, discrete) for sources in (program.tunable, inputs)]
        self._done_under_weights, self._done_under_inputs = (base.last_uses(program, names) for names in kept)
        tensors = ({id(values[name]): values[name] for name in names - program.constants.keys()} for names in kept)
        rows = len(next(iter(trial.values())))
        self.kept_per_row = max(sum(value.numel() for value in some.values()) for some in tensors) // rows

    def run(self, inputs: Tensors, offset: Tensors, probes: Probes | None = None) -> "DifferencePass":
        @functools.cache
        def by_passes() -> Pass:
            there = ({name: x.to(self._general.device) for name, x in given.items()} for given in (inputs, offset))
            return self._general.run(next(there), next(there), probes)

        done = self._done_under_inputs if isinstance(probes, InputProbes) else self._done_under_weights
        return DifferencePass(self, base.run(self.program, inputs, offset, done), by_passes)


def _read_by_rules(program: Program, sources: Collection[str], discrete: set[str]) -> set[str]:
    nodes, read = program.moved_by(sources), set[str]()
    moving = {*sources, *(node.output for node in nodes)}
    for node in nodes:
        rule = rule_for(node.op, not discrete.isdisjoint((*node.inputs, node.output)))
        read.update(itertools.compress(node.inputs, rule.reads([name in moving for name in node.inputs])))
    return read


class DifferencePass:
    def __init__(self, engine: DifferenceEngine, computed: base.Base, by_passes: Callable[[], Pass]) -> None:
        self._engine, self._base, self._by_passes = engine, computed, by_passes
        self.output = computed.values[engine.program.output]
        whole = (x for name, x in computed.values.items() if name in engine.program.from_data and any(x.stride()))
        self._kept = sum({x.data_ptr(): x.numel() for x in whole}.values())
        # Of each value, the largest that it or any value after it has. A weight's view keeps it pinned, and is small.
        values, self._largest = computed.values, dict[str, int]()
        for node in reversed(engine.program.nodes):
            own = 1 if node.op == "Transpose" else values[node.output].numel()
            for name in node.inputs:
                self._largest[name] = max(own, self._largest.get(node.output, 1), self._largest.get(name, 1))

    def stack(self, group: Group) -> int:
        own = sum(2 * self._base.values[name].numel() for name in group.names if group.source)
        largest = max(self._largest.get(name, 1) for name in group.names)
        return self._engine.hardware.stack(largest, own, kept=self._kept, rounds=1 if group.source else _ROUNDS)

    def differences(self, stack: Stack, mu: float, scorer: Scorer) -> torch.Tensor:
        def scored(stack: Stack, carry: torch.dtype, scale: float, peaks: torch.Tensor | None) -> torch.Tensor:
            # The rules see only μ·D, so D may be scaled at will if μ makes up for it.
            step = torch.tensor(abs(mu) / scale, dtype=torch.float32, device=self._engine.device)
            d = self._walk(stack, math.copysign(scale, mu), step, carry, peaks)
            return scorer.differences(self.output.double() + step.double() * d.double())

        def kind(group: Group) -> Hashable:
            size = round(math.log10(abs(mu))), len(self.output).bit_length()
            return group.names, bool(group.source), size, scorer.kind

        found = self._engine.precision.differences(stack, kind, scored)
        if found.isfinite().all() or not self.output.isfinite().all():
            return found
        # A model can pass through an infinity and come back, as 1/(1 + exp(x)) does. A difference cannot.
        here = Scorer(lambda probed: scorer.differences(probed.to(self.output.device)), scorer.kind)
        singles = [group.part(number, number + 1) for group in stack for number in range(group.count)]
        lost = ~found.isfinite().flatten(1).all(1)
        again = self._by_passes().differences([*itertools.compress(singles, lost.tolist())], mu, here)
        found[lost] = found[lost].where(found[lost].isfinite(), again)
        return found

    def _walk(
        self, stack: Stack, size: float, mu: torch.Tensor, carry: torch.dtype, peaks: torch.Tensor | None
    ) -> torch.Tensor:
        engine, values = self._engine, self._base.values

        def step(party: Party, entering: list[Change]) -> list[Change]:
            segment = party.way[0]
            leaving = engine.kernels.run(
                segment, self._base, entering, party.index, mu, carry, may_compile=peaks is None
            )
            for d, _ in leaving:
                if peaks is not None and d.is_floating_point():
                    own = d[..., None].abs().amax(list(range(1, d.ndim + 1))).cpu()
                    peaks[party.places] = torch.maximum(peaks[party.places], own)
            return leaving

        def most(segment: Segment) -> int:
            """While only weights enter, the changes are thin."""
            if not any(segment.names[place] in engine.program.from_data for place in segment.entering):
                return sys.maxsize
            return engine.hardware.stack(max(values[node.output].numel() for node in segment.nodes))

        return walk(starts(stack, values, size, engine.route), step, most, engine.program.output, self.output)
