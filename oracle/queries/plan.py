"""How a checked query will be run: on which engine, and the pass over each chunk of its rows."""

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch

from ...core import losses
from ...core.offset import with_scales
from ...core.probes import InputDirections, InputProbes, Probes, WeightCoordinates, WeightDirections
from ...core.query import Answer, Query
from ...protos.errors import TooLarge, WrongShape
from ..difference import DifferenceEngine
from ..engine import Group, Pass, Scorer, Stack, Tensors, evenly, groups
from ..general import GeneralEngine
from ..model import Model
from ..mounting import FrontedPass, Mount
from . import subtracting

_MOST_ROWS = 16_384
# An audit runs on one row, or on a few where rows mix. For each, it takes so many evaluations to win its cost back.
_MIXED_ROWS, _WORTH_DIRECTIONS, _WORTH_INPUTS = 4, 12, 48


@dataclass(frozen=True)
class Plan:
    """With a `rounding`, the probes are first tried as plain passes."""

    model: Model
    query: Query
    engine: DifferenceEngine | GeneralEngine
    chunk: int
    mount: Mount
    kept_bytes_a_row: int
    rounding: float | None = None

    def groups(self, first_row: int) -> Iterator[Group]:
        """The probes by the graph's own names. Seeded signs stay keyed by the name that the caller knows."""
        for group in groups(self.query.probes, first_row) if self.query.probes is not None else ():
            yield _renamed(group, self.model.real_names) if self.model.real_names else group


def _renamed(group: Group, real: Mapping[str, str]) -> Group:
    shown, source = {real.get(name, name): name for name in group.names}, group.source
    renamed = None if source is None else lambda some, name, x: source(some, shown[name], x)
    return replace(group, names=tuple(shown), source=renamed)


def plan(model: Model, query: Query, mount: Mount | None = None) -> Plan:
    """Choose the engine and the rows to run at once. What cannot be done is refused here, before it is charged."""
    if isinstance(query.probes, WeightDirections):
        query = replace(query, probes=with_scales(query.probes, model.description))
    mount = mount or model.mounts[""]
    plain = query.probes is None or probes_front_ends(query, mount)
    engine = model.general if plain else model.difference or model.general
    facts, fixed = model.prepared.survey, model.prepared.trial.fixed_rows
    growth = facts.growth(query.inputs)
    kept = 0 if plain else model.kept_per_row
    sizes = math.ceil(facts.largest_per_row * growth), math.ceil(kept * growth)
    fitting, together = engine.hardware.rows_that_fit(*sizes), 1 if facts.independent_rows else query.rows
    if fixed and together > 1 and query.rows != fixed:
        raise WrongShape(f"the model mixes its rows, and takes exactly {fixed} of them")
    if together > fitting:
        # The exact figure would tell the size of the hidden activations.
        most = f"send at most {1 << fitting.bit_length() - 1:,} rows" if fitting else "send smaller rows"
        why = "the model's rows depend on one another, and this many" if fitting else "rows of this size"
        raise TooLarge(f"{why} do not fit in the oracle's memory; {most}")
    best = engine.hardware.rows(*sizes, *_sharing(model, query.probes))
    chunk = min(best, _MOST_ROWS) if facts.independent_rows else query.rows
    rows = query.rows * max(query.draws, query.label_draws)
    # Chunks of about one size need fewer compiled kernels than full ones and a remainder.
    return Plan(model, query, engine, fixed or next(evenly(rows, chunk)).stop, mount, 4 * sizes[1])


def _sharing(model: Model, probes: Probes | None) -> tuple[int, int]:
    """How many probes of a group can share their products, and the values that each makes anew for every chunk."""
    if isinstance(probes, WeightDirections):
        return 1, sum(model.description.tunable[name].size for name in probes.scales)
    return 1 if probes is None else len(probes) // max(1, sum(group.count > 0 for group in groups(probes, 0))), 0


