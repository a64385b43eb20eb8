"""Baking a plugin into a plain ONNX file."""

import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from ..core.description import Description
from ..core.losses import SMALLEST_PROBABILITY, Head, losses_for
from ..core.plugin import Plugin
from ..core.storage import PathLike
from ..core.validation import checked_inputs
from ..protos.errors import BadFile, EmptyBatch, InvalidArgument, UnknownModel, VersionMismatch
from .engine import Tensors
from .loading import batch_statistics, tunable
from .loading.graph import Editor, name_of, prune
from .loading.join import joined
from .loading.output import choose_output, strip_activation
from .loading.prepare import Prepared, prepare
from .loading.preprocess import preprocess
from .loading.read import read
from .loading.session import Session
from .loading.write import replace_output, widen_inside, write
from .mounting import for_the_file
from .settings import ModelSettings, read_settings

Batches = Callable[[Description], Iterable[Tensors]]


def apply(
    source: PathLike,
    plugin: Plugin | PathLike,
    out: PathLike,
    *,
    batches: Batches | None = None,
    model: str = "",
    **options: Any,
) -> None:
    """Write the model that `serve(source, **options)` answers from under `plugin`, with its file's inputs and outputs.

    Where the model uses batch statistics, they are frozen from `batches`, which is given the model's description and
    yields shuffled batches of inputs.
    """
    models = read_settings(source, options).models
    if not models:
        raise UnknownModel(f"{source} has only private models, which take no plugin")
    if (model or len(models) > 1) and model not in models:
        raise UnknownModel(f"choose the model to apply the plugin to: one of {', '.join(models)}")
    settings = models[model] if model else next(iter(models.values()))
    if Path(out).exists() and settings.file.exists() and settings.file.samefile(out):
        raise BadFile(f"{out} is the model that is served, and the plugin's base; write the result to another file")
    plugin, prepared = plugin if isinstance(plugin, Plugin) else Plugin.load(plugin), prepare(settings)
    graph, head = prepared.model.graph, prepared.head
    plugin = for_the_file(plugin, prepared, settings)
    if plugin.model_version != prepared.version and plugin.model_version[:32] == prepared.version[:32]:
        raise VersionMismatch(
            "the plugin was made for this file under other settings; give the oracle.toml it was served by"
        )
    plugin.require_version(prepared.version)

    allowed = tunable.movable(graph, settings.tunable)
    if forbidden := [name for name in plugin.offset if name not in allowed]:
        raise BadFile(f"the plugin has an offset for {forbidden[0]!r}, which is not a tunable weight of the model")

    baked, _ = read(settings.file)
    if plugin.offset:
        widen_inside(baked)
    _add_offset(baked, plugin)
    if batch_statistics.batch_norms(graph):
        if batches is None:
            raise InvalidArgument("the model uses batch statistics; give data (--data) to freeze them from")
        shapes = prepared.trial.inputs, head.output_shape, head.classes
        description = Description("", prepared.version, *shapes, tuple(losses_for(head)), independent_rows=False)
        _freeze(
            baked, prepared, plugin, (_fronted(plugin, checked_inputs(b, description)) for b in batches(description))
        )
    if settings.preprocesses:
        preprocess(baked, prepared.trial.inputs, settings)
    if settings.classes:
        _keep_classes(baked, head, settings)
    for front_end in reversed(plugin.front_ends):
        baked = joined(front_end, baked)
    write(baked, settings.file, out)


def _fronted(plugin: Plugin, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    for front_end in plugin.front_ends:
        inputs = inputs | {front_end.input: front_end(inputs[front_end.input])}
    return inputs


def _add_offset(model: ir.Model, plugin: Plugin) -> None:
    for name, delta in plugin.offset.items():
        value = model.graph.initializers.get(name)
        if value is None or value.const_value is None or value.const_value.shape.numpy() != delta.shape:
            raise BadFile(f"the plugin's offset {name!r} fits no weight of the model")
        if not delta.isfinite().all():
            raise BadFile(f"the plugin's offset {name!r} holds a NaN or an infinity")
        weight = value.const_value.numpy()
        value.const_value = ir.tensor((weight + delta.numpy(force=True)).astype(weight.dtype), name=name)


def _of_size(batches: Iterable[Tensors], rows: int | None) -> Iterator[Tensors]:
    """For a file with a fixed batch size, each batch in parts of that size, less the rows left over."""
    for batch in batches:
        total = len(next(iter(batch.values())))
        size = rows or total
        for start in range(0, total - size + 1, size):
            yield {name: x[start : start + size] for name, x in batch.items()}


def _freeze(baked: ir.Model, prepared: Prepared, plugin: Plugin, batches: Iterable[Tensors]) -> None:
    """Give each batch norm the mean and variance of all that it sees over the batches."""
    served = prepared.model.clone()
    _add_offset(served, plugin)
    outputs = [name_of(node.outputs[0]) for node in batch_statistics.batch_norms(served.graph)]
    statistics = batch_statistics.expand(served, prepared.survey)
    session = Session(served, outputs=[value for pair in statistics for value in pair])
    rows, sums = 0, dict.fromkeys(outputs, torch.zeros(()))
    for batch in _of_size(batches, prepared.trial.fixed_rows):
        values, count = session(batch), len(next(iter(batch.values())))
        rows += count
        for name, pair in zip(outputs, statistics, strict=True):
            mean, variance = (values[name_of(value)].double().flatten() for value in pair)
            sums[name] = sums[name] + count * torch.stack([mean, variance + mean.square()])
    if not rows:
        raise EmptyBatch("there are no rows to freeze the batch statistics from")

    edit = Editor(baked)
    for node in batch_statistics.batch_norms(baked.graph):
        if (name := name_of(node.outputs[0])) in sums:
            edit.before, (mean, square) = node, sums[name] / rows
            old = node.inputs[3]
            dtype = old.dtype.numpy() if old is not None and old.dtype is not None else np.float32
            for place, frozen in ((3, mean), (4, (square - mean.square()).clamp(min=0))):
                node.replace_input_with(place, edit.constant(frozen.numpy().astype(dtype)))
            node.resize_outputs(1)
            del node.attributes["training_mode"]
    prune(baked.graph)


def _keep_classes(model: ir.Model, head: Head, settings: ModelSettings) -> None:
    """The graph is left with one output: the chosen scores, normalised among themselves."""
    name = choose_output(model, settings.output)
    # The classes that are kept may all have had probabilities too small for float32.
    stripped = head.computed != head.declared and strip_activation(model)
    edit, old = Editor(model), model.graph.outputs[0]
    dtype = old.dtype or ir.DataType.FLOAT
    columns = edit("Reshape", old, edit.integers([-1, math.prod(head.shape)]))
    scores = edit("Gather", columns, edit.integers(head.subset or ()), axis=1)
    if head.declared == "log_probabilities":
        scores = edit("LogSoftmax", scores, axis=1)
    elif stripped:
        scores = edit("Sigmoid", scores) if head.declared == "sigmoids" else edit("Softmax", scores, axis=1)
    elif head.declared == "probabilities":
        floor = edit.constant(np.array(SMALLEST_PROBABILITY, dtype.numpy()))
        scores = edit("Add", edit("Relu", edit("Sub", scores, floor)), floor)  # a Max that every opset broadcasts
        scores = edit("Div", scores, edit.with_axes("ReduceSum", scores, [1]))
    replace_output(edit, 0, scores, ir.TensorType(dtype), ir.Shape([None, *head.output_shape]), name)
