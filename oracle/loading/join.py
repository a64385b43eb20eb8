"""Putting a plugin's front-end before a model, in one graph."""

import onnx.version_converter
import onnx_ir as ir

from ...core.front_end import FrontEnd
from ...protos.errors import BadFile, BadModel
from .graph import Editor, name_of
from .read import from_proto


def joined(front_end: FrontEnd, model: ir.Model) -> ir.Model:
    """The model, edited in place so that its input passes through the front-end first."""
    front = ir.serde.deserialize_model(front_end.proto())
    opset = front.opset_imports[""]
    if model.opset_imports.setdefault("", opset) != opset:
        # A graph has one opset, and converting to a newer one is the direction that works.
        older, newest = (model, opset) if model.opset_imports[""] < opset else (front, model.opset_imports[""])
        try:
            converted = onnx.version_converter.convert_version(ir.serde.serialize_model(older), newest)
        except Exception as error:
            raise BadModel(f"the model and the front-end cannot be brought to one opset, {newest}: {error}") from None
        upgraded = from_proto(converted)
        model, front = (upgraded, front) if older is model else (model, upgraded)
    model.ir_version = max(model.ir_version, front.ir_version)
    target = next((value for value in model.graph.inputs if name_of(value) == front_end.input), None)
    if target is None:
        raise BadFile(f"the plugin's front-end is for an input {front_end.input!r}, which the model does not have")

    edit = Editor(model)
    edit.before = model.graph[0]

    def copied() -> ir.Value:
        copies = {front.graph.inputs[0]: edit("Cast", target, to=ir.DataType.FLOAT)}
        for value in front.graph.initializers.values():
            copies[value] = edit("Constant", value=value.const_value)
        for node in front.graph:
            inputs = [None if value is None else copies[value] for value in node.inputs]
            outputs = [ir.Value(name=edit.fresh_name()) for _ in node.outputs]
            edit.insert(ir.Node(node.domain, node.op_type, inputs, node.attributes.values(), outputs=outputs))
            copies.update(zip(node.outputs, outputs, strict=True))
        return edit("Cast", copies[front.graph.outputs[0]], to=target.dtype)

    edit.reroute(target, copied)
    return model
