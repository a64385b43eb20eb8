"""Which tensors the owner's globs make tunable, and the little that clients learn of them."""

import fnmatch
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ...core.description import Tunable
from ...protos.errors import BadModel
from .graph import downstream, is_float, name_of
from .survey import Survey

# Inputs that hold floats, but no weights: an offset there would only break the model.
_NOT_WEIGHTS = {
    "BatchNormalization": (3, 4),
    "Clip": (1, 2),
    "Pad": (2,),
    "Pow": (1,),
    "Resize": (1, 2),
    "Upsample": (1,),
    "Dropout": (1,),
    "Range": (0, 1, 2),
    "QuantizeLinear": (1,),
    "DequantizeLinear": (1,),
}
# An attention mask that an exporter folded into a constant.
_MASKED = np.float32(-1e30)


def weights(graph: ir.Graph) -> list[str]:
    """The tensors that could be tuned, in the order that the graph uses them. Scalars are constants of formulas."""
    used = dict.fromkeys(value for node in graph.all_nodes() for value in node.inputs if value is not None)
    return [
        name_of(value)
        for value in used
        if value.is_initializer()
        and value.graph is graph
        and is_float(value)
        and value.const_value is not None
        and len(value.const_value.shape) > 0 < value.const_value.size
        and not value.const_value.numpy().min() <= _MASKED
        and not any(
            place in _NOT_WEIGHTS.get(node.op_type, ()) or node.op_type.startswith("QLinear")
            for node, place in value.uses()
        )
    ]


def matching(graph: ir.Graph, globs: Sequence[str]) -> list[str]:
    names = weights(graph)

    def matches(name: str, glob: str) -> bool:
        return name == glob or fnmatch.fnmatchcase(name, glob)

    listed = ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")
    hint = f"the model's are {listed}" if names else "the model has none in floating point"
    if idle := [glob for glob in globs if not any(matches(name, glob) for name in names)]:
        raise BadModel(*(f"tunable {glob!r} matches no weight; {hint}" for glob in idle))
    return [name for name in names if any(matches(name, glob) for glob in globs)]


def movable(graph: ir.Graph, globs: Sequence[str]) -> list[str]:
    """The weights that a plugin may move: the tunable ones or, where the owner has named none, all."""
    return matching(graph, globs) if globs else weights(graph)


def describe(graph: ir.Graph, names: Sequence[str], facts: Survey) -> dict[str, Tunable]:
    work = {node.outputs[0]: _work(node, facts) for node in graph}
    described = {}
    for name in names:
        value = graph.initializers[name]
        assert value.const_value is not None
        array = value.const_value.numpy()
        rms = math.sqrt(np.square(array, dtype=np.float64).mean())
        if not math.isfinite(rms):
            raise BadModel(f"the weight {name!r} holds a NaN or an infinity")
        share = sum(work.get(moved, 0) for moved in downstream(graph, [value])) / max(1, sum(work.values()))
        coarse = 2 ** (round(2 * math.log2(rms)) / 2) if rms else 0.0
        described[name] = Tunable(name, array.shape, coarse, max(1, math.ceil(16 * share)) / 16)
    return described


def _work(node: ir.Node, facts: Survey) -> int:
    """Multiplications, roughly."""
    made = facts.size(name_of(node.outputs[0]))
    if node.op_type not in ("Conv", "Gemm", "MatMul") or name_of(node.inputs[1]) not in facts.values:
        return made
    output = facts.values[name_of(node.outputs[0])].shape
    if node.op_type == "MatMul":
        return made * facts.values[name_of(node.inputs[0])].shape[-1]
    return made * facts.size(name_of(node.inputs[1])) // max(1, output[1])
