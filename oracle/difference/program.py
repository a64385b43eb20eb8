"""An ONNX graph as a list of torch calls with one output each."""

import functools
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import onnx_ir as ir
import torch

from ..loading.graph import ONNX_DTYPES, name_of, to_torch
from .lowering import LOWERINGS
from .operators import OPERATORS, SETTINGS
from .windows import channels_last

if TYPE_CHECKING:
    from ..loading.survey import Survey

Attrs = tuple[tuple[str, Any], ...]
_MOST_SHAPES = 64
_SPLITTING = ("Split", "SplitToSequence", "SequenceAt")


class Unsupported(Exception):
    """Why a graph must take the general path."""


@dataclass(frozen=True, eq=False)
class Node:
    """`late` names the settings that depend on the batch's shape, and the values that hold them."""

    op: str
    inputs: tuple[str, ...]
    output: str
    attrs: Attrs
    late: tuple[tuple[str, str], ...]
    still: bool

    @property
    def uses(self) -> tuple[str, ...]:
        """All the values that it reads."""
        return *self.inputs, *(name for _, name in self.late)


@dataclass(frozen=True)
class Program:
    """`constants` includes the tunable tensors, at no offset."""

    nodes: tuple[Node, ...]
    constants: Mapping[str, torch.Tensor]
    inputs: tuple[str, ...]
    tunable: tuple[str, ...]
    output: str

    @functools.cached_property
    def positions(self) -> Mapping[Node, int]:
        return {node: position for position, node in enumerate(self.nodes)}

    @functools.cached_property
    def from_data(self) -> Collection[str]:
        return {*self.inputs, *(node.output for node in self.moved_by(self.inputs))}

    @functools.cached_property
    def from_shapes(self) -> Collection[str]:
        """The computed values that depend on nothing but the shapes of the inputs."""
        varying = {*self.inputs, *self.tunable}
        for node in self.nodes:
            if node.op not in ("Shape", "Size") and not varying.isdisjoint(node.inputs):
                varying.add(node.output)
        return {node.output for node in self.nodes} - varying

    @functools.cached_property
    def known_for(self) -> Callable[[Hashable], tuple[dict[str, torch.Tensor], dict[Node, Attrs]]]:
        """For the shapes of some inputs, where passes keep the small values and the settings that follow from them."""
        return functools.lru_cache(_MOST_SHAPES)(lambda _: ({}, {}))

    def moved_by(self, sources: Collection[str], *, still_too: bool = False) -> list[Node]:
        """The nodes whose outputs change with these values, in order. A real second pass needs the still ones too."""
        moving, nodes = set(sources), []
        for node in self.nodes:
            if (still_too or not node.still) and not moving.isdisjoint(node.inputs):
                moving.add(node.output)
                nodes.append(node)
        return nodes


def setting(value: torch.Tensor) -> Any:
    """A tensor as a number or a tuple, which can be part of a key."""
    return tuple(value.flatten().tolist()) if value.ndim else value.item()


def translate(model: ir.Model, tunable: Collection[str], survey: "Survey", device: torch.device) -> Program:
    builder = _Builder(model.opset_imports.get("", 1), survey, device)
    for name, value in model.graph.initializers.items():
        builder.constants[name] = to_torch(value.const_value).to(device)
    builder.fixed.update(builder.constants.keys() - tunable)
    for node in model.graph:
        builder.translate(node)
    output = builder.aliases.get(name := name_of(model.graph.outputs[0]), name)

    needed, nodes = {output}, []
    for step in reversed(builder.nodes):
        if step.output in needed:
            needed.update(step.uses)
            nodes.append(step)
    constants = {name: value for name, value in builder.constants.items() if name in needed or name in tunable}
    for name in {step.inputs[1] for step in nodes if step.op == "Conv"} & constants.keys():
        constants[name] = channels_last(constants[name])  # else every stack would copy it
    inputs = tuple(map(name_of, model.graph.inputs))
    program = Program(tuple(reversed(nodes)), constants, inputs, tuple(tunable), output)

    for step in program.nodes:
        if not all(name in program.from_shapes for _, name in step.late):
            raise Unsupported(f"a {step.op} takes its settings from the data")
    return program


