"""Writing an edited graph so that it takes and gives the types that its file did."""

from pathlib import Path

import onnx
import onnx_ir as ir

from ...core.export import save
from ...core.storage import PathLike, replacing
from .graph import Editor, name_of
from .read import is_map
from .widen import widen


def widen_inside(model: ir.Model) -> None:
    """Compute a 16-bit model in float32 between its inputs and outputs: 16-bit weights would round an offset away."""
    graph = model.graph
    inputs, outputs = ([value.type for value in values] for values in (graph.inputs, graph.outputs))
    if not widen(model):
        return
    edit = Editor(model)
    for place, (value, old) in enumerate(zip(list(graph.outputs), outputs, strict=True)):
        if old is not None and value.type != old:
            replace_output(edit, place, edit("Cast", value, to=old.dtype), old, value.shape)
    edit.before = graph[0]
    for value, old in zip(graph.inputs, inputs, strict=True):
        if value.type != old:
            edit.reroute(value, lambda value=value: edit("Cast", value, to=ir.DataType.FLOAT))  # type: ignore[misc]
            value.type = old


def replace_output(
    edit: Editor, place: int, new: ir.Value, kind: ir.TypeProtocol, shape: ir.Shape | None, name: str = ""
) -> None:
    """Make `new` an output of the graph, in the place and by default under the name of an old one."""
    old = edit.graph.outputs[place]
    edit.graph.outputs[place] = new
    name, old.name = name or name_of(old), edit.fresh_name()
    new.name, new.type, new.shape = name, kind, shape


def write(model: ir.Model, source: Path, out: PathLike) -> None:
    """A ZipMap's type, which onnx-ir cannot hold, is copied back from the source."""
    untyped = {name_of(value) for value in model.graph.outputs if value.type is None}
    if not untyped:
        save(model, out)
        return
    proto = ir.serde.serialize_model(model)
    original = onnx.load(source, "protobuf", load_external_data=False).graph.output
    types = {info.name: info.type for info in original if is_map(info)}
    for info in proto.graph.output:
        if info.name in untyped and info.name in types:
            info.type.CopyFrom(types[info.name])
    with replacing(out) as partial:
        onnx.save(proto, partial, "protobuf")
