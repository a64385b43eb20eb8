"""ONNX operators in torch, for any float type. Each takes tensors, and its attributes by their ONNX names.

An attribute that a function does not know makes it fail, and the model then takes the general path.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ..loading.graph import TORCH_DTYPES
from .change import pick
from .resizing import resize
from .windows import average_pool, convolve, convolve_transposed, max_pool

Tensor = torch.Tensor
Ints = Sequence[int]


def _reshape(x: Tensor, *, shape: Ints, allowzero: int = 0) -> Tensor:
    return x.reshape([x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(shape)])


def _unsqueeze(x: Tensor, *, axes: Ints | int) -> Tensor:
    axes = (axes,) if isinstance(axes, int) else axes
    for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


def _slice(x: Tensor, *, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Tensor:
    for place, axis in enumerate(axes or range(len(starts))):
        step = steps[place] if steps else 1
        start, end, _ = slice(starts[place], ends[place], step).indices(x.shape[axis])
        if step < 0:
            x, start, end = x.flip(axis), x.shape[axis] - 1 - start, x.shape[axis] - 1 - end
        x = x[(*[slice(None)] * (axis % x.ndim), slice(start, end, abs(step)))]
    return x


def _part(x: Tensor, *, part: int, num_outputs: int = 1, axis: int = 0, split: Ints | int | None = None) -> Tensor:
    sizes = list(split) if isinstance(split, Sequence) else split
    return torch.split(x, sizes or math.ceil(x.shape[axis] / num_outputs), axis)[part]


def _pad(x: Tensor, *, pads: Ints, value: Any = 0, axes: Ints | None = None, mode: str = "constant") -> Tensor:
    axes = axes or range(x.ndim)
    amounts = [0] * 2 * x.ndim
    for place, axis in enumerate(axes):
        axis, before, after = axis % x.ndim, pads[place], pads[len(axes) + place]
        if mode == "constant":
            amounts[2 * (x.ndim - 1 - axis) : 2 * (x.ndim - axis)] = before, after
        elif before or after:
            last = x.shape[axis] - 1
            at = torch.arange(-before, last + 1 + after, device=x.device)
            at = {"edge": at.clamp(0, last), "wrap": at % (last + 1), "reflect": last - (last - at.abs()).abs()}[mode]
            x = x.index_select(axis, at)
    return F.pad(x, amounts, value=_number(value)) if mode == "constant" else x


# Lookups wrap an index that is out of range, since on a GPU it would end the process's use of the device for good.
# Whoever runs one also asks `out_of_range`.
LOOKUPS = ("Gather", "GatherElements", "GatherND", "ScatterND")


def out_of_range(op: str, operands: Sequence[Tensor], attrs: Mapping[str, Any]) -> Tensor:
    """Whether a lookup has an index outside its table, as a boolean that stays on the device."""
    table, indices = operands[:2]
    if op.endswith("ND"):
        pairs = list(zip(indices.unbind(-1), table.shape, strict=False))
    else:
        pairs = [(indices, table.shape[attrs.get("axis", 0)])]
    return torch.stack([((index < -size) | (index >= size)).any() for index, size in pairs]).any()


def _gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis %= x.ndim
    picked = pick(x, axis, indices.flatten() % x.shape[axis])
    return picked.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _places(x: Tensor, indices: Tensor) -> tuple[Tensor, ...]:
    return tuple(index % size for index, size in zip(indices.unbind(-1), x.shape, strict=False))


def _gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    if batch_dims:
        raise NotImplementedError("GatherND with batch_dims")
    return x[_places(x, indices)]


def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    if reduction not in ("none", "add"):
        raise NotImplementedError(f"ScatterND with the reduction {reduction}")
    return x.index_put(_places(x, indices), updates, accumulate=reduction == "add")


def reduced_axes(rank: int, axes: Ints | int | None = None, noop_with_empty_axes: int = 0) -> tuple[int, ...]:
    if isinstance(axes, int):
        return (axes % rank,)
    return tuple(axis % rank for axis in axes) if axes else () if noop_with_empty_axes else tuple(range(rank))


def _reduction(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def operator(x: Tensor, *, keepdims: int = 1, **which: Any) -> Tensor:
        axes = reduced_axes(x.ndim, **which)
        return reduce(x, dim=axes, keepdim=bool(keepdims)) if axes else x

    return operator


def _product(x: Tensor, dim: Ints, keepdim: bool) -> Tensor:
    for axis in sorted(dim, reverse=True):
        x = x.prod(axis, keepdim, dtype=x.dtype)
    return x


def _drift(x: Tensor, *, axes: Ints) -> Tensor:
    return x.new_zeros([1 if axis in axes else size for axis, size in enumerate(x.shape)])


def _number(value: Any) -> Any:
    """Exporters give a scalar as a tensor of any rank."""
    return _number(value[0]) if isinstance(value, tuple) else value


def bounds(min: Any = -math.inf, max: Any = math.inf) -> tuple[float, float]:
    return _number(min), _number(max)


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


def _cast(x: Tensor, *, to: int) -> Tensor:
    # The generic rule widens to float64, and a cast to float32 must not round that away.
    dtype = TORCH_DTYPES[to]
    return x if x.is_floating_point() and dtype.is_floating_point else x.to(dtype)


def _selu(x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Tensor:
    return gamma * F.elu(x, alpha)


OPERATORS: dict[str, Callable[..., Tensor]] = {
    # Products
    "Conv": convolve,
    "ConvTranspose": convolve_transposed,
    "MatMul": torch.matmul,
    "Einsum": lambda *xs, equation: torch.einsum(equation, *xs),
    # Arithmetic
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Div": _divide,
    "Pow": torch.pow,
    "Square": torch.square,
    "Max": torch.maximum,
    "Min": torch.minimum,
    "Mod": lambda a, b, fmod=0: torch.fmod(a, b) if fmod else torch.remainder(a, b),
    **{name: getattr(torch, name.lower()) for name in ("Abs", "Neg", "Sqrt", "Reciprocal", "Exp", "Log", "Erf")},
    **{name: getattr(torch, name.lower()) for name in ("Sin", "Cos", "Tan", "Atan", "Sinh", "Cosh", "Asinh")},
    **{name: getattr(torch, name.lower()) for name in ("Floor", "Ceil", "Round", "Sign")},
    # Activations
    "Relu": torch.relu,
    "LeakyRelu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "Clip": lambda x, **ends: x.clamp(*bounds(**ends)).to(x.dtype),
    "Sigmoid": torch.sigmoid,
    "Tanh": torch.tanh,
    "Elu": lambda x, alpha=1.0: F.elu(x, alpha),
    "Celu": lambda x, alpha=1.0: F.celu(x, alpha),
    "Selu": _selu,
    "Softplus": lambda x: F.softplus(x, threshold=50),
    "Softsign": F.softsign,
    "Mish": F.mish,
    "Softmax": lambda x, axis: x.softmax(axis),
    "LogSoftmax": lambda x, axis: x.log_softmax(axis),
    # Pools and reductions
    "MaxPool": max_pool,
    "AveragePool": average_pool,
    "ReduceMean": _reduction(torch.mean),
    "ReduceSum": _reduction(torch.sum),
    "ReduceProd": _reduction(_product),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMin": _reduction(torch.amin),
    "ReduceL2": _reduction(torch.linalg.vector_norm),
    "ReduceLogSumExp": _reduction(torch.logsumexp),
    "ArgMax": lambda x, axis=0, keepdims=1: x.argmax(axis, bool(keepdims)),
    "CumSum": lambda x, axis: x.cumsum(_number(axis)),
    # Moving values about
    "Reshape": _reshape,
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(axes),
    "Unsqueeze": _unsqueeze,
    "Transpose": lambda x, perm=None: x.permute(perm or tuple(reversed(range(x.ndim)))),
    "Concat": lambda *xs, axis: torch.cat(xs, axis),
    "Slice": _slice,
    "Part": _part,
    "Pad": _pad,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape)),
    "Tile": lambda x, repeats: x.repeat(repeats),
    "Gather": _gather,
    "GatherElements": lambda x, indices, axis=0: x.gather(axis, indices.long() % x.shape[axis]),
    "GatherND": _gather_nd,
    "ScatterND": _scatter_nd,
    "Resize": resize,
    "Trilu": lambda x, k=0, upper=1: x.triu(_number(k)) if upper else x.tril(_number(k)),
    "Where": torch.where,
    "Cast": _cast,
    # Logic
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "Xor": torch.logical_xor,
    "Not": torch.logical_not,
    "IsNaN": torch.isnan,
    # Shapes
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64, device=x.device),
    "Size": lambda x: torch.tensor(x.numel(), device=x.device),
    "Range": lambda like, start, end, step: torch.arange(
        _number(start), _number(end), _number(step), dtype=like.dtype, device=like.device
    ),
    # A normalisation takes the base's mean off a value. The mean of what is left, its drift, is 0 until a probe moves
    # it, and recentring takes that off too. In a plain pass, neither has anything to do.
    "Drift": _drift,
    "Recentre": lambda x, drift: x,
}

# Inputs that are really settings, by position. Older opsets have them as attributes of these same names.
SETTINGS: dict[str, dict[int, str]] = {
    "Reshape": {1: "shape"},
    "Expand": {1: "shape"},
    "Tile": {1: "repeats"},
    "Squeeze": {1: "axes"},
    "Unsqueeze": {1: "axes"},
    "Slice": {1: "starts", 2: "ends", 3: "axes", 4: "steps"},
    "Part": {1: "split"},
    "Pad": {1: "pads", 2: "value", 3: "axes"},
    "Clip": {1: "min", 2: "max"},
    "Trilu": {1: "k"},
    "CumSum": {1: "axis"},
    "Range": {1: "start", 2: "end", 3: "step"},
    "Resize": {1: "roi", 2: "scales", 3: "sizes"},
    **{name: {1: "axes"} for name in OPERATORS if name.startswith("Reduce")},
}
