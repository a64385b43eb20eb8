"""Reading a model file into a tidy graph."""

import hashlib
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes import common

from ...protos.errors import BadModel
from .graph import is_float
from .names import name_weights


def read(path: Path) -> tuple[ir.Model, str]:
    """The model with all its weights in memory, and a digest that covers its side files too."""
    try:
        model = from_proto(onnx.load(path, "protobuf", load_external_data=False))
        ir.external_data.set_base_dir(model.graph, path.parent)
        tensors = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
        external = [tensor for tensor in tensors if isinstance(tensor, ir.ExternalTensor)]
        side_files = sorted({Path(tensor.path) for tensor in external})
        digest = hashlib.sha256()
        for file in (path, *side_files):
            with file.open("rb") as stream:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
        for tensor in external:
            if Path(tensor.path).stat().st_size < (tensor.offset or 0) + tensor.nbytes:
                raise BadModel(f"{tensor.path}, which holds the weights of {path.name}, is cut short")
        ir.external_data.load_to_model(model)
    except BadModel:
        raise
    except OSError as error:
        hint = "" if Path(error.filename or path) == path else f", which holds the weights of {path.name}"
        raise BadModel(f"cannot read {error.filename or path}{hint}: {error.strerror}") from None
    except (DecodeError, ValueError, ir.serde.SerdeError) as error:
        raise BadModel(f"{path} is not an ONNX model: {error}") from None
    if not len(model.graph):
        raise BadModel(f"{path} is not an ONNX model: it has no nodes")
    if not model.opset_imports:
        raise BadModel(f"{path} declares no opset, so its operators have no defined meaning; export it again")

    # Before IR version 4, every weight had to be listed as an input too.
    model.ir_version = max(model.ir_version, 4)
    common.RemoveInitializersFromInputsPass()(model)
    if model.functions:
        common.InlinePass()(model)
    common.TopologicalSortPass()(model)
    if not any(is_float(value) for value in model.graph.initializers.values()):
        # Some exporters keep the weights in Constant nodes.
        common.LiftConstantsToInitializersPass(size_limit=2)(model)
    name_weights(model.graph)
    return model, digest.hexdigest()[:32]


def is_map(info: onnx.ValueInfoProto) -> bool:
    return info.type.HasField("map_type") or info.type.sequence_type.elem_type.HasField("map_type")


def from_proto(proto: onnx.ModelProto) -> ir.Model:
    for info in (*proto.graph.output, *proto.graph.value_info):
        # onnx-ir has no map type, which a ZipMap gives. ONNX Runtime works the type out again.
        if is_map(info):
            info.ClearField("type")
    return ir.serde.deserialize_model(proto)
