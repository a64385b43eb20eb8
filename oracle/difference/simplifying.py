"""Rewrites that leave a program's output as it is, and spare every probe some work."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch

from .operators import reduced_axes
from .program import Node, Program
from .rules import rule_for

# An axis, counted from the end, and the one place along it that is needed: the first or the last.
Place = tuple[int, int]


def pooled_first(program: Program) -> Program:
    """A ReLU keeps order, so it may as well follow a max-pool, on a quarter of the values."""
    readers = Counter(name for node in program.nodes for name in node.inputs)
    nodes = list(program.nodes)
    for at, (relu, pool) in enumerate(zip(program.nodes, program.nodes[1:], strict=False)):
        alone = pool.inputs == (relu.output,) and readers[relu.output] == 1 and relu.output != program.output
        if (relu.op, pool.op) == ("Relu", "MaxPool") and alone:
            nodes[at] = replace(pool, inputs=relu.inputs, output=relu.output)
            nodes[at + 1] = replace(relu, inputs=pool.inputs, output=pool.output)
    return replace(program, nodes=tuple(nodes))


def fusable_together(program: Program, values: Mapping[str, torch.Tensor]) -> Program:
    """Put off each node that acts by place until its result is needed, so that such nodes follow one another.

    Those that are due at once go from small to large. `values` give the sizes.
    """
    nodes: list[Node] = []
    pending: dict[str, Node] = {}

    def release(names: Iterable[str]) -> None:
        due, wanted = [], list(names)
        while wanted:
            if (node := pending.pop(wanted.pop(), None)) is not None:
                due.append(node)
                wanted += node.inputs
        nodes.extend(sorted(due, key=lambda node: (values[node.output].numel(), program.positions[node])))

    for node in program.nodes:
        if rule_for(node.op, jumps=False).fusion == "place" and not node.late and values[node.output].numel():
            pending[node.output] = node
        else:
            release(node.uses)
            nodes.append(node)
    release([program.output])
    return replace(program, nodes=tuple(nodes))


def one_token(program: Program, values: Mapping[str, torch.Tensor]) -> Program:
    """A classifier that reads one token needs only that one from its last attention on. `values` give the ranks."""
    wanted: dict[str, set[Place | None]] = {program.output: {None}}
    asked: dict[Node, list[Place | None]] = {}
    cut: dict[str, Place] = {}
    for node in reversed(program.nodes):
        place, *others = wanted[node.output]
        places = None if others or place is None else _through(node, place, values)
        if places is not None and place is not None:
            cut[node.output] = place
        asked[node] = places or [_gathered(node, program, values), *[None] * len(node.inputs)][: len(node.inputs)]
        for name, need in [*zip(node.inputs, asked[node], strict=True), *((name, None) for _, name in node.late)]:
            wanted.setdefault(name, set()).add(need)

    nodes: list[Node] = []
    for node in program.nodes:
        inputs = list(node.inputs)
        for number, (name, need) in enumerate(zip(node.inputs, asked[node], strict=True)):
            if need is not None and name not in cut and node.output in cut:
                axis, index = need
                attrs = ("axes", (axis,)), ("ends", (1 if index == 0 else 1 << 62,)), ("starts", (index,))
                inputs[number] = f"\0token{len(nodes)}"
                nodes.append(Node("Slice", (name,), inputs[number], attrs, (), node.still))
        nodes.append(replace(node, inputs=tuple(inputs)))
    return replace(program, nodes=tuple(nodes))


def _gathered(node: Node, program: Program, values: Mapping[str, torch.Tensor]) -> Place | None:
    if node.op != "Gather" or (index := program.constants.get(node.inputs[1])) is None:
        return None
    table = values[node.inputs[0]]
    axis = dict(node.attrs).get("axis", 0) % table.ndim
    is_token = table.is_floating_point() and 0 < axis < table.ndim - 1 and index.numel() == 1 and int(index) in (0, -1)
    return (axis - table.ndim, int(index)) if is_token else None


def _through(node: Node, place: Place, values: Mapping[str, torch.Tensor]) -> list[Place | None] | None:
    """What a node needs of each operand to give its output at one place; None if it cannot give that alone."""
    axis, ranks = place[0], [values[name].ndim for name in node.inputs]
    if node.op == "MatMul":
        return [place, None] if axis == -2 and min(ranks) > 1 else None
    fusion, attrs = rule_for(node.op, jumps=False).fusion, dict(node.attrs)
    is_mean = fusion == "mean" and "axes" in attrs and attrs.get("keepdims", 1)
    if (
        fusion == "place"
        or node.op == "Cast"
        or (is_mean and axis + ranks[0] not in reduced_axes(ranks[0], attrs["axes"]))
    ):
        return [place if rank >= -axis else None for rank in ranks]
    return None
