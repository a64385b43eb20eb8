"""Finding made-up batches that a graph accepts."""

from collections.abc import Mapping

import onnx_ir as ir

from ...core.description import FREE, Input, fits
from ...core.trial import Trial, sizings
from ...protos.errors import BadModel
from .graph import TORCH_DTYPES, name_of
from .session import Session
from .squeeze import pin_squeezes


def find_trial(model: ir.Model, shapes: Mapping[str, tuple[int, ...]]) -> tuple[Trial, Session]:
    """`shapes` are the owner's, for inputs whose own are missing or free. Bare squeezes are pinned in place."""
    names = [name_of(value) for value in model.graph.inputs]
    if unknown := [name for name in shapes if name not in names]:
        raise BadModel(f"input_shapes names {unknown[0]!r}, but the model's inputs are {', '.join(names)}")
    if not names:
        raise BadModel("the model has no input")
    inputs = tuple(_declared(value, shapes.get(name_of(value))) for value in model.graph.inputs)
    leading = [value.shape[0] for value in model.graph.inputs if value.shape]
    declared_rows = next((size for size in leading if isinstance(size, int) and size > 0), None)
    try:
        session = Session(model)
    except Exception as error:
        raise BadModel(f"ONNX Runtime refuses the model: {str(error).strip()}") from None
    failure = None
    for sized in sizings(inputs):
        # A graph may say that its batch size is free, and still have 1 baked in.
        for fixed_rows in (declared_rows,) if declared_rows else (None, 1):
            trial = Trial(inputs, sized, fixed_rows)
            try:
                output = session.output(batch := trial.batch())
                if pin_squeezes(model, trial):
                    session = Session(model)
                    output = session.output(batch)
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
