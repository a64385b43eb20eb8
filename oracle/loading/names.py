"""Names for the weights of linear layers, which torch's exporters transpose and leave with a number."""

import re

import onnx_ir as ir

from .graph import name_of

_NUMBERED = re.compile(r"(val|onnx::MatMul)_\d+")


def name_weights(graph: ir.Graph) -> None:
    """`val_46`, whose product gets `layer.bias` added, becomes `layer.weight.T`; else `layer.*` would miss it."""
    taken = set(ir.convenience.create_value_mapping(graph))
    for node in graph:
        weight = node.inputs[-1] if node.op_type == "MatMul" else None
        if weight is None or not weight.is_initializer() or not _NUMBERED.fullmatch(name_of(weight)):
            continue
        added = [x for user in node.outputs[0].consumers() if user.op_type == "Add" for x in user.inputs]
        # A bias with several users may be several layers' equal biases, merged under one layer's name.
        biases = [name_of(x) for x in added if x is not None and x.is_initializer() and len(x.uses()) == 1]
        if len(biases) == 1 and biases[0].endswith("bias"):
            name = biases[0].removesuffix("bias") + "weight.T"
            if name not in taken:
                taken.add(name)
                weight.name = name
