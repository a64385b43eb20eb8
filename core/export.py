"""Turning a `torch.nn.Module` into a file that an oracle can serve."""

import contextlib
import copy
import io
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import nn

from ..protos.errors import BadModel
from .messages import first_line
from .storage import PathLike, replacing

if TYPE_CHECKING:
    import onnx_ir as ir

OPSET = 20
LARGEST_SINGLE_FILE = 1_900_000_000  # a protobuf message ends at 2 GiB


def export(
    module: nn.Module,
    example: torch.Tensor | tuple[torch.Tensor, ...],
    path: PathLike,
    *,
    batch_statistics: bool = False,
) -> Path:
    """Write `module` as ONNX, with its own parameter names and a free batch size. The module is left as it was.

    `example` is a batch of any size, or a tuple of them for a module with several inputs. With `batch_statistics`,
    batch norm uses each query's own mean and variance, as in training; dropout is off either way.
    """
    save(to_onnx(module, example, batch_statistics=batch_statistics), path)
    return Path(path)


def to_onnx(
    module: nn.Module, example: torch.Tensor | tuple[torch.Tensor, ...], *, batch_statistics: bool = False
) -> "ir.Model":
    import onnx_ir as ir
    from onnx_ir.passes import common

    module = copy.deepcopy(module).cpu().eval()
    untracked = _track_statistics(module)
    # Tracing would take a batch of one for a fixed size.
    examples = tuple(x.detach().cpu()[[0, -1]] for x in (example if isinstance(example, tuple) else (example,)))
    rows = torch.export.Dim("rows")
    shapes = torch.export.ShapesCollection()
    for tensor in examples:
        shapes[tensor] = {0: rows}
    try:
        with _quiet():
            # The optimiser would fold batch norm, rename weights and merge those that happen to be equal.
            program = torch.onnx.export(
                module,
                examples,
                dynamic_shapes=shapes.dynamic_shapes(module, examples),
                opset_version=OPSET,
                dynamo=True,
                optimize=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise BadModel(f"torch cannot export the module: {first_line(error.__cause__ or error)}") from error
    assert program is not None
    model = program.model
    for node in model.graph:
        if node.op_type == "BatchNormalization":
            mean = node.inputs[3]
            if batch_statistics or (mean is not None and mean.name in untracked):
                node.attributes["training_mode"] = ir.AttrInt64("training_mode", 1)
                node.resize_outputs(3)
    _name_tied_weights(module, model.graph)
    settle_casts(model.graph)
    # The exporter's metadata holds Python stack traces, and with them the paths of the owner's machine.
    common.ClearMetadataAndDocStringPass()(model)
    common.NameFixPass()(model)
    return model


def save(model: "ir.Model", path: PathLike) -> None:
    """Write one self-contained file, unless the weights are too large for that."""
    import onnx_ir as ir

    tensors = [value.const_value for value in model.graph.initializers.values()]
    if sum(tensor.nbytes for tensor in tensors if tensor is not None) > LARGEST_SINGLE_FILE:
        ir.save(model, path, "protobuf", external_data=f"{Path(path).name}.data")
        return
    with replacing(path) as partial:
        ir.save(ir.external_data.load_to_model(model), partial, "protobuf")


def settle_casts(graph: "ir.Graph") -> None:
    """Turn each CastLike of a known type into a Cast.

    torch gives a convolution without a bias one of zeros, cast like its input. ONNX Runtime takes that for data, and
    so neither folds the batch norm after it nor uses its fast layout.
    """
    import onnx_ir as ir

    for node in graph:
        if node.op_type == "CastLike" and not node.domain and (like := node.inputs[1]) is not None and like.dtype:
            node.op_type, node.attributes["to"] = "Cast", ir.AttrInt64("to", like.dtype)
            node.resize_inputs(1)


def _track_statistics(module: nn.Module) -> set[str]:
    """Give every batch norm running statistics, so that each exports as one node; name the means that are new."""
    untracked = set()
    for name, layer in module.named_modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.running_mean is None:
            layer.running_mean, layer.running_var = torch.zeros(layer.num_features), torch.ones(layer.num_features)
            untracked.add(f"{name}.running_mean".lstrip("."))
    return untracked


def _name_tied_weights(module: nn.Module, graph: "ir.Graph") -> None:
    """The exporter keeps a tied weight under its last name, and `named_parameters` under its first."""
    first = {id(parameter): name for name, parameter in module.named_parameters()}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if name != (kept := first[id(parameter)]) and (value := graph.initializers.get(name)) is not None:
            if kept in graph.initializers:
                value.replace_all_uses_with(graph.initializers[kept])
                del graph.initializers[name]
            else:
                value.name = kept


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns about its own internals, which a caller can do nothing about."""
    levels = {(logger := logging.getLogger(name)): logger.level for name in ("torch.onnx", "torch.fx")}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        # On a failure, it also prints the part of the graph that it had traced.
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
