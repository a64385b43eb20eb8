"""Running a 16-bit model in float32: its own rounding is far larger than a probe."""

import numpy as np
import onnx_ir as ir

_NARROW = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def widen(model: ir.Model) -> bool:
    """Whether there was anything to widen."""
    widened = False
    for graph in model.graphs():
        for value in (*graph.inputs, *graph.initializers.values(), *(v for node in graph for v in node.outputs)):
            if isinstance(value.type, ir.TensorType) and value.type.dtype in _NARROW:
                value.type, widened = ir.TensorType(ir.DataType.FLOAT), True
            if value.const_value is not None and value.const_value.dtype in _NARROW:
                value.const_value, widened = _wide(value.const_value), True
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype in _NARROW:
                    node.attributes[name], widened = ir.AttrTensor(name, _wide(attribute.value)), True
                elif name in ("to", "dtype") and attribute.value in _NARROW:
                    node.attributes[name], widened = ir.AttrInt64(name, ir.DataType.FLOAT), True
    return widened


def _wide(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.tensor(tensor.numpy().astype(np.float32), name=tensor.name)
