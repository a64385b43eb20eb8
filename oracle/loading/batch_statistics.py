"""Batch norm that uses each batch's own statistics, in operators that every provider of ONNX Runtime has."""

import numpy as np
import onnx_ir as ir

from .graph import Editor, name_of, prune
from .survey import Survey


def batch_norms(graph: ir.Graph) -> list[ir.Node]:
    return [n for n in graph if n.op_type == "BatchNormalization" and n.attributes.get_int("training_mode")]


def expand(model: ir.Model, facts: Survey) -> list[tuple[ir.Value, ir.Value]]:
    """Rewrite in place, keeping every value's name. Returns each node's mean and variance."""
    edit, statistics = Editor(model), []
    for node in batch_norms(model.graph):
        edit.before = node
        x, scale, bias = node.inputs[:3]
        assert x is not None and scale is not None and bias is not None
        rank = len(facts.values[name_of(x)].shape)
        axes = [0, *range(2, rank)]
        if rank > 2:
            scale, bias = (edit.with_axes("Unsqueeze", vector, range(1, rank - 1)) for vector in (scale, bias))
        mean = edit.with_axes("ReduceMean", x, axes)
        centred = edit("Sub", x, mean)
        variance = edit.with_axes("ReduceMean", edit("Mul", centred, centred), axes)
        epsilon = edit.constant(np.float32(node.attributes.get_float("epsilon", 1e-5)))
        y = edit("Add", edit("Mul", centred, edit("Div", scale, edit("Sqrt", edit("Add", variance, epsilon)))), bias)
        edit.reroute(node.outputs[0], lambda y=y: y)  # type: ignore[misc]
        name, node.outputs[0].name = node.outputs[0].name, edit.fresh_name()
        y.name = name
        statistics.append((mean, variance))
    prune(model.graph)
    return statistics
