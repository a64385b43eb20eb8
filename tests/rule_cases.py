"""A small graph for every difference rule and every lowering, each with the same function in plain torch.

A case is the nodes between `h` and `z`. The harness makes h, [rows, 4, 6, 6], by a convolution of the input, so that
its probes reach the case pinned to a channel, and probes of the input reach it dense.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F


class Case(NamedTuple):
    nodes: str
    reference: object  # (h, weights) -> z
    weights: dict = {}  # noqa: RUF012  name -> shape
    opset: int = 20
    jumps: bool = False  # and so keeps out of 16 bits


def ints(name, *values):
    return f"{name} = Constant<value = int64[{len(values)}] {{{', '.join(map(str, values))}}}>()\n"


def number(name, value):
    return f"{name} = Constant<value = float {{{value}}}>()\n"


def unary(op, function):
    return Case(f"z = {op}(h)", lambda h, w: function(h))


def of_positive(op, function):
    return Case(number("one", 1) + f"a = Abs(h) p = Add(a, one) z = {op}(p)", lambda h, w: function(h.abs() + 1))


def binary(op, function):
    """Both operands move, and so do the weights of one."""
    return Case(
        f"m = Mul(h, v) t = Transpose<perm = [0, 1, 3, 2]>(m) z = {op}(h, t)",
        lambda h, w: function(h, (h * w["v"]).mT),
        {"v": (4, 1, 6)},
    )


def conv(attributes, shape, pad=(0, 0, 0, 0), **options):
    weights = {"v": shape, "b": shape[:1]}
    return Case(
        f"z = Conv{attributes}(h, v, b)", lambda h, w: F.conv2d(F.pad(h, pad), w["v"], w["b"], **options), weights
    )


def pool(op, attributes, function):
    return Case(f"z = {op}<{attributes}>(h)", lambda h, w: function(h))


def reduction(op, axes, keep, function):
    return Case(ints("a", *axes) + f"z = {op}<keepdims = {keep}>(h, a)", lambda h, w: function(h, axes, bool(keep)))


def padded(mode, torch_mode):
    nodes = ints("p", 0, 0, 1, 2, 0, 0, 2, 1) + f'z = Pad<mode = "{mode}">(h, p)'
    return Case(nodes, lambda h, w: F.pad(h, (2, 1, 1, 2), torch_mode))


MEAN, VARIANCE = [0.1, -0.2, 0.3, 0.0], [0.5, 1.5, 2.0, 0.7]
STATISTICS = "m = Constant<value = float[4] {0.1, -0.2, 0.3, 0}>() s = Constant<value = float[4] {0.5, 1.5, 2, 0.7}>() "
AFFINE = {"g": (4,), "b": (4,)}
ORDER = torch.tensor([5, 0, 3, 3, 1, 2])

CASES = {
    "Conv": conv("<pads = [1, 1, 1, 1]>", (5, 4, 3, 3), padding=1),
    "Conv strided": conv("<strides = [2, 3], pads = [1, 0, 2, 1]>", (5, 4, 3, 2), (0, 1, 1, 2), stride=(2, 3)),
    "Conv dilated": conv("<dilations = [2, 1]>", (3, 4, 2, 3), dilation=(2, 1)),
    "Conv grouped": conv("<group = 2>", (6, 2, 3, 3), groups=2),
    "Conv depthwise": conv(
        "<group = 4, strides = [2, 2], pads = [1, 1, 1, 1]>", (4, 1, 3, 3), groups=4, stride=2, padding=1
    ),
    "Conv multiplied": conv("<group = 4>", (8, 1, 3, 3), groups=4),
    "Conv to one channel": conv("", (1, 4, 1, 1)),
    "Conv same upper": conv('<auto_pad = "SAME_UPPER">', (3, 4, 2, 4), (1, 2, 0, 1)),
    "Conv same lower": conv('<auto_pad = "SAME_LOWER", strides = [2, 2]>', (3, 4, 3, 3), (1, 0, 1, 0), stride=2),
    "Conv 1-D": Case(
        ints("s", 0, 4, 36) + "r = Reshape(h, s) z = Conv<strides = [2], pads = [2, 2]>(r, v)",
        lambda h, w: F.conv1d(h.flatten(2), w["v"], stride=2, padding=2),
        {"v": (3, 4, 5)},
    ),
    "Conv 3-D": Case(
        ints("s", 0, 4, 2, 3, 6) + "r = Reshape(h, s) z = Conv(r, v)",
        lambda h, w: F.conv3d(h.reshape(-1, 4, 2, 3, 6), w["v"]),
        {"v": (3, 4, 2, 2, 3)},
    ),
    "Conv tied": Case(
        "a = Conv(h, v) r = Relu(a) z = Conv(r, v)",
        lambda h, w: F.conv2d(F.conv2d(h, w["v"]).relu(), w["v"]),
        {"v": (4, 4, 2, 2)},
    ),
    "Gemm": Case(
        "f = Flatten(h) z = Gemm<alpha = 0.5, beta = 2.0, transB = 1>(f, v, b)",
        lambda h, w: 0.5 * h.flatten(1) @ w["v"].T + 2 * w["b"],
        {"v": (7, 144), "b": (7,)},
    ),
    "Gemm tied and transposed": Case(
        "f = Flatten(h) a = Gemm(f, v) t = Tanh(a) z = Gemm<transB = 1>(t, v)",
        lambda h, w: (h.flatten(1) @ w["v"]).tanh() @ w["v"].T,
        {"v": (144, 5)},
    ),
    "MatMul": Case("z = MatMul(h, v)", lambda h, w: h @ w["v"], {"v": (6, 5)}),
    "MatMul from the left": Case("z = MatMul(v, h)", lambda h, w: w["v"] @ h, {"v": (5, 6)}),
    "MatMul batched": Case("z = MatMul(h, v)", lambda h, w: h @ w["v"], {"v": (4, 6, 2)}),
    "MatMul by a vector": Case("z = MatMul(h, v)", lambda h, w: h @ w["v"], {"v": (6,)}),
    "MatMul of two activations": binary("MatMul", torch.matmul),
    "Add": binary("Add", torch.add),
    "Sub": binary("Sub", torch.sub),
    "Sub from a weight": Case("z = Sub(v, h)", lambda h, w: w["v"] - h, {"v": (6,)}),
    "Mul": binary("Mul", torch.mul),
    "Max": binary("Max", torch.maximum),
    "Min": binary("Min", torch.minimum),
    "Sum": binary("Sum", torch.add),
    "Mean": binary("Mean", lambda a, b: (a + b) / 2),
    "Concat": binary("Concat<axis = 1>", lambda a, b: torch.cat([a, b], 1)),
    "Concat with a still value": Case("z = Concat<axis = 1>(x, h)", lambda h, w: torch.cat([w["x"], h], 1)),
    "Div": Case(
        number("two", 2) + "s = Mul(h, h) p = Add(s, two) q = Div(h, p) z = Div(q, two)",
        lambda h, w: h / (h * h + 2) / 2,
    ),
    "Identity": unary("Identity", lambda h: h),
    "Dropout": unary("Dropout", lambda h: h),
    "Neg": unary("Neg", torch.neg),
    "Abs": unary("Abs", torch.abs),
    "Relu": unary("Relu", torch.relu),
    "LeakyRelu": unary("LeakyRelu<alpha = 0.25>", lambda h: F.leaky_relu(h, 0.25)),
    "PRelu": Case("z = PRelu(h, v)", lambda h, w: F.prelu(h, w["v"].flatten()), {"v": (4, 1, 1)}),
    "Clip": Case(number("a", -0.25) + number("b", 0.5) + "z = Clip(h, a, b)", lambda h, w: h.clamp(-0.25, 0.5)),
    "Clip above": Case(number("b", 0.5) + "z = Clip(h, , b)", lambda h, w: h.clamp(max=0.5)),
    "Clip at opset 9": Case("z = Clip<min = 0.0, max = 0.5>(h)", lambda h, w: h.clamp(0, 0.5), opset=9),
    "HardSigmoid": unary("HardSigmoid<alpha = 0.5>", lambda h: (h / 2 + 0.5).clamp(0, 1)),
    "HardSwish": unary("HardSwish", F.hardswish),
    "Sigmoid": unary("Sigmoid", torch.sigmoid),
    "SiLU": Case("s = Sigmoid(h) z = Mul(h, s)", lambda h, w: F.silu(h)),
    "Tanh": unary("Tanh", torch.tanh),
    "Erf": unary("Erf", torch.erf),
    "Gelu": unary("Gelu", F.gelu),
    "Gelu by tanh": unary('Gelu<approximate = "tanh">', lambda h: F.gelu(h, approximate="tanh")),
    "Elu": unary("Elu<alpha = 0.5>", lambda h: F.elu(h, 0.5)),
    "Selu": unary("Selu", F.selu),
    "Celu": unary("Celu<alpha = 2.0>", lambda h: F.celu(h, 2.0)),
    "Softplus": unary("Softplus", F.softplus),
    "Softsign": unary("Softsign", F.softsign),
    "Mish": unary("Mish", F.mish),
    "Exp": unary("Exp", torch.exp),
    **{op: unary(op, getattr(torch, op.lower())) for op in ("Sin", "Cos", "Atan", "Sinh", "Cosh", "Asinh")},
    "Sqrt": of_positive("Sqrt", torch.sqrt),
    "Log": of_positive("Log", torch.log),
    "Reciprocal": of_positive("Reciprocal", torch.reciprocal),
    "Pow": Case(number("three", 3) + "z = Pow(h, three)", lambda h, w: h**3),
    "Pow of a root": Case(
        number("one", 1) + number("e", -0.5) + "a = Abs(h) p = Add(a, one) z = Pow(p, e)",
        lambda h, w: (h.abs() + 1).rsqrt(),
    ),
    "Pow with no formula": Case(number("four", 4) + "z = Pow(h, four)", lambda h, w: h**4, jumps=True),
    "Softmax": unary("Softmax", lambda h: h.softmax(-1)),
    "Softmax over channels": unary("Softmax<axis = 1>", lambda h: h.softmax(1)),
    "Softmax saturated": Case(number("k", 60) + "m = Mul(h, k) z = Softmax(m)", lambda h, w: (60 * h).softmax(-1)),
    "Softmax at opset 11": Case("z = Softmax<axis = 2>(h)", lambda h, w: h.flatten(2).softmax(2), opset=11),
    "LogSoftmax": unary("LogSoftmax", lambda h: h.log_softmax(-1)),
    "IsNaN": Case(
        number("low", "-inf")
        + number("zero", 0)
        + ints("s", 6, 6)
        + "o = ConstantOfShape<value = float[1] {1}>(s) u = Trilu(o) c = Cast<to = 9>(u) m = Where(c, low, h) "
        "p = Softmax(m) n = IsNaN(p) z = Where(n, zero, p)",
        lambda h, w: h.masked_fill(torch.ones(6, 6).triu().bool(), -math.inf).softmax(-1).nan_to_num(0),
    ),
    "BatchNormalization": Case(
        STATISTICS + "z = BatchNormalization(h, g, b, m, s)",
        lambda h, w: F.batch_norm(h, h.new_tensor(MEAN), h.new_tensor(VARIANCE), w["g"], w["b"]),
        AFFINE,
    ),
    "BatchNormalization by the batch": Case(
        STATISTICS + "z, rm, rv = BatchNormalization<training_mode = 1>(h, g, b, m, s)",
        lambda h, w: F.batch_norm(h, None, None, w["g"], w["b"], training=True),
        AFFINE,
    ),
    "BatchNormalization of vectors by the batch": Case(
        STATISTICS + "f = Flatten(h) d = MatMul(f, v) z, rm, rv = BatchNormalization<training_mode = 1>(d, g, b, m, s)",
        lambda h, w: F.batch_norm(h.flatten(1) @ w["v"], None, None, w["g"], w["b"], training=True),
        AFFINE | {"v": (144, 4)},
    ),
    "InstanceNormalization": Case(
        "z = InstanceNormalization(h, g, b)", lambda h, w: F.instance_norm(h, weight=w["g"], bias=w["b"]), AFFINE
    ),
    "GroupNormalization": Case(
        "z = GroupNormalization<num_groups = 2>(h, g, b)", lambda h, w: F.group_norm(h, 2, w["g"], w["b"]), AFFINE, 21
    ),
    "LayerNormalization": Case(
        "z = LayerNormalization(h, g, b)", lambda h, w: F.layer_norm(h, (6,), w["g"], w["b"]), {"g": (6,), "b": (6,)}
    ),
    "LayerNormalization of a row": Case(
        "z = LayerNormalization<axis = 1>(h, g)", lambda h, w: F.layer_norm(h, (4, 6, 6), w["g"]), {"g": (4, 6, 6)}
    ),
    "RMSNormalization": Case(
        "z = RMSNormalization(h, g)", lambda h, w: F.rms_norm(h, (6,), w["g"], 1e-5), {"g": (6,)}, 23
    ),
    "MaxPool": pool("MaxPool", "kernel_shape = [2, 2], strides = [2, 2]", lambda h: F.max_pool2d(h, 2)),
    "MaxPool overlapping": pool(
        "MaxPool",
        "kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1",
        lambda h: F.max_pool2d(h, 3, 2, 1, ceil_mode=True),
    ),
    "MaxPool of ties": Case(
        "r = Relu(h) z = MaxPool<kernel_shape = [2, 2], dilations = [2, 2]>(r)",
        lambda h, w: F.max_pool2d(h.relu(), 2, 1, dilation=2),
    ),
    "AveragePool": pool(
        "AveragePool", "kernel_shape = [3, 3], pads = [1, 1, 1, 1]", lambda h: F.avg_pool2d(h, 3, 1, 1, False, False)
    ),
    "AveragePool counting its padding": pool(
        "AveragePool",
        "kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], count_include_pad = 1, ceil_mode = 1",
        lambda h: F.avg_pool2d(h, 3, 2, 1, True, True),
    ),
    "GlobalAveragePool": unary("GlobalAveragePool", lambda h: h.mean((2, 3))),
    "GlobalMaxPool": unary("GlobalMaxPool", lambda h: h.amax((2, 3))),
    "ReduceMean": reduction("ReduceMean", (-1, -2), 0, torch.mean),
    "ReduceSum": reduction("ReduceSum", (1,), 1, torch.sum),
    "ReduceMax": reduction("ReduceMax", (2,), 0, torch.amax),
    "ReduceMin": reduction("ReduceMin", (3,), 0, torch.amin),
    "ReduceProd": reduction("ReduceProd", (1,), 0, lambda h, axes, keep: h.prod(1)),
    "ReduceLogSumExp": reduction("ReduceLogSumExp", (2, 3), 1, torch.logsumexp),
    "ReduceL2": reduction("ReduceL2", (1, 3), 1, lambda h, axes, keep: h.norm(dim=axes, keepdim=keep)),
    "Pad": Case(
        ints("p", 0, 1, 0, -1, 0, 2, 1, 0) + number("v", 3) + "z = Pad(h, p, v)",
        lambda h, w: F.pad(h, (-1, 0, 0, 1, 1, 2), value=3),
    ),
    "Pad by reflection": padded("reflect", "reflect"),
    "Pad by the edge": padded("edge", "replicate"),
    "Pad by wrapping": padded("wrap", "circular"),
    "Slice": Case(
        ints("s", 1, -1) + ints("e", 99, -99) + ints("a", 1, 3) + ints("t", 2, -2) + "z = Slice(h, s, e, a, t)",
        lambda h, w: h[:, 1::2].flip(3)[..., ::2],
    ),
    "Slice at opset 9": Case("z = Slice<starts = [1], ends = [3], axes = [1]>(h)", lambda h, w: h[:, 1:3], opset=9),
    "Part": Case("a, b = Split<axis = 1, num_outputs = 2>(h) z = Mul(a, b)", lambda h, w: h[:, :2] * h[:, 2:]),
    "Transpose": Case(
        "t = Transpose<perm = [0, 2, 3, 1]>(h) z = MatMul(t, v)", lambda h, w: h.movedim(1, 3) @ w["v"], {"v": (4, 3)}
    ),
    "Reshape": Case(
        ints("s", 0, 2, 2, 36) + "r = Reshape(h, s) t = Transpose<perm = [0, 2, 1, 3]>(r) z = Relu(t)",
        lambda h, w: h.reshape(-1, 2, 2, 36).transpose(1, 2).relu(),
    ),
    "Reshape of a weight": Case(
        ints("s", 6, 4) + "r = Reshape(v, s) z = MatMul(h, r)", lambda h, w: h @ w["v"].view(6, 4), {"v": (2, 3, 4)}
    ),
    "Shape": Case(
        ints("rest", -1, 6) + "n = Shape<end = 1>(h) s = Concat<axis = 0>(n, rest) r = Reshape(h, s) z = Softmax(r)",
        lambda h, w: h.softmax(-1),
    ),
    "Size": Case("n = Size(h) k = Size(x) q = Div(n, k) f = CastLike(q, h) z = Mul(h, f)", lambda h, w: 2 * h),
    "Squeeze": Case(ints("a", 2) + "u = Unsqueeze(h, a) r = Relu(u) z = Squeeze(r, a)", lambda h, w: h.relu()),
    "Expand": Case(
        ints("a", 1) + ints("s", 1, 2, 1, 1, 1) + "u = Unsqueeze(h, a) z = Expand(u, s)",
        lambda h, w: torch.stack([h, h], 1),
    ),
    "Tile": Case(ints("r", 1, 2, 1, 2) + "z = Tile(h, r)", lambda h, w: h.repeat(1, 2, 1, 2)),
    "Trilu": unary("Trilu<upper = 0>", torch.tril),
    "CumSum": Case(ints("a", 2) + "z = CumSum(h, a)", lambda h, w: h.cumsum(2)),
    "Cast": unary("Cast<to = 1>", lambda h: h),
    "Gather": Case(ints("i", 3, -1, 0, 2, 1) + "z = Gather<axis = 1>(h, i)", lambda h, w: h[:, [3, 3, 0, 2, 1]]),
    "Gather from an embedding": Case(
        ints("i", *ORDER.tolist()) + "e = Gather(v, i) z = Mul(h, e)", lambda h, w: h * w["v"][ORDER], {"v": (7, 6)}
    ),
    "GatherElements": Case(
        ints("i", *ORDER.tolist()) + "s = Shape(h) e = Expand(i, s) z = GatherElements<axis = 3>(h, e)",
        lambda h, w: h[..., ORDER],
    ),
    "GatherND": Case(
        "i = Constant<value = int64[2, 2] {0, 1, 2, 0}>() e = GatherND(v, i) z = MatMul(e, h)",
        lambda h, w: w["v"][[0, 2], [1, 0]] @ h,
        {"v": (3, 2, 6)},
    ),
    "ScatterND": Case(
        "i = Constant<value = int64[2, 1] {3, 1}>() t = Transpose<perm = [1, 0, 2, 3]>(h) u = GatherND(t, i) "
        "m = Mul(u, v) s = ScatterND(t, i, m) z = Transpose<perm = [1, 0, 2, 3]>(s)",
        lambda h, w: torch.stack([h[:, n] * (w["v"] if n % 2 else 1) for n in range(4)], 1),
        {"v": (6,)},
    ),
    "SplitToSequence": Case(
        "n = Constant<value_int = 3>() i = Constant<value_int = 0>() j = Constant<value_int = -1>() "
        "s = SplitToSequence<axis = 3>(h, n) a = SequenceAt(s, i) b = SequenceAt(s, j) z = Mul(a, b)",
        lambda h, w: h[..., :3] * h[..., 3:],
    ),
    "Resize": Case(
        ints("s", 9, 4) + 'z = Resize<mode = "linear", axes = [2, 3]>(h, , , s)',
        lambda h, w: F.interpolate(h, (9, 4), mode="bilinear"),
    ),
    "ConvTranspose": Case(
        "z = ConvTranspose<strides = [2, 3], pads = [1, 0, 1, 0], output_padding = [1, 2], group = 2>(h, v, b)",
        lambda h, w: F.conv_transpose2d(h, w["v"], w["b"], (2, 3), (1, 0), (1, 2), 2),
        {"v": (4, 3, 3, 2), "b": (6,)},
    ),
    "Range": Case(
        "i = Constant<value_int = 0>() j = Constant<value_int = 1>() s = Shape(h) n = Gather(s, j) "
        "r = Range(i, n, j) f = CastLike(r, h) t = Transpose<perm = [0, 2, 3, 1]>(h) z = Mul(t, f)",
        lambda h, w: h.movedim(1, 3) * torch.arange(4),
    ),
    "Equal": Case(
        ints("a", 3) + "m = ReduceMax(h, a) e = Equal(h, m) f = Cast<to = 1>(e) z = Mul(h, f)",
        lambda h, w: h * (h == h.amax(3, True)),
        jumps=True,
    ),
    "Where on a comparison": Case(
        number("zero", 0) + "c = Greater(h, zero) s = Sin(h) z = Where(c, h, s)",
        lambda h, w: h.where(h > 0, h.sin()),
        jumps=True,
    ),
    "ArgMax": Case(
        "i = ArgMax<axis = 3>(h) z = GatherElements<axis = 3>(h, i)",
        lambda h, w: h.gather(3, h.argmax(3, True)),
        jumps=True,
    ),
    "Einsum": Case(
        'z = Einsum<equation = "nchw,cd->ndh">(h, v)', lambda h, w: h.sum(3).mT.matmul(w["v"]).mT, {"v": (4, 3)}
    ),
}
