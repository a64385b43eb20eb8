"""Keeping the axis of the rows in a batch of one, from which a bare Squeeze would drop it."""

import onnx_ir as ir

from ...core.trial import Trial
from .graph import Editor, downstream, name_of, prune
from .session import Session


def pin_squeezes(model: ir.Model, trial: Trial) -> bool:
    """Give each Squeeze without axes those that it drops from the trial batch, bar the first. Whether there was any."""
    graph = model.graph
    from_data = downstream(graph, graph.inputs)
    bare = [
        (node, x)
        for node in graph
        if node.op_type == "Squeeze" and "axes" not in node.attributes and not any(node.inputs[1:])
        if (x := node.inputs[0]) is not None and x in from_data
    ]
    if not bare:
        return False
    edit, values = Editor(model), (batch := trial.batch())
    if inner := list(dict.fromkeys(x for _, x in bare if not x.is_graph_input())):
        values = batch | Session(model, outputs=inner, optimise=False)(batch)
    for node, x in bare:
        edit.before = node
        axes = [axis for axis, size in enumerate(values[name_of(x)].shape) if axis and size == 1]
        pinned = edit.with_axes("Squeeze", x, axes) if axes else edit("Identity", x)
        edit.reroute(node.outputs[0], lambda pinned=pinned: pinned)  # type: ignore[misc]
    prune(graph)
    return True
