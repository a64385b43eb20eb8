"""Freeing a batch size that an exporter baked in."""

import dataclasses
import logging
from collections.abc import Collection, Iterator

import numpy as np
import onnx_ir as ir
import torch

from ...core.description import FREE, Input
from ...core.trial import Trial, agree
from .graph import Editor, name_of, prune
from .rows_axis import RECURRENT, rows_axes
from .session import Session
from .survey import Survey, mixes_rows, survey

log = logging.getLogger(__name__)

_ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Where", "And", "Or")


def free_batch(model: ir.Model, trial: Trial, original: Session) -> ir.Model | None:
    """A copy that takes any number of rows, if it gives the original's answers."""
    facts = survey(model, trial)
    if not facts.independent_rows or mixes_rows(model.graph):
        return None
    freed = model.clone()
    try:
        _Rewrite(freed, facts, trial.inputs != trial.sized).run()
        session = Session(freed)
        return freed if all(_same_answers(session, original, sized) for sized in _sizes(trial, original)) else None
    except Exception as error:
        log.debug("the batch size stays fixed: %s", error)
        return None


def _same_answers(freed: Session, original: Session, trial: Trial) -> bool:
    batches = [trial.batch(), trial.wider(), trial.batch(seed=2)]
    expected = torch.cat([original.output(batch) for batch in batches])
    joined = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
    return all(
        agree(freed.output({name: x[:rows] for name, x in joined.items()}), expected[:rows], 1e-4)
        for rows in (1, len(expected))
    )


def _sizes(trial: Trial, original: Session) -> Iterator[Trial]:
    """The trial and, lest the rewrite bake in its other sizes, each of those doubled where the model takes that."""
    yield trial
    rank = max(len(spec.shape) for spec in trial.inputs)
    for doubled in (range(rank), *([axis] for axis in range(rank))):
        sized = tuple(_doubled(*pair, doubled) for pair in zip(trial.inputs, trial.sized, strict=True))
        if sized != trial.sized:
            larger = dataclasses.replace(trial, sized=sized)
            try:
                original(larger.batch())
            except Exception:
                continue
            yield larger


def _doubled(spec: Input, tried: Input, axes: Collection[int]) -> Input:
    shape = (2 * size if spec.shape[axis] == FREE and axis in axes else size for axis, size in enumerate(tried.shape))
    return dataclasses.replace(tried, shape=tuple(shape))


class _Rewrite:
    """Takes the number of rows out of the constants that hold it."""

    def __init__(self, model: ir.Model, facts: Survey, free_sizes: bool) -> None:
        self._graph, self._edit, self._facts, self._free_sizes = model.graph, Editor(model), facts, free_sizes
        self._axes = rows_axes(model.graph, facts)

    def run(self) -> None:
        for taken in self._graph.inputs:
            taken.shape = taken.shape and ir.Shape(["rows", *taken.shape[1:]])
        for node in list(self._graph):
            if node.outputs[0] not in self._axes:
                continue
            self._edit.before, shape = node, self._shape(node.outputs[0])
            if node.op_type in RECURRENT:
                self._drop_zero_states(node)
            elif shape and node.op_type in ("Reshape", "Expand") and len(node.inputs) > 1:
                self._reshape(node, shape)
            elif node.op_type == "GatherND":
                self._gather(node)
            elif node.op_type == "Concat" or (node.op_type in _ELEMENTWISE and self._facts.rows > 1):
                self._repeat_constants(node, shape)  # elsewhere a single row broadcasts
        prune(self._graph)

    def _reshape(self, node: ir.Node, shape: tuple[int, ...]) -> None:
        """In an Expand, 1 keeps the size that the data has."""
        edit, reshapes, axis = self._edit, node.op_type == "Reshape", self._axes[node.outputs[0]]
        if not self._free_sizes:
            node.replace_input_with(1, edit.integers([*shape[:axis], -1 if reshapes else 1, *shape[axis + 1 :]]))
        elif not axis and len(shape) > 1 and shape[0] % self._facts.rows == 0:
            each = edit.integers([shape[0] // self._facts.rows])
            leading = edit("Mul", self._rows(), each) if reshapes else edit.integers([1])
            rest = edit("Gather", node.inputs[1], edit.integers(range(1, len(shape))))
            node.replace_input_with(1, edit("Concat", leading, rest, axis=0))

    def _drop_zero_states(self, node: ir.Node) -> None:
        """Initial states that are left out are zeros, for any number of rows."""
        for place, state in enumerate(node.inputs[5:7], 5):
            tensor = ir.convenience.get_const_tensor(state) if state is not None else None
            if tensor is not None and not tensor.numpy().any():
                node.replace_input_with(place, None)

    def _gather(self, node: ir.Node) -> None:
        """x[arange(rows), columns], which is how transformers index an attention mask, becomes x[:, columns]."""
        data, indices = node.inputs
        if indices is None or (tensor := ir.convenience.get_const_tensor(indices)) is None:
            return
        pairs = tensor.numpy()
        if pairs.ndim > 1 and pairs.shape[-1] == 2 and len(pairs) == self._facts.rows:
            columns = self._edit.constant(np.array(pairs[0, ..., 1]))
            self._edit.reroute(node.outputs[0], lambda: self._edit("Gather", data, columns, axis=1))

    def _repeat_constants(self, node: ir.Node, made: tuple[int, ...]) -> None:
        """A constant with the baked-in rows, such as a class token, gets as many rows as the batch has."""
        edit = self._edit
        for place, value in enumerate(node.inputs):
            shape = () if value is None or value in self._axes else self._shape(value)
            if value is not None and len(shape) == len(made) > 1 and shape[0] == made[0] == self._facts.rows:
                if shape[0] > 1 and value.const_value is not None:
                    # Not tunable: an offset to one row of it would not reach the others in the file.
                    value = edit.constant(value.const_value.numpy()[:1])
                wanted = edit("Concat", self._rows(), edit.integers([1] * (len(shape) - 1)), axis=0)
                node.replace_input_with(place, edit("Expand", edit("Gather", value, edit.integers([0])), wanted))

    def _rows(self) -> ir.Value:
        return self._edit("Gather", self._edit("Shape", self._graph.inputs[0]), self._edit.integers([0]))

    def _shape(self, value: ir.Value) -> tuple[int, ...]:
        return self._facts.shape(name_of(value))
