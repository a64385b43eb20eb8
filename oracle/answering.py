"""Answering a checked query: rows in chunks that fit, and probes in stacks."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from ..core import losses
from ..core.offset import with_scales
from ..core.probes import WeightDirections
from ..core.query import Answer, Query
from ..protos.errors import TooLarge, WrongShape
from .difference import DifferenceEngine
from .engine import Group, Pass, Scorer, Tensors, groups
from .general import GeneralEngine
from .model import Model

_MOST_ROWS = 16_384


@dataclass(frozen=True)
class Plan:
    model: Model
    query: Query
    engine: DifferenceEngine | GeneralEngine
    chunk: int


def plan(model: Model, query: Query) -> Plan:
    """Choose the engine and the rows to run at once. What cannot be done is refused here, before it is charged."""
    if isinstance(query.probes, WeightDirections):
        query = replace(query, probes=with_scales(query.probes, model.description))
    engine = model.difference if model.difference and query.probes is not None else model.general
    facts, fixed = model.prepared.survey, model.prepared.trial.fixed_rows
    growth = max(x[0].numel() * facts.rows / facts.size(name) for name, x in query.inputs.items())
    kept = 0 if query.probes is None else engine.hardware.compute(lambda: engine.kept_per_row)
    sizes = math.ceil(facts.largest_per_row * growth), math.ceil(kept * growth)
    fitting, together = engine.hardware.rows_that_fit(*sizes), 1 if facts.independent_rows else query.rows
    if fixed and together > 1 and query.rows != fixed:
        raise WrongShape(f"the model mixes its rows, and takes exactly {fixed} of them")
    if together > fitting:
        # The exact figure would tell the size of the hidden activations.
        most = f"send at most {1 << fitting.bit_length() - 1:,} rows" if fitting else "send smaller rows"
        why = "the model's rows depend on one another, and this many" if fitting else "rows of this size"
        raise TooLarge(f"{why} do not fit in the oracle's memory; {most}")
    chunk = min(engine.hardware.rows(*sizes), _MOST_ROWS) if facts.independent_rows else query.rows
    # Chunks of about one size need fewer compiled kernels than full ones and a remainder.
    return Plan(model, query, engine, fixed or math.ceil(query.rows / math.ceil(query.rows / chunk)))


def answer(plan: Plan, offset: Tensors) -> Iterator[Answer]:
    """Blocks of the answer. One comes after every piece of work, though it may be empty, so that a caller can stop."""
    query, engine = plan.query, plan.engine
    compute = engine.hardware.compute
    offset = {name: delta.to(engine.device) for name, delta in offset.items()}
    sums = None if query.per_row else torch.zeros(query.differences_shape, dtype=torch.float64)
    for first_row in range(0, query.rows, plan.chunk):
        chunk = compute(functools.partial(_Chunk, plan, offset, first_row))
        yield compute(chunk.unprobed) if query.wants_base else Answer()
        first = 0
        for group in groups(query.probes, first_row) if query.probes is not None else ():
            stack = chunk.run.stack(group) if group.count else 1
            stack = math.ceil(group.count / math.ceil(group.count / stack)) if group.count else 1
            for start in range(0, group.count, stack):
                probes = slice(start, min(start + stack, group.count))
                block, at = compute(functools.partial(chunk.differences, group, probes)), first + start
                if sums is None:
                    yield Answer(differences=block.float(), first_row=first_row, first_probe=at)
                    continue
                total = sums[at : at + len(block)].add_(block)
                last = first_row + plan.chunk >= query.rows
                yield Answer(differences=(total / query.rows).float(), first_probe=at) if last else Answer()
            first += group.count
        del chunk


class _Chunk:
    """The pass over some of a query's rows."""

    def __init__(self, plan: Plan, offset: dict[str, torch.Tensor], first_row: int) -> None:
        query, device = plan.query, plan.engine.device
        self._query, self._first_row, self._head = query, first_row, plan.model.prepared.head
        self._rows = min(plan.chunk, query.rows - first_row)
        taken: slice | torch.Tensor = slice(first_row, first_row + self._rows)
        if plan.model.prepared.trial.fixed_rows:
            # A short chunk is filled up with its last row, whose extra answers are dropped.
            taken = torch.arange(first_row, first_row + plan.chunk).clamp(max=query.rows - 1)
        inputs = {name: x[taken].to(device) for name, x in query.inputs.items()}
        self.run: Pass = plan.engine.run(inputs, offset, query.probes)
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

    def differences(self, group: Group, probes: slice) -> torch.Tensor:
        """float64 [probes, sides, rows], or their sums over the rows."""
        query = self._query
        scorer = Scorer(self._score, (query.loss, query.per_row))
        sides = (query.mu, -query.mu) if query.central else (query.mu,)
        return torch.stack([self.run.differences(group, probes, mu, scorer) for mu in sides], 1).cpu()

    def _score(self, probed: torch.Tensor) -> torch.Tensor:
        differences = self._loss(probed[:, : self._rows]) - self._losses
        return differences if self._query.per_row else differences.sum(1, keepdim=True)
