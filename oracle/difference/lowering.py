"""Composite ONNX operators, written as the few plain ones that have rules.

Weights then enter the graph only through products, arithmetic and Gather, so no other rule needs to know of them.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import onnx_ir as ir
import torch


class Builder(Protocol):
    """Values go by name, and "" is an input that was left out."""

    opset: int

    def __call__(self, op: str, *inputs: str, still: bool = False, **attrs: Any) -> str:
        """Add a node. A `still` one is computed for the base alone, however its inputs move."""

    def constant(self, value: torch.Tensor | float) -> str: ...

    def rank(self, name: str) -> int: ...

    def dtype(self, name: str) -> int: ...

    def producer(self, name: str) -> str: ...

    def known(self, name: str) -> torch.Tensor | None:
        """The value, if it depends on no input and no tunable tensor."""


def _per_channel(add: Builder, vector: str, rank: int) -> str:
    return add("Unsqueeze", vector, axes=tuple(range(1, rank - 1))) if rank > 2 else vector


def _affine(add: Builder, x: str, scale: str, bias: str, rank: int) -> str:
    return add("Add", add("Mul", x, _per_channel(add, scale, rank)), _per_channel(add, bias, rank))


def _standardize(add: Builder, x: str, axes: Sequence[int], epsilon: float, scale: str = "") -> str:
    """`scale` is a factor that is the same all along the axes."""
    axes = tuple(axes)
    centred = add("Sub", x, add("ReduceMean", x, still=True, axes=axes))
    drift = add("Drift", centred, axes=axes)
    variance = add("Sub", add("ReduceMean", add("Square", centred), axes=axes), add("Square", drift))
    return add("Mul", add("Recentre", centred, drift), _gain(add, variance, epsilon, scale))


def _gain(add: Builder, variance: str, epsilon: float, scale: str = "") -> str:
    return add("Div", scale or add.constant(1.0), add("Sqrt", add("Add", variance, add.constant(epsilon))))


def _channel_norm(add: Builder, x: str, scale: str, bias: str, axes: Sequence[int], epsilon: float) -> str:
    rank = add.rank(x)
    return add(
        "Add", _standardize(add, x, axes, epsilon, _per_channel(add, scale, rank)), _per_channel(add, bias, rank)
    )


def _times(add: Builder, x: str, factor: float) -> str:
    return x if factor == 1 else add("Mul", x, add.constant(factor))


def _convolution(op: str) -> Callable[..., str]:
    def lower(add: Builder, x: str, weight: str, bias: str = "", **attrs: Any) -> str:
        y = add(op, x, weight, **attrs)
        # Exporters give a convolution that has no bias one of zeros.
        if not bias or ((known := add.known(bias)) is not None and not known.any()):
            return y
        return add("Add", y, _per_channel(add, bias, add.rank(x)))

    return lower


def _gemm(
    add: Builder, a: str, b: str, c: str = "", *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> str:
    y = add("MatMul", add("Transpose", a) if transA else a, add("Transpose", b) if transB else b)
    return add("Add", _times(add, y, alpha), _times(add, c, beta)) if c else _times(add, y, alpha)


def _batch_norm(add: Builder, x: str, scale: str, bias: str, mean: str, variance: str, **attrs: Any) -> str:
    rank, epsilon = add.rank(x), attrs.get("epsilon", 1e-5)
    if attrs.get("training_mode", 0):
        return _channel_norm(add, x, scale, bias, (0, *range(2, rank)), epsilon)
    return _affine(add, add("Sub", x, _per_channel(add, mean, rank)), _gain(add, variance, epsilon, scale), bias, rank)


def _instance_norm(add: Builder, x: str, scale: str, bias: str, *, epsilon: float = 1e-5) -> str:
    return _channel_norm(add, x, scale, bias, range(2, add.rank(x)), epsilon)


def _group_norm(
    add: Builder, x: str, scale: str, bias: str, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> str:
    grouped = _standardize(add, add("Reshape", x, shape=(0, num_groups, -1)), (2,), epsilon)
    return _affine(add, add("Reshape", grouped, add("Shape", x, still=True)), scale, bias, add.rank(x))


def _layer_norm(
    add: Builder, x: str, scale: str, bias: str = "", *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> str:
    y = add("Mul", _standardize(add, x, range(axis % add.rank(x), add.rank(x)), epsilon), scale)
    return add("Add", y, bias) if bias else y


def _rms_norm(add: Builder, x: str, scale: str, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> str:
    mean_square = add("ReduceMean", add("Square", x), axes=tuple(range(axis % add.rank(x), add.rank(x))))
    return add("Mul", add("Mul", x, _gain(add, mean_square, epsilon)), scale)


_POWERS: dict[float, Callable[[Builder, str], str]] = {
    1: lambda add, x: x,
    2: lambda add, x: add("Square", x),
    3: lambda add, x: add("Mul", add("Square", x), x),
    0.5: lambda add, x: add("Sqrt", x),
    -0.5: lambda add, x: add("Reciprocal", add("Sqrt", x)),
    -1: lambda add, x: add("Reciprocal", x),
}


def _power(add: Builder, x: str, exponent: str) -> str:
    known = add.known(exponent)
    is_number = known is not None and known.numel() == 1 and known.ndim <= add.rank(x) and _is_float(add, x)
    if known is not None and is_number and (power := _POWERS.get(float(known))):
        return power(add, x)
    return add("Pow", x, exponent)


def _is_float(add: Builder, x: str) -> bool:
    return ir.DataType(add.dtype(x)).is_floating_point()


def _equal(add: Builder, a: str, b: str) -> str:
    """Floats are compared from each side, where the checked rule can see that they nearly tie."""
    if not _is_float(add, a):
        return add("Equal", a, b)
    return add("And", add("GreaterOrEqual", a, b), add("LessOrEqual", a, b))


def _cast(add: Builder, x: str, *, to: int, **_: Any) -> str:
    if to == ir.DataType.BOOL and _is_float(add, x):
        return add("Not", _equal(add, x, add.constant(0.0)))
    return add("Cast", x, to=to)


def _resize(add: Builder, x: str, *settings: str, **attrs: Any) -> str:
    if add.opset < 11:
        raise NotImplementedError("a Resize of opset 10")
    return add("Resize", x, *settings, **attrs)


def _hard_sigmoid(add: Builder, x: str, *, alpha: float = 0.2, beta: float = 0.5) -> str:
    return add("Clip", add("Add", _times(add, x, alpha), add.constant(beta)), min=0.0, max=1.0)


def _gelu(add: Builder, x: str, *, approximate: str = "none") -> str:
    if approximate == "none":
        gate = add("Erf", _times(add, x, 0.5**0.5))
    else:
        cube = _POWERS[3](add, x)
        gate = add("Tanh", _times(add, add("Add", x, _times(add, cube, 0.044715)), (2 / torch.pi) ** 0.5))
    return add("Mul", _times(add, x, 0.5), add("Add", gate, add.constant(1.0)))


def _softmax(op: str) -> Callable[..., str]:
    def lower(add: Builder, x: str, axis: int | None = None) -> str:
        if add.opset >= 13:
            return add(op, x, axis=-1 if axis is None else axis)
        # Before opset 13, everything from the axis on counts as one.
        flat = add(op, add("Flatten", x, axis=1 if axis is None else axis), axis=1)
        return add("Reshape", flat, add("Shape", x, still=True))

    return lower


def _chain(op: str) -> Callable[..., str]:
    def lower(add: Builder, first: str, *rest: str) -> str:
        for x in rest:
            first = add(op, first, x)
        return first

    return lower


def _constant(add: Builder, **attrs: Any) -> str:
    (value,) = attrs.values()
    return add.constant(torch.as_tensor(value))


def _filled(add: Builder, shape: str, value: torch.Tensor | None = None) -> str:
    return add("Expand", add.constant(0.0 if value is None else value.reshape(())), shape)


def _arg_max(add: Builder, x: str, select_last_index: int = 0, **attrs: Any) -> str:
    if select_last_index:
        raise NotImplementedError("ArgMax with select_last_index")
    return add("ArgMax", x, **attrs)


def _cumulative_sum(add: Builder, x: str, axis: str, exclusive: int = 0, reverse: int = 0) -> str:
    if exclusive or reverse:
        raise NotImplementedError("an exclusive or reverse CumSum")
    return add("CumSum", x, axis)


LOWERINGS: dict[str, Callable[..., str]] = {
    "Conv": _convolution("Conv"),
    "ConvTranspose": _convolution("ConvTranspose"),
    "Gemm": _gemm,
    "BatchNormalization": _batch_norm,
    "InstanceNormalization": _instance_norm,
    "GroupNormalization": _group_norm,
    "LayerNormalization": _layer_norm,
    "RMSNormalization": _rms_norm,
    "Pow": _power,
    "Equal": _equal,
    "Resize": _resize,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda add, x: add("Mul", x, _hard_sigmoid(add, x, alpha=1 / 6)),
    "PRelu": lambda add, x, slope: add("Add", add("Relu", x), add("Mul", add("Clip", x, max=0.0), slope)),
    "Gelu": _gelu,
    "Softmax": _softmax("Softmax"),
    "LogSoftmax": _softmax("LogSoftmax"),
    "GlobalAveragePool": lambda add, x: add("ReduceMean", x, axes=tuple(range(2, add.rank(x)))),
    "GlobalMaxPool": lambda add, x: add("ReduceMax", x, axes=tuple(range(2, add.rank(x)))),
    "Sum": _chain("Add"),
    "Max": _chain("Max"),
    "Min": _chain("Min"),
    "Mean": lambda add, *xs: _times(add, _chain("Add")(add, *xs), 1 / len(xs)),
    "Identity": lambda add, x: x,
    # A model whose dropout is live is not repeatable, and never comes here.
    "Dropout": lambda add, x, *_, **__: x,
    "Cast": _cast,
    "CastLike": lambda add, x, like, **_: _cast(add, x, to=add.dtype(like)),
    # Its first operand gives the type.
    "Range": lambda add, start, end, step: add("Range", start, start, end, step),
    "Constant": _constant,
    "ConstantOfShape": _filled,
    "ArgMax": _arg_max,
    "CumSum": _cumulative_sum,
    "Shape": lambda add, x, **attrs: add("Shape", x, still=True, **attrs),
    "Size": lambda add, x: add("Size", x, still=True),
    # Attention tests for rows that are wholly masked, which no probe changes.
    "IsNaN": lambda add, x: add("IsNaN", x, still=add.producer(x) == "Softmax"),
}
