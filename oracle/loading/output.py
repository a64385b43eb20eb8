"""Which output to serve, and what its numbers mean."""

import math

import onnx_ir as ir
import torch

from ...core.description import FREE
from ...core.losses import Head, OutputKind
from ...protos.errors import BadModel
from ..settings import ModelSettings
from .graph import Editor, is_float, name_of, prune
from .session import Session
from .trial import Trial, agree

_FINAL_ACTIVATIONS: dict[str, OutputKind] = {
    "Softmax": "probabilities",
    "LogSoftmax": "log_probabilities",
    "Sigmoid": "sigmoids",
}
_PASSIVE = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Cast")


def choose_output(model: ir.Model, wanted: str | None) -> None:
    """Leave the graph with one output, a tensor of floats. A ZipMap gives way to the probabilities that it wraps."""
    graph, candidates = model.graph, {}
    for value in graph.outputs:
        node = value.producer()
        if node is not None and node.op_type == "ZipMap" and (wrapped := node.inputs[0]) is not None:
            candidates[name_of(value)] = wrapped
        elif is_float(value):
            candidates[name_of(value)] = value
    wanted = wanted or (
        "logits" if "logits" in candidates else next(iter(candidates)) if len(candidates) == 1 else None
    )
    if wanted not in candidates:
        if not candidates:
            raise BadModel("the model has no output of floats, such as logits or probabilities, to take a loss of")
        raise BadModel(f"set output to the one to serve: the model has {', '.join(candidates)}")
    graph.outputs.clear()
    graph.outputs.append(candidates[wanted])
    prune(graph)


def find_head(model: ir.Model, trial: Trial, settings: ModelSettings) -> tuple[ir.Model, Head]:
    """The graph without a final softmax or sigmoid, whose rounding would swamp small differences, and its head."""
    batch = trial.batch()
    output = _output(model, batch)
    shape = _row_shape(model, trial, output)
    if FREE in shape or sum(size > 1 for size in shape) > 1 or settings.output_kind == "values":
        if settings.output_kind not in (None, "values") or settings.classes:
            raise BadModel(f"rows of the output have shape {list(shape)}, which are not the scores of classes")
        return model, Head("values", "values", shape)
    if settings.classes and (
        max(settings.classes) >= math.prod(shape) or len({*settings.classes}) < len(settings.classes)
    ):
        raise BadModel(f"classes must be distinct numbers from 0 to {math.prod(shape) - 1}")

    stripped = model.clone()
    if (kind := _strip(stripped)) and settings.output_kind in (None, kind):
        whole = Head("logits", kind, shape)
        if agree(whole.outputs(whole.scores(_output(stripped, batch))), output.reshape(len(output), -1), 1e-3):
            return stripped, Head("logits", kind, shape, settings.classes)
    kind = settings.output_kind or _apparent_kind(output.reshape(len(output), -1))
    if kind == "probabilities" and math.prod(shape) == 1:
        kind = "sigmoids"
    return model, Head(kind, kind, shape, settings.classes)


def _output(model: ir.Model, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    return next(iter(Session(model, optimise=False)(batch).values()))


def _row_shape(model: ir.Model, trial: Trial, output: torch.Tensor) -> tuple[int, ...]:
    """Where inputs have free dimensions, so may an output that is more than a vector."""
    if output.ndim <= 2 or trial.inputs == trial.sized or math.prod(output.shape[2:]) == 1:
        return tuple(output.shape[1:])
    return (FREE,) * (output.ndim - 1)


def _strip(model: ir.Model) -> OutputKind | None:
    node = model.graph.outputs[0].producer()
    while node is not None and node.op_type in _PASSIVE and node.inputs[0] is not None:
        node = node.inputs[0].producer()
    if node is None or node.op_type not in _FINAL_ACTIVATIONS:
        return None
    edit = Editor(model)
    edit.before, logits = node, node.inputs[0]
    edit.reroute(node.outputs[0], lambda: edit("Identity", logits))
    prune(model.graph)
    return _FINAL_ACTIVATIONS[node.op_type]


def _apparent_kind(output: torch.Tensor) -> OutputKind:
    """For trees, and for softmaxes that are quantised or spelt out. Logits do not sum to 1 by chance."""
    if output.shape[1] == 1:
        return "values"
    if output.min() >= -1e-5 and (output.sum(1) - 1).abs().max() < 0.1:
        return "probabilities"
    return "log_probabilities" if output.logsumexp(1).abs().max() < 1e-3 else "logits"
