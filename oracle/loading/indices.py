"""Checking indices within a graph.

ONNX Runtime's CPU kernels refuse an index that is out of range. Its CUDA kernels answer with zeros, or read and write
outside the tensor. Only the main graph is guarded, and only from opset 9, which has the operators for it.
"""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from ...core.runtime import UNCHECKED_ON_CUDA
from .graph import Editor, operands

_LEAST_OPSET = 9


def indexing_nodes(model: ir.Model, nodes: Iterable[ir.Node], inputs: Iterable[ir.Value]) -> list[ir.Node]:
    """Those of `nodes` whose indices depend on the values or the shapes of `inputs`."""
    if model.opset_imports.get("", 0) < _LEAST_OPSET:
        return []
    varying = set(inputs)
    found = []
    for node in nodes:
        if not varying.isdisjoint(operands(node)):
            varying.update(node.outputs)
        if node.op_type in UNCHECKED_ON_CUDA and not node.domain and node.inputs[1] in varying:
            found.append(node)
    return found


def guard_indices(model: ir.Model) -> dict[ir.Value, str]:
    """Put 0 in place of each index that is out of range, and add outputs that are false there.

    Returns those outputs, each with the node that it is about.
    """
    edit = Editor(model)
    checks = {}
    for node in indexing_nodes(model, model.graph, model.graph.inputs):
        edit.before = node
        indices = edit("Cast", node.inputs[1], to=ir.DataType.INT64)
        sizes = _sizes(node, edit)
        in_range = edit("And", edit("Less", indices, sizes), edit("Not", edit("Less", indices, edit("Neg", sizes))))
        node.replace_input_with(1, edit("Where", in_range, indices, edit.constant(np.int64(0))))
        checks[in_range] = f"the {node.op_type} {node.name!r}"
    model.graph.outputs.extend(checks)
    return checks


def _sizes(node: ir.Node, edit: Editor) -> ir.Value:
    """The sizes of the axes that the node indexes, in a shape that broadcasts with its indices."""
    shape = edit("Shape", node.inputs[0])
    if not node.op_type.endswith("ND"):
        return edit("Gather", shape, edit.constant(np.int64(node.attributes.get_int("axis", 0))))
    first = edit.integers([node.attributes.get_int("batch_dims", 0)])
    count = edit("Gather", edit("Shape", node.inputs[1]), edit.integers([-1]))
    return edit("Slice", shape, first, edit("Add", first, count))