def audited(plan: Plan, offset: Tensors) -> Plan:
    """The plan with plain passes, if they would be faster by more than their audit takes, and if they pass it."""
    model, query, probes = plan.model, plan.query, plan.query.probes
    if not model.may_subtract or plan.engine is not model.difference or model.prepared.trial.fixed_rows:
        return plan
    # The two sides of a central probe also give the curvature, which is far smaller than either.
    if not probes or isinstance(probes, WeightCoordinates) or query.central:
        return plan
    rows = 1 if model.prepared.survey.independent_rows else min(query.rows, _MIXED_ROWS)
    if query.evaluations < rows * (_WORTH_DIRECTIONS if isinstance(probes, WeightDirections) else _WORTH_INPUTS):
        return plan
    if isinstance(probes, InputProbes):
        if not subtracting.keeps_steps(query.inputs[probes.input], query.mu):
            return plan
        # This probe moves every value, so it meets all the rounding that any other can.
        probes = InputDirections(probes.input, [0])
    first = next(replace(plan, query=replace(query, probes=probes)).groups(0))
    inputs = plan.mount.fronted(subtracting.largest_rows(query.inputs, rows))
    found = subtracting.rounding((model.general, plan.engine), inputs, offset, probes, first, query.mu)
    return replace(plan, rounding=found)


def probes_front_ends(query: Query, mount: Mount) -> bool:
    return isinstance(query.probes, InputProbes) and any(f.input == query.probes.input for f in mount.front_ends)


class Chunk:
    """The pass over some of a query's rows."""

    def __init__(self, plan: Plan, offset: Tensors, first_row: int, rows: int) -> None:
        query, device = plan.query, plan.engine.device
        self._query, self._first_row, self._head = query, first_row, plan.model.prepared.head
        self._rows = rows
        taken: slice | torch.Tensor = slice(first_row, first_row + self._rows)
        if plan.model.prepared.trial.fixed_rows:
            # A short chunk is filled up with its last row, whose extra answers are dropped.
            taken = torch.arange(first_row, first_row + plan.chunk).clamp(max=query.rows - 1)
        inputs = {name: x[taken].to(device) for name, x in query.inputs.items()}
        if probes_front_ends(query, plan.mount):
            self.run: Pass = FrontedPass(plan.model.general, plan.mount, inputs, offset)
        elif plan.rounding is None:
            self.run = plan.engine.run(plan.mount.fronted(inputs), offset, query.probes)
        else:
            given = plan.mount.fronted(inputs), offset, query.probes
            exact = functools.partial(plan.engine.run, *given)
            self.run = subtracting.Subtracted(plan.model.general.run(*given), exact, plan.rounding)
        self._output = self.run.output[: self._rows]
        if query.targets is not None:
            targets = query.targets[first_row : first_row + self._rows].to(device)
            self._loss = functools.partial(plan.model.losses[query.loss], self._head, targets=targets)
            self._losses = self._loss(self._output)

    def unprobed(self) -> Answer:
        query, scores = self._query, self._head.scores(self._output)
        return Answer(
            labels=losses.labels(scores).cpu() if query.want_labels else None,
            losses=self._losses.cpu() if query.want_losses else None,
            outputs=self._head.outputs(scores).float().cpu() if query.want_outputs else None,
            first_row=self._first_row,
        )

    def differences(self, stack: Stack) -> torch.Tensor:
        """float64 [probes, sides, rows], or their sums over the rows."""
        query = self._query
        scorer = Scorer(self._score, (query.loss, query.per_row))
        sides = (query.mu, -query.mu) if query.central else (query.mu,)
        return torch.stack([self.run.differences(stack, mu, scorer) for mu in sides], 1).cpu()

    def _score(self, probed: torch.Tensor) -> torch.Tensor:
        differences = self._loss(probed[:, : self._rows]) - self._losses
        return differences if self._query.per_row else differences.sum(1, keepdim=True)