class _Builder:
    """Collects nodes, and works out at once those that depend on no input and no tunable tensor."""

    def __init__(self, opset: int, survey: "Survey", device: torch.device) -> None:
        self.opset = opset
        self.nodes: list[Node] = []
        self.constants: dict[str, torch.Tensor] = {}
        self.fixed: set[str] = set()
        self.aliases: dict[str, str] = {}
        self._facts = dict(survey.values)
        self._producers: dict[str, str] = {}
        self._sequences: dict[str, tuple[list[str], dict[str, Any]]] = {}
        self._device = device

    def translate(self, node: ir.Node) -> None:
        op = node.op_type
        if node.domain or not any(op in known for known in (OPERATORS, LOWERINGS, _SPLITTING)):
            raise Unsupported(f"it has no torch form of the operator {node.domain}{'.' * bool(node.domain)}{op}")
        inputs = [self.aliases.get(name := name_of(value), name) if value else "" for value in node.inputs]
        attrs = {name: _attribute(attribute) for name, attribute in node.attributes.items()}
        if op == "Split":
            attrs["num_outputs"] = len(node.outputs)
            results = [self("Part", *inputs, part=part, **attrs) for part in range(len(node.outputs))]
        elif op == "SplitToSequence":
            self._sequences[name_of(node.outputs[0])] = inputs, attrs
            results = []
        elif op == "SequenceAt":
            results = [self._item(*inputs)]
        elif any(value.uses() or value.is_graph_output() for value in node.outputs[1:]):
            raise Unsupported(f"the graph uses more than the first output of a {op}")
        else:
            results = [LOWERINGS[op](self, *inputs, **attrs) if op in LOWERINGS else self(op, *inputs, **attrs)]
        for name, result in zip(map(name_of, node.outputs), results, strict=False):
            self.aliases[name] = result
            if name in self._facts:
                self._facts[result] = self._facts[name]

    def _item(self, sequence: str, position: str) -> str:
        """One part of a SplitToSequence. Only such a sequence is known, and only parts at fixed positions."""
        if sequence not in self._sequences or (part := self.known(position)) is None:
            raise Unsupported("it takes an item of a sequence whose position is not fixed")
        (x, *split), attrs = self._sequences[sequence]
        axis = attrs.get("axis", 0)
        if any(split):
            return self("Part", x, *split, part=int(part), axis=axis)
        item = self("Part", x, part=int(part), axis=axis, split=1)
        return item if attrs.get("keepdims", 1) else self("Squeeze", item, axes=(axis,))

    def __call__(self, op: str, *inputs: str, still: bool = False, **attrs: Any) -> str:
        names = SETTINGS.get(op, {})
        settings = {names[place]: name for place, name in enumerate(inputs) if name and place in names}
        operands = tuple(name for place, name in enumerate(inputs) if name and place not in names)
        attrs |= {key: setting(self.constants[name]) for key, name in settings.items() if name in self.fixed}
        late = tuple((key, name) for key, name in settings.items() if name not in self.fixed)
        # A tunable tensor's values change, but its shape does not.
        known = self.constants.keys() if op == "Shape" else self.fixed
        if not late and all(name in known for name in operands):
            return self.constant(OPERATORS[op](*(self.constants[name] for name in operands), **attrs))
        output = f"\0node{len(self.nodes)}"
        self.nodes.append(Node(op, operands, output, tuple(sorted(attrs.items())), late, still))
        self._producers[output] = op
        return output

    def constant(self, value: torch.Tensor | float) -> str:
        name = f"\0constant{len(self.constants)}"
        tensor = value if isinstance(value, torch.Tensor) else torch.tensor(value, dtype=torch.float32)
        self.constants[name] = tensor.to(self._device)
        self.fixed.add(name)
        return name

    def rank(self, name: str) -> int:
        return len(self._facts[name].shape)

    def dtype(self, name: str) -> int:
        return ONNX_DTYPES[self._facts[name].dtype]

    def producer(self, name: str) -> str:
        return self._producers.get(name, "")

    def known(self, name: str) -> torch.Tensor | None:
        return self.constants[name] if name in self.fixed else None


def _attribute(attribute: ir.Attr) -> Any:
    if attribute.type == ir.AttributeType.TENSOR:
        return to_torch(attribute.value)
    return tuple(attribute.value) if isinstance(attribute.value, list | tuple) else attribute.value
