"""The owner's preprocessing, as the first nodes of the graph."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ...core.description import Input
from ...protos.errors import BadModel
from ..settings import ModelSettings
from .graph import Editor, is_float


def preprocess(model: ir.Model, inputs: Sequence[Input], settings: ModelSettings) -> None:
    """The model now takes x, and its old input is (x·scale − mean)/std."""
    floats = [(value, spec) for value, spec in zip(model.graph.inputs, inputs, strict=True) if is_float(value)]
    if len(floats) != 1:
        raise BadModel(f"scale, mean and std need a model with one input of floats; this has {len(floats)}")
    ((value, spec),) = floats
    assert value.dtype is not None
    dtype, edit = value.dtype.numpy(), Editor(model)
    edit.before = model.graph[0]
    mean, std = (_along_channels(getattr(settings, name), spec, name) for name in ("mean", "std"))

    def normalised() -> ir.Value:
        scaled = edit("Mul", value, edit.constant((settings.scale / std).astype(dtype)))
        return edit("Sub", scaled, edit.constant((mean / std).astype(dtype)))

    edit.reroute(value, normalised)


def _along_channels(numbers: Sequence[float], spec: Input, name: str) -> np.ndarray:
    if len(numbers) == 1:
        return np.array(numbers)
    axes = [axis for axis, size in enumerate(spec.shape) if size == len(numbers)]
    if len(axes) != 1:
        raise BadModel(f"{name} has {len(numbers)} values, which must match one axis of rows of {list(spec.shape)}")
    return np.array(numbers).reshape(-1, *[1] * (len(spec.shape) - 1 - axes[0]))
