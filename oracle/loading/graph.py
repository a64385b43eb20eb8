"""Small helpers for reading and editing onnx-ir graphs."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

TORCH_DTYPES: dict[int, torch.dtype] = {
    ir.DataType.FLOAT: torch.float32,
    ir.DataType.DOUBLE: torch.float64,
    ir.DataType.FLOAT16: torch.float16,
    ir.DataType.BOOL: torch.bool,
    ir.DataType.UINT8: torch.uint8,
    ir.DataType.INT8: torch.int8,
    ir.DataType.INT16: torch.int16,
    ir.DataType.INT32: torch.int32,
    ir.DataType.INT64: torch.int64,
}
ONNX_DTYPES = {dtype: ir.DataType(code) for code, dtype in TORCH_DTYPES.items()}


def name_of(value: ir.Value | None) -> str:
    return (value.name or "") if value is not None else ""


def to_torch(tensor: ir.TensorProtocol | None) -> torch.Tensor:
    assert tensor is not None
    return torch.from_numpy(np.array(tensor.numpy()))


def is_float(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.type.dtype.is_floating_point()


def operands(node: ir.Node) -> Iterator[ir.Value]:
    """A node's inputs, with the outer values that its subgraphs read."""
    nested = any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values())
    for inner in ir.traversal.RecursiveGraphIterator(ir.GraphView([], [], nodes=[node])) if nested else [node]:
        yield from (value for value in inner.inputs if value is not None and value.graph is node.graph)


def upstream(graph: ir.Graph, outputs: Iterable[ir.Value], stop: Collection[ir.Value] = ()) -> list[ir.Node]:
    """The nodes that compute `outputs` from `stop` and the graph's own inputs, in order."""
    found: set[ir.Node] = set()
    waiting = list(outputs)
    while waiting:
        value = waiting.pop()
        if value not in stop and (node := value.producer()) is not None and node not in found:
            found.add(node)
            waiting.extend(operands(node))
    return [node for node in graph if node in found]


def downstream(graph: ir.Graph, sources: Iterable[ir.Value]) -> set[ir.Value]:
    """The sources, and every value that depends on more than their shapes."""
    reached = set(sources)
    for node in graph:
        if node.op_type not in ("Shape", "Size") and not reached.isdisjoint(operands(node)):
            reached.update(node.outputs)
    return reached


def prune(graph: ir.Graph) -> None:
    """Drop what the outputs do not need. onnx-ir's own pass would also switch off batch statistics."""
    needed = upstream(graph, graph.outputs)
    kept = set(needed)
    graph.remove([node for node in graph if node not in kept], safe=True)
    read = {value for node in needed for value in operands(node)}
    for name in [name for name, value in graph.initializers.items() if value not in read]:
        del graph.initializers[name]


class Editor:
    """Adds nodes in front of `before`, or at the end, under names that the graph does not use."""

    def __init__(self, model: ir.Model) -> None:
        self.graph, self.opset = model.graph, model.opset_imports.setdefault("", 13)
        self.before: ir.Node | None = None
        self._taken = set(ir.convenience.create_value_mapping(model.graph))
        self._taken.update(node.name for node in model.graph.all_nodes() if node.name)
        self._count = 0

    def __call__(self, op: str, *inputs: ir.Value | None, **attrs: Any) -> ir.Value:
        return self.insert(ir.node(op, inputs, attrs, outputs=[ir.Value(name=self.fresh_name())]))

    def insert(self, node: ir.Node) -> ir.Value:
        node.name = self.fresh_name()
        if self.before is None:
            self.graph.append(node)
        else:
            self.graph.insert_before(self.before, node)
        return node.outputs[0]

    def constant(self, array: Any) -> ir.Value:
        return self("Constant", value=ir.tensor(np.asarray(array)))

    def integers(self, values: Iterable[int]) -> ir.Value:
        return self.constant(np.array(list(values), np.int64))

    def with_axes(self, op: str, x: ir.Value, axes: Iterable[int]) -> ir.Value:
        """A reduction, a Squeeze or an Unsqueeze, whose axes became an input at some opset."""
        if self.opset >= (13 if op in ("Squeeze", "Unsqueeze", "ReduceSum") else 18):
            return self(op, x, self.integers(axes))
        return self(op, x, axes=list(axes))

    def reroute(self, old: ir.Value, build: Callable[[], ir.Value]) -> None:
        """Give the present users of `old` the value that `build` makes, which may itself use `old`."""
        users = list(old.uses())
        new = build()
        for node, place in users:
            node.replace_input_with(place, new)
        for place, output in enumerate(self.graph.outputs):
            if output is old:
                new.type, new.shape = old.type, old.shape
                self.graph.outputs[place] = new

    def fresh_name(self) -> str:
        while (name := f"zoracle_{self._count}") in self._taken:
            self._count += 1
        self._taken.add(name)
        return name
