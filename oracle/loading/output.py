"""Which output to serve, and what its numbers mean."""

import dataclasses
import math

import onnx_ir as ir
import torch

from ...core.choices import OutputKind
from ...core.losses import Head
from ...core.outputs import chosen_output, could_be, head_for
from ...core.trial import Trial, agree
from ...protos.errors import BadModel
from ..settings import ModelSettings
from .graph import Editor, is_float, name_of, prune
from .session import Session

_FINAL_ACTIVATIONS: dict[str, OutputKind] = {
    "Softmax": "probabilities",
    "LogSoftmax": "log_probabilities",
    "Sigmoid": "sigmoids",
}
_QUANTISED_ACTIVATIONS: dict[str, OutputKind] = {"QLinearSoftmax": "probabilities", "QLinearSigmoid": "sigmoids"}
_PASSIVE = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Cast", "Transpose")
_ROUNDING = ("QuantizeLinear", "DequantizeLinear")


def choose_output(model: ir.Model, wanted: str | None) -> str:
    """Leave the graph with one output, a tensor of floats, and give its name in the file.

    A ZipMap gives way to the probabilities that it wraps.
    """
    graph, candidates = model.graph, {}
    for value in graph.outputs:
        node = value.producer()
        if node is not None and node.op_type == "ZipMap" and (wrapped := node.inputs[0]) is not None:
            candidates[name_of(value)] = wrapped
        elif is_float(value):
            candidates[name_of(value)] = value
    name = chosen_output(candidates, wanted)
    graph.outputs.clear()
    graph.outputs.append(candidates[name])
    prune(graph)
    return name


def find_head(model: ir.Model, trial: Trial, settings: ModelSettings) -> tuple[ir.Model, Head]:
    """The graph without a final softmax or sigmoid, whose rounding would swamp small differences, and its head."""
    batch = trial.batch()
    output = _output(model, batch)
    shape, rows = trial.row_shape(output), output.reshape(len(output), -1)
    last = _last_node(model, _PASSIVE + _ROUNDING)
    ending = (_FINAL_ACTIVATIONS | _QUANTISED_ACTIVATIONS).get(last.op_type) if last is not None else None
    if sum(size != 1 for size in shape) > 1 or settings.output_kind == "values":
        head = head_for(output, shape, settings.output_kind, settings.classes)
        return model, dataclasses.replace(head, computed=ending or "values") if head.declared == "values" else head
    if ending is None or not could_be(ending, rows):
        regression = last is not None and last.op_type.endswith("Regressor")
        return model, head_for(
            output, shape, settings.output_kind or ("values" if regression else None), settings.classes
        )
    if settings.output_kind == "logits" and ending != "log_probabilities":
        raise BadModel(f"output_kind is logits, but the graph ends in {ending}; leave it out")
    head = head_for(output, shape, settings.output_kind or ending, settings.classes)
    # An int8 model's own rounding is part of its answers, so its activation stays.
    if head.declared == ending and strip_activation(stripped := model.clone()):
        whole = Head("logits", ending, shape)
        if agree(whole.outputs(whole.scores(_output(stripped, batch))), rows, 1e-3):
            return stripped, dataclasses.replace(head, computed="logits")
    return model, head


def doubt_about(head: Head, model: ir.Model, trial: Trial) -> str | None:
    """A note for the owner, where the graph does not settle what its output is."""
    if head.computed == "values" and math.prod(head.shape) == 1:
        return "its one output is read as a plain value; if it scores a class, set output_kind to logits or sigmoids"
    last = _last_node(model, _PASSIVE)
    plain = last is not None and last.op_type in ("Gemm", "MatMul", "Add", "Conv")
    if head.declared == "logits" and not plain and could_be("sigmoids", _output(model, trial.batch()).reshape(-1, 1)):
        return "its outputs are read as logits, though they lie in 0..1; if they are probabilities, set output_kind"
    return None


def _output(model: ir.Model, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    return Session(model, optimise=False).output(batch)


def _last_node(model: ir.Model, skipped: tuple[str, ...]) -> ir.Node | None:
    node = model.graph.outputs[0].producer()
    while node is not None and node.op_type in skipped and node.inputs[0] is not None:
        node = node.inputs[0].producer()
    return node


def strip_activation(model: ir.Model) -> bool:
    """Take a final softmax or sigmoid off the graph. Whether there was one."""
    node = _last_node(model, _PASSIVE)
    if node is None or node.op_type not in _FINAL_ACTIVATIONS:
        return False
    edit = Editor(model)
    edit.before, logits = node, node.inputs[0]
    edit.reroute(node.outputs[0], lambda: edit("Identity", logits))
    prune(model.graph)
    return True
