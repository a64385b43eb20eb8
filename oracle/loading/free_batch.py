"""Freeing a batch size that an exporter baked in."""

import dataclasses
import logging

import numpy as np
import onnx_ir as ir
import torch

from ...core.trial import Trial, agree
from .graph import Editor, downstream, name_of, prune
from .session import Session
from .survey import Survey, survey

log = logging.getLogger(__name__)


def free_batch(model: ir.Model, trial: Trial, original: Session) -> tuple[ir.Model, Trial]:
    """A rewrite for any number of rows, if it gives the original's answers; else the original."""
    assert trial.fixed_rows is not None
    facts = survey(model, trial)
    if not facts.independent_rows:
        return model, trial
    freed = model.clone()
    try:
        _rewrite(freed, facts)
        session = Session(freed)
        batches = [trial.batch(seed=seed) for seed in range(3)]
        expected = torch.cat([next(iter(original(batch).values())) for batch in batches])
        for rows in (1, len(expected)):
            joined = {name: torch.cat([batch[name] for batch in batches])[:rows] for name in batches[0]}
            if not agree(next(iter(session(joined).values())), expected[:rows], 1e-4):
                return model, trial
    except Exception as error:
        log.debug("the batch size stays fixed: %s", error)
        return model, trial
    return freed, dataclasses.replace(trial, fixed_rows=None)


def _rewrite(model: ir.Model, facts: Survey) -> None:
    """Assume that rows lead every value that comes from the data, alone or merged with the next axes."""
    graph, edit = model.graph, Editor(model)
    for taken in graph.inputs:
        taken.shape = taken.shape and ir.Shape(["rows", *taken.shape[1:]])
    from_data = downstream(graph, graph.inputs)

    def fixed(value: ir.Value) -> bool:
        return value not in from_data and name_of(value) in facts.values

    def for_each_row(value: ir.Value) -> ir.Value:
        """A constant with the baked-in rows, such as a class token, with as many rows as the batch has."""
        shape = facts.values[name_of(value)].shape
        rows = edit("Gather", edit("Shape", graph.inputs[0]), edit.constant(np.array([0], np.int64)))
        one = edit("Gather", value, edit.constant(np.array([0], np.int64)))
        return edit("Expand", one, edit("Concat", rows, edit.constant(np.array(shape[1:], np.int64)), axis=0))

    for node in list(graph):
        if node.outputs[0] not in from_data or (fact := facts.values.get(name_of(node.outputs[0]))) is None:
            continue
        edit.before = node
        if node.op_type in ("Reshape", "Expand") and len(node.inputs) > 1 and fact.shape:
            # In an Expand, 1 keeps the size that the data has.
            leading = -1 if node.op_type == "Reshape" else 1
            node.replace_input_with(1, edit.constant(np.array([leading, *fact.shape[1:]], np.int64)))
        elif node.op_type == "Squeeze" and len(node.inputs) == 1 and "axes" not in node.attributes:
            kept = edit.constant(np.array([-1, *fact.shape[facts.rows > 1 :]], np.int64))
            edit.reroute(node.outputs[0], lambda node=node, kept=kept: edit("Reshape", node.inputs[0], kept))  # type: ignore[misc]
        elif node.op_type != "Concat" and facts.rows == 1:
            continue  # a single row broadcasts
        elif node.op_type in ("Concat", "Add", "Sub", "Mul", "Div", "Where", "And") and fact.shape[:1] == (facts.rows,):
            for place, value in enumerate(node.inputs):
                shape = facts.values[name_of(value)].shape if value is not None and fixed(value) else ()
                if value is not None and len(shape) == len(fact.shape) > 1 and shape[0] == facts.rows:
                    node.replace_input_with(place, for_each_row(value))
    prune(graph)
