"""Made-up batches that a model accepts, for finding out how it behaves."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir
import torch

from ...core.description import FREE, Input, fits
from ...protos.errors import BadModel
from .graph import TORCH_DTYPES, name_of
from .session import Session

ROWS = 3
_LIKELY_SIZES = (32, 224, 28, 8, 3, 1)


@dataclass(frozen=True)
class Trial:
    """`sized` is `inputs` with a size for each free dimension. `fixed_rows` is any batch size that is baked in."""

    inputs: tuple[Input, ...]
    sized: tuple[Input, ...]
    fixed_rows: int | None

    def batch(self, rows: int | None = None, seed: int = 0) -> dict[str, torch.Tensor]:
        """Floats lie in 0..1. Integers are 0 or 1, which suits tokens and masks alike, or any byte."""
        generator = torch.Generator().manual_seed(seed)
        batch = {}
        for spec in self.sized:
            dtype = getattr(torch, spec.dtype)
            values = torch.rand(rows or self.fixed_rows or ROWS, *spec.shape, generator=generator, dtype=torch.float32)
            values = values if dtype.is_floating_point else values * 255 if dtype == torch.uint8 else values < 0.8
            batch[spec.name] = values.to(dtype)
        return batch


def find_trial(model: ir.Model, shapes: Mapping[str, tuple[int, ...]]) -> tuple[Trial, Session]:
    """`shapes` are the owner's, for inputs whose own are missing or free."""
    names = [name_of(value) for value in model.graph.inputs]
    if unknown := [name for name in shapes if name not in names]:
        raise BadModel(f"input_shapes names {unknown[0]!r}, but the model's inputs are {', '.join(names)}")
    if not names:
        raise BadModel("the model has no input")
    inputs = tuple(_declared(value, shapes.get(name_of(value))) for value in model.graph.inputs)
    first = model.graph.inputs[0].shape
    declared_rows = first[0] if first and isinstance(first[0], int) and first[0] > 0 else None
    try:
        session = Session(model)
    except Exception as error:
        raise BadModel(f"ONNX Runtime refuses the model: {str(error).strip()}") from None
    failure = None
    for sized in _sizings(inputs):
        # A graph may say that its batch size is free, and still have 1 baked in.
        for fixed_rows in (declared_rows,) if declared_rows else (None, 1):
            trial = Trial(inputs, sized, fixed_rows)
            try:
                output = next(iter(session(batch := trial.batch()).values()))
            except Exception as error:
                failure = failure or str(error).strip()
                continue
            if output.shape[:1] == next(iter(batch.values())).shape[:1]:
                return trial, session
            failure = failure or f"the output, of shape {list(output.shape)}, does not have one row for each input row"
    hint = "; set input_shapes" if any(FREE in spec.shape for spec in inputs) else ""
    raise BadModel(f"the model fails on a trial batch{hint}: {failure}")


def _declared(value: ir.Value, shape: tuple[int, ...] | None) -> Input:
    name = name_of(value)
    if not isinstance(value.type, ir.TensorType) or value.type.dtype not in TORCH_DTYPES:
        raise BadModel(f"input {name!r} has type {value.type}; inputs must be tensors of numbers")
    if value.shape is None and shape is None:
        raise BadModel(f"input {name!r} has no shape; set input_shapes")
    if value.shape is not None:
        if not len(value.shape):
            raise BadModel(f"input {name!r} is a scalar; every input must have the rows as its first dimension")
        own = tuple(size if isinstance(size, int) and size > 0 else FREE for size in value.shape[1:])
        if shape is not None and not fits(shape, own):
            raise BadModel(f"input_shapes gives {name!r} rows of {list(shape)}, but the model has {list(own)}")
        shape = shape or own
    return Input(name, str(TORCH_DTYPES[value.type.dtype]).removeprefix("torch."), shape or ())


def _sizings(inputs: Sequence[Input]) -> Iterator[tuple[Input, ...]]:
    """Guesses for the free dimensions: all of one size, or so but for the channels of an image."""
    guesses: dict[tuple[Input, ...], None] = {}
    for size in _LIKELY_SIZES:
        for channels in ({}, {0: 3}, {2: 3}, {0: 1}, {2: 1}):
            sized = []
            for spec in inputs:
                special = channels if len(spec.shape) == 3 else {}
                shape = tuple(special.get(axis, size) if n == FREE else n for axis, n in enumerate(spec.shape))
                sized.append(Input(spec.name, spec.dtype, shape))
            guesses[tuple(sized)] = None
    yield from guesses


def agree(a: torch.Tensor, b: torch.Tensor, tolerance: float) -> bool:
    """Whether the norm of the gap is within `tolerance` of the norm of `b`. Masks and NaNs must match in place."""
    a, b = (x.double().nan_to_num(0).clamp(-1e30, 1e30) for x in (a, b))
    return a.shape == b.shape and bool((a - b).norm() <= tolerance * b.norm() + 1e-12)
