"""Some of a query's rows, and the differences that each way gives for them."""

import enum
import functools
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from ...core import losses
from ...core.devices import to_device
from ...core.query import Answer
from ..difference.engine import DifferencePass
from ..engine import Pass, Stack, Tensors, stacks
from ..mounting import FrontedPass

if TYPE_CHECKING:
    from .plan import Plan


class Way(enum.Enum):
    PLAIN = "plain passes"
    NARROW = "differences in 16 bits"
    FLOAT32 = "differences in float32"
    FLOAT64 = "plain passes in float64"


class Part(NamedTuple):
    """Probes that take one way. In 16 bits, their changes are carried at `scale` times their size."""

    stack: Stack
    way: Way
    scale: float = 1.0


class Found(NamedTuple):
    """`differences` is float64 [probes, sides, rows], or their sums over the rows.

    A probe is `lost` if it made a finite output NaN or infinite, which is also how the rules say that they cannot
    answer it. `peaks` has each probe's largest change, where that was asked for.
    """

    differences: torch.Tensor
    lost: torch.Tensor
    peaks: torch.Tensor


class Chunk:
    """`rows` are places in the query. A pass is run when a way first needs it, and `setup` keeps its seconds."""

    def __init__(self, plan: "Plan", offset: Tensors, rows: slice | torch.Tensor) -> None:
        query = plan.query
        self.plan, self.offset = plan, offset
        self.first_row = rows.start if isinstance(rows, slice) else 0
        self.inputs = {name: x[rows] for name, x in query.inputs.items()}
        self.rows = len(next(iter(self.inputs.values())))
        self.setup: dict[Way, float] = {}
        self._targets = None if query.targets is None else query.targets[rows]
        self._passes: dict[Way, Pass] = {}
        self._losses: dict[Way, tuple[Callable[[torch.Tensor], torch.Tensor], torch.Tensor]] = {}

    def has_pass(self, way: Way) -> bool:
        return _pass_of(way) in self._passes

    def run(self, way: Way) -> Pass:
        way = _pass_of(way)
        if way not in self._passes:
            began = time.perf_counter()
            self._passes[way] = self._started(way)
            self.setup[way] = time.perf_counter() - began
        return self._passes[way]

    def output(self, way: Way) -> torch.Tensor:
        return self.run(way).output[: self.rows]

    def unprobed(self, way: Way) -> Answer:
        query, head = self.plan.query, self.plan.model.prepared.head
        scores = head.scores(self.output(way))
        return Answer(
            labels=losses.labels(scores).cpu() if query.want_labels else None,
            losses=self._loss(way)[1].cpu() if query.want_losses else None,
            outputs=head.outputs(scores).float().cpu() if query.want_outputs else None,
            first_row=self.first_row,
        )

    def loss_changes(self, way: Way, outputs: torch.Tensor) -> torch.Tensor:
        """From [probes, rows, ...] to [probes, rows]."""
        loss, unprobed = self._loss(way)
        return loss(outputs) - unprobed

    def differences(self, parts: Sequence[Part], *, with_peaks: bool = False) -> Found:
        """All the parts' passes are on one device, which is waited for once."""
        query, tables = self.plan.query, []
        sides = (query.mu, -query.mu) if query.central else (query.mu,)
        for part in parts:
            for stack in stacks(part.stack, self.run(part.way).stack):
                tables.append(self._table(part._replace(stack=stack), sides, with_peaks))
        table = torch.cat(tables).cpu()
        return Found(table[:, 2:].unflatten(1, (len(sides), -1)), table[:, 0] > 0, table[:, 1])

    def _table(self, part: Part, sides: Sequence[float], with_peaks: bool) -> torch.Tensor:
        """A row for each probe: whether it is lost, its peak, and its differences."""
        run, output = self.run(part.way), self.output(part.way)
        peaks = output.new_zeros(sum(group.count for group in part.stack))
        probe = run.probed
        if isinstance(run, DifferencePass):
            carry = self.plan.model.chooser.narrow if part.way is Way.NARROW else torch.float32
            probe = functools.partial(run.probed, carry=carry, scale=part.scale, peaks=peaks if with_peaks else None)
        lost, columns = torch.zeros_like(peaks, dtype=torch.bool), []
        for mu in sides:
            probed = probe(part.stack, mu)[:, : self.rows]
            lost |= (~probed.isfinite() & output.isfinite()).flatten(1).any(1)
            changes = self.loss_changes(part.way, probed)
            columns.append(changes if self.plan.query.per_row else changes.sum(1, keepdim=True))
        return torch.cat([lost[:, None].double(), peaks[:, None].double(), *columns], 1)

    def _started(self, way: Way) -> Pass:
        plan, model = self.plan, self.plan.model
        engine = model.general if way is Way.PLAIN or model.difference is None else model.difference
        inputs = self.inputs
        if (fixed := model.prepared.trial.fixed_rows) and fixed > self.rows:
            # A short chunk is filled up with its last row, whose extra answers are dropped.
            inputs = {name: x[torch.arange(fixed).clamp(max=self.rows - 1)] for name, x in inputs.items()}
        inputs, offset = (
            {name: to_device(x, engine.device) for name, x in some.items()} for some in (inputs, self.offset)
        )
        if plan.probes_front_ends:
            return FrontedPass(model.general, plan.mount, inputs, offset)
        if way is Way.FLOAT64 and model.difference is not None:
            return model.difference.run_in_float64(plan.mount.fronted(inputs), offset)
        return engine.run(plan.mount.fronted(inputs), offset, plan.query.probes)

    def _loss(self, way: Way) -> tuple[Callable[[torch.Tensor], torch.Tensor], torch.Tensor]:
        """The loss of each row as a function of the outputs, and its value for this way's own unprobed pass."""
        if _pass_of(way) not in self._losses:
            assert self._targets is not None
            model, output = self.plan.model, self.output(way)
            targets = to_device(self._targets, output.device)
            loss = functools.partial(model.losses[self.plan.query.loss], model.prepared.head, targets=targets)
            self._losses[_pass_of(way)] = loss, loss(output)
        return self._losses[_pass_of(way)]


def _pass_of(way: Way) -> Way:
    """Differences in any precision share one unprobed pass."""
    return Way.FLOAT32 if way is Way.NARROW else way
