"""Answering a checked query: rows in chunks that fit, and probes in stacks."""

import functools
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, RuntimeException

from ...core.plugin import summed
from ...core.query import Answer
from ...protos.errors import TooLarge
from ..allocator import sparing
from ..engine import Group, Tensors, stacks
from ..hardware import is_out_of_memory
from .chooser import Choice
from .chunk import Chunk, Way
from .plan import Plan

# While short queries are waiting, a piece of work is so many times smaller.
_HASTE = 8


def answer(plan: Plan, offset: Tensors) -> Iterator[Answer]:
    """Blocks of the answer. One comes after every piece of work, though it may be empty, so that a caller can stop.

    `offset` is by the names that callers know. Advance this inside `Hardware.compute`.
    """
    real, device = plan.model.real_names, plan.engine.device
    own = {real.get(name, name): delta.to(device) for name, delta in offset.items()}
    whole = summed({name: x.to(device) for name, x in plan.mount.offset.items()}, own)
    blocks = _Answering(plan, whole).blocks()
    yield from iter(sparing()(lambda: next(blocks, None)), None) if plan.tight else blocks


class _Answering:
    """Out of memory, it goes on from the same place with half the stack; and with one probe, with half the rows."""

    def __init__(self, plan: Plan, offset: Tensors) -> None:
        self._plan, self._query, self._offset = plan, plan.query, offset
        is_summed = plan.query.probes is not None and not plan.query.per_row
        self._sums = torch.zeros(plan.query.differences_shape, dtype=torch.float64) if is_summed else None
        self._most_rows, self._most_probes = plan.chunk, sys.maxsize

    def blocks(self) -> Iterator[Answer]:
        query, prepared = self._query, self._plan.model.prepared
        divisible = prepared.survey.independent_rows and not prepared.trial.fixed_rows
        waiting = [_Rest(0, query.rows, query.wants_base)]
        while waiting:
            rest = waiting.pop()
            most = self._most_rows
            if divisible and query.probes is None and self._is_hurried():
                most = math.ceil(most / _HASTE)
            if rest.rows > most:
                waiting.append(replace(rest, first_row=rest.first_row + most, rows=rest.rows - most))
                rest.rows = most
            try:
                yield from self._rows(rest)
                continue
            except (MemoryError, RuntimeError, Fail, RuntimeException) as error:
                if not is_out_of_memory(error):
                    raise
            # Only here has the error let go of the tensors of the failed attempt.
            self._plan.model.offsets.clear()
            self._plan.model.held.clear()
            self._plan.engine.hardware.release_memory()
            if rest.stack > 1:
                self._most_probes = rest.stack // 2
            elif divisible and rest.rows > 1:
                self._most_rows, self._most_probes = math.ceil(rest.rows / 2), sys.maxsize
            else:
                raise TooLarge("the oracle is out of memory for this query; send fewer or smaller rows, or try later")
            waiting.append(rest)

    def _rows(self, rest: "_Rest") -> Iterator[Answer]:
        """Keeps `rest` up to date, for it to be taken up again after an error."""
        rest.stack = 0
        plan, held = self._plan, self._plan.model.held
        rows = slice(rest.first_row, rest.first_row + rest.rows)
        if self._query.probes is None:
            yield self._counted(Chunk(plan, self._offset, rows).unprobed(Way.PLAIN), rest.rows)
            return
        size = rest.rows * plan.kept_bytes_a_row + sum(delta.nbytes for delta in self._offset.values())

        def started() -> Choice:
            return plan.model.chooser.choice(Chunk(plan, self._offset, rows))

        def choice() -> Choice:
            return held.get(self, size, started)

        def most(hurried: bool, group: Group) -> int:
            return min(math.ceil(choice().stack(group) / (_HASTE if hurried else 1)), self._most_probes)

        try:
            unprobed = self._counted(choice().unprobed(), rest.rows) if rest.unprobed else Answer()
            rest.unprobed = False
            yield unprobed
            while rest.probe < len(self._query.probes):
                hurried = self._is_hurried()
                for stack in stacks(self._groups_left(rest), functools.partial(most, hurried)):
                    rest.stack = sum(group.count for group in stack)
                    differences = choice().differences(stack)
                    yield self._counted(self._block(differences, rest), rest.stack * differences.shape[1] * rest.rows)
                    rest.probe += rest.stack
                    if self._is_hurried() != hurried:
                        break
        finally:
            held.drop(self)

    def _is_hurried(self) -> bool:
        # The size of a batch can change its last bits.
        return not self._plan.model.deterministic and self._plan.hurried()

    def _counted(self, block: Answer, evaluations: int) -> Answer:
        self._plan.effort.evaluations += evaluations
        return block

    def _groups_left(self, rest: "_Rest") -> Iterator[Group]:
        done = rest.probe
        for group in self._plan.groups(rest.first_row):
            if group.count > done:
                yield group.part(done, group.count)
            done = max(0, done - group.count)

    def _block(self, differences: torch.Tensor, rest: "_Rest") -> Answer:
        if self._sums is None:
            return Answer(differences=differences.float(), first_row=rest.first_row, first_probe=rest.probe)
        total, rows = self._sums[rest.probe : rest.probe + len(differences)].add_(differences), self._query.rows
        last = rest.first_row + rest.rows == rows
        return Answer(differences=(total / rows).float(), first_probe=rest.probe) if last else Answer()


@dataclass
class _Rest:
    """What is still to be answered about some rows: the unprobed pass, and the probes from `probe` on."""

    first_row: int
    rows: int
    unprobed: bool
    probe: int = 0
    stack: int = 0  # the size of the last that was tried
