"""A proof from a graph that each row of its output depends on that row of its input alone, at any batch size.

It goes node by node, and knows three kinds of value:

- *data* has the rows on its first axis, and each holds only what came from its own row;
- a *size* is a list of integers, each of which is either the number of rows or a constant;
- a *constant* depends on neither.

A node must turn these into one of them by a rule below. The graph is run on two rows and on three, which gives the
ranks and the constants. As sizes are only ever moved about, it also tells which of their entries count the rows.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
import onnxruntime

Values = Mapping[str, npt.NDArray[Any]]

_BATCHES = (2, 3)
_TO_THE_END = 2**31 - 1
_ELEMENTWISE = """Abs Add And Cast CastLike Ceil Celu Clip Cos Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual
    HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or Pow
    PRelu Reciprocal Relu Round Selu Sigmoid Sign Sin Softplus Softsign Sqrt Sub Sum Tanh Where Xor"""
# These take their first axis for the batch, or keep the values in their order.
_BY_ROW = """AveragePool Conv ConvTranspose DepthToSpace Flatten GlobalAveragePool GlobalMaxPool GroupNormalization
    InstanceNormalization LpPool LRN Reshape SpaceToDepth Unsqueeze"""
_REDUCING = "ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare"
_MOVING = ("Concat", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze")


@dataclass(frozen=True)
class _Node:
    """A node that reads data. `data` are the places of such operands, and `shapes` and `values` are at two rows."""

    proto: onnx.NodeProto
    data: list[int]
    shapes: Values
    values: Values

    def argument(self, name: str, place: int | None = None, default: Any = None) -> Any:
        """An attribute, which later opsets may have made the operand at `place`."""
        if place is not None and any(self.proto.input[place : place + 1]):
            return self.values[self.proto.input[place]].tolist()
        return next((onnx.helper.get_attribute_value(a) for a in self.proto.attribute if a.name == name), default)

    @property
    def rank(self) -> int:
        return len(self.shapes[self.proto.input[self.data[0]]])

    @property
    def aligned(self) -> bool:
        """Whether broadcasting leaves the rows of every operand on the first axis."""
        return all(len(self.shapes[self.proto.input[i]]) == len(self.shapes[self.proto.output[0]]) for i in self.data)

    def spares_rows(self, axes: Any) -> bool:
        """No axes stand for all."""
        return axes is not None and np.size(axes) > 0 and all(axis % self.rank for axis in np.ravel(axes))


def _slices_within_rows(node: _Node) -> bool:
    starts, ends = node.argument("starts", 1), node.argument("ends", 2)
    axes, steps = node.argument("axes", 3, range(len(starts))), node.argument("steps", 4, [1] * len(starts))
    cuts = zip(axes, starts, ends, steps, strict=True)
    return all(axis % node.rank or (start == 0 and end >= _TO_THE_END and step == 1) for axis, start, end, step in cuts)


def _pads_within_rows(node: _Node) -> bool:
    pads, axes = node.argument("pads", 1), node.argument("axes", 3, range(node.rank))
    return all(axis % node.rank or pads[i] == pads[i + len(axes)] == 0 for i, axis in enumerate(axes))


def _resizes_within_rows(node: _Node) -> bool:
    plain = node.argument("axes") is None and node.argument("keep_aspect_ratio_policy", None, b"stretch") == b"stretch"
    crops = node.argument("coordinate_transformation_mode") in (b"tf_crop_and_resize", b"tf_half_pixel_for_nn")
    return plain and not crops and len(node.proto.input) > 2 and (node.argument("scales", 2) or [1])[0] == 1


# Whether a node keeps rows apart, given that only its first operand is data.
_RULES: dict[str, Callable[[_Node], bool]] = {
    **dict.fromkeys(_BY_ROW.split(), lambda node: True),
    **dict.fromkeys([*_REDUCING.split(), "Squeeze"], lambda node: node.spares_rows(node.argument("axes", 1))),
    **dict.fromkeys(
        ["LayerNormalization", "LogSoftmax", "Softmax"], lambda node: node.spares_rows(node.argument("axis", None, -1))
    ),
    **dict.fromkeys(["Gather", "Split"], lambda node: node.spares_rows(node.argument("axis", None, 0))),
    "BatchNormalization": lambda node: len(node.proto.output) == 1 and not node.argument("training_mode"),
    "Gemm": lambda node: not node.argument("transA"),
    "MaxPool": lambda node: len(node.proto.output) == 1,  # its indices count through the whole batch
    "Pad": _pads_within_rows,
    "Resize": _resizes_within_rows,
    "Slice": _slices_within_rows,
    "Transpose": lambda node: node.argument("perm", None, [None])[0] == 0,
}
# The same, whichever operands are data.
_JOINING: dict[str, Callable[[_Node], bool]] = {
    **dict.fromkeys(_ELEMENTWISE.split(), lambda node: node.aligned),
    "Concat": lambda node: node.spares_rows(node.argument("axis")),
    "MatMul": lambda node: node.aligned and (node.rank > 2 or (node.rank == 2 and node.data == [0])),
}
# The operand that may be a size.
_SIZED = {"Reshape": 1, "Resize": 3}


def keeps_rows_apart(model: onnx.ModelProto, row: tuple[int, ...]) -> bool:
    """Whether that is proved for float32 rows of this shape. The graph has one input, and no subgraphs."""
    graph = model.graph
    data = {graph.input[0].name}
    made = {"", *data, *(weight.name for weight in graph.initializer)}
    for proto in graph.node:
        if not made.issuperset(proto.input):  # the runtime takes nodes in any order, and the proof does not
            return False
        made.update(proto.output)
        if proto.op_type != "Shape" and data.intersection(_operands(proto)):
            data.update(filter(None, proto.output))
    try:
        runs = _surveyed(model, data, row)
    except Exception:  # the runtime's errors share no class; a graph that fails on made-up rows has no proof
        return False
    (shapes, values), (other_shapes, other_values) = runs
    if any(
        [[rows, *shapes[name][1:]] for rows in _BATCHES] != [[*shapes[name]], [*other_shapes[name]]] for name in data
    ):
        return False
    sizes: set[str] = set()
    for proto in graph.node:
        operands = _operands(proto)
        sized = [place for place, name in enumerate(operands) if name in sizes]
        node = _Node(proto, [place for place, name in enumerate(operands) if name in data], shapes, values)
        if node.data and proto.op_type != "Shape":
            rule = _JOINING.get(proto.op_type) or (_RULES.get(proto.op_type) if node.data == [0] else None)
            if rule is None or sized not in ([], [_SIZED.get(proto.op_type)]) or not rule(node):
                return False
        elif sized or node.data:
            if not (proto.op_type == "Shape" or _moves(node, sized)):
                return False
            sizes.update(name for name in proto.output if not np.array_equal(values[name], other_values[name]))
        elif proto.op_type.startswith(("Random", "Bernoulli", "Multinomial", "Dropout")):
            return False
    return graph.output[0].name in data


def _operands(proto: onnx.NodeProto) -> list[str]:
    """CastLike reads only the type of its second."""
    return proto.input[:1] if proto.op_type == "CastLike" else proto.input[:]


def _moves(node: _Node, sized: list[int]) -> bool:
    """Whether a node only moves the entries of sizes, to places that are constant."""
    if node.proto.op_type == "Cast":
        return bool(node.argument("to") == onnx.TensorProto.INT64)
    return node.proto.op_type == "Concat" or (node.proto.op_type in _MOVING and sized == [0])


def _surveyed(model: onnx.ModelProto, data: set[str], row: tuple[int, ...]) -> list[tuple[Values, Values]]:
    """For each size of batch: the shapes of `data`, and all other values that a node reads or makes."""
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    graph = probe.graph
    others = sorted({name for node in graph.node for name in (*node.input, *node.output) if name} - data)
    # A name that the graph has already makes the runtime refuse it.
    shapes = {name: f"shape of {name}" for name in sorted(data)}
    graph.node.extend(onnx.helper.make_node("Shape", [name], [shape]) for name, shape in shapes.items())
    # The runtime would answer Shape from recorded shapes, which may be false.
    del graph.output[:], graph.value_info[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in [*shapes.values(), *others])
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(probe.SerializeToString(), options, ["CPUExecutionProvider"])
    runs = [session.run(None, {graph.input[0].name: np.zeros((rows, *row), np.float32)}) for rows in _BATCHES]
    return [(dict(zip(shapes, run, strict=False)), dict(zip(others, run[len(shapes) :], strict=True))) for run in runs]
