"""The driver: one base pass, and then stacks of probes through the rules."""

import functools
import math
from collections.abc import Callable

import torch

from ...core.probes import Probes
from ..engine import Engine, Group, Pass, Scorer, Tensors
from ..hardware import Hardware
from . import base
from .change import Change, widened
from .kernels import Compile, Kernels, rule_for
from .precision import Precision
from .program import Program, Unsupported
from .route import route

_LARGEST_JUMP = 1e3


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
        self.program, self.hardware, self.device = program, hardware, hardware.device
        self.precision, self.kernels = Precision(carry), Kernels(compile)
        self.route = functools.lru_cache(4096)(functools.partial(route, program))

        values = base.run(program, trial, {}, {}).values
        if any(value.is_floating_point() and value.dtype != torch.float32 for value in values.values()):
            raise NotImplementedError("it computes in another float type than float32")
        nodes = program.moved_by([*program.tunable, *(name for name, x in trial.items() if x.is_floating_point())])
        discrete = {node.output for node in nodes if not values[node.output].is_floating_point()}
        switched = [name for node in nodes if node.op == "Where" and node.inputs[0] in discrete for name in node.inputs]
        # D would be the jump over μ, and what it jumped from or to would be lost in its rounding.
        if not all(values[name].float().abs().max() < _LARGEST_JUMP for name in switched):
            raise Unsupported("the data switches values to a huge or infinite one, as a moving mask does")
        reading = [n for n in nodes if rule_for(n.op, not discrete.isdisjoint((*n.inputs, n.output))).reads_base]
        kept = {name for node in reading for name in node.inputs}
        self._done = base.last_uses(program, kept)
        rows = len(next(iter(trial.values())))
        self.kept_per_row = sum(values[name].numel() for name in kept - program.constants.keys()) // rows

    def run(self, inputs: Tensors, offset: Tensors, probes: Probes | None = None) -> "DifferencePass":
        @functools.cache
        def by_passes() -> Pass:
            there = ({name: x.to(self._general.device) for name, x in given.items()} for given in (inputs, offset))
            return self._general.run(next(there), next(there), probes)

        return DifferencePass(self, base.run(self.program, inputs, offset, self._done), by_passes)


class DifferencePass:
    def __init__(self, engine: DifferenceEngine, computed: base.Base, by_passes: Callable[[], Pass]) -> None:
        self._engine, self._base, self._by_passes = engine, computed, by_passes
        self.output = computed.values[engine.program.output]

    def stack(self, group: Group) -> int:
        values = self._base.values
        # A transpose is a view, and leaves a pinned weight pinned.
        nodes = [
            node for segment in self._engine.route(group.names) for node in segment.nodes if node.op != "Transpose"
        ]
        largest = max((values[node.output].numel() for node in nodes), default=1)
        return self._engine.hardware.stack(largest, sum(2 * values[n].numel() for n in group.names if group.vectors))

    def differences(self, group: Group, probes: slice, mu: float, scorer: Scorer) -> torch.Tensor:
        def walk(probes: slice, carry: torch.dtype, scale: float, peaks: list[float] | None) -> torch.Tensor:
            # The rules see only μ·D, so D may be scaled at will if μ makes up for it.
            step = torch.tensor(abs(mu) / scale, dtype=torch.float32, device=self._engine.device)
            d = self._walk(group, probes, math.copysign(scale, mu), step, carry, peaks)
            return scorer.differences(self.output.double() + step.double() * d.double())

        kind = (
            group.names,
            bool(group.vectors),
            round(math.log10(abs(mu))),
            len(self.output).bit_length(),
            scorer.kind,
        )
        found = self._engine.precision.differences(kind, probes, walk)
        if found.isfinite().all() or not self.output.isfinite().all():
            return found
        # A model can pass through an infinity and come back, as 1/(1 + exp(x)) does. A difference cannot.
        here = Scorer(lambda probed: scorer.differences(probed.to(self.output.device)), scorer.kind)
        return self._by_passes().differences(group, probes, mu, here)

    def _walk(
        self, group: Group, probes: slice, size: float, mu: torch.Tensor, carry: torch.dtype, peaks: list[float] | None
    ) -> torch.Tensor:
        """The change of the output: [probes, *output]."""
        engine = self._engine
        changes, index = self._start(group, probes, size)
        for segment in engine.route(group.names):
            entering = [changes[segment.names[place]] for place in segment.entering]
            leaving = engine.kernels.run(segment, self._base, entering, index, mu, carry, may_compile=peaks is None)
            changes.update(zip((segment.names[place] for place in segment.leaving), leaving, strict=True))
            for name in segment.finished:
                del changes[name]
            if peaks is not None:
                peaks.extend(float(change.d.abs().max()) for change in leaving if change.d.is_floating_point())
        if engine.program.output not in changes:
            return self.output.new_zeros(probes.stop - probes.start, *self.output.shape)
        d, pins = changes[engine.program.output]
        return torch.vmap(lambda one, at: widened(Change(one, pins), self.output.shape, at))(d, index) if pins else d

    def _start(self, group: Group, probes: slice, size: float) -> tuple[dict[str, Change], list[torch.Tensor]]:
        """The changes of the probed tensors themselves, and for coordinates their index along each axis."""
        values = self._base.values
        if group.coordinates is None:
            assert group.vectors is not None
            vectors = {name: group.vectors(probes, name, values[name]) for name in group.names}
            return {name: Change(d if size == 1 else d * size) for name, d in vectors.items()}, []
        (name,) = group.names
        shape, flat = values[name].shape, group.coordinates[probes].to(self._engine.device)
        index = [(flat // math.prod(shape[axis + 1 :]) % length)[:, None] for axis, length in enumerate(shape)]
        pins = tuple((axis - len(shape), axis) for axis, length in enumerate(shape) if length > 1)
        return {name: Change(values[name].new_full((len(flat), *[1] * len(shape)), size), pins)}, index
