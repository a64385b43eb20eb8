"""The unprobed pass, and what it keeps for the rules."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch

from ..engine import Tensors
from .operators import OPERATORS
from .program import Attrs, Node, Program, setting

_LOOKUPS = ("Gather", "GatherElements", "GatherND")


@dataclass(frozen=True)
class Base:
    """Every value of the pass, and every node's settings. A value that no rule reads has only its shape left."""

    values: Mapping[str, torch.Tensor]
    attrs: Mapping[Node, Attrs]


def last_uses(program: Program, keep: Collection[str]) -> dict[Node, list[str]]:
    """For each node, the computed values that nothing needs once it has run."""
    computed = {node.output for node in program.nodes} - {*keep, program.output}
    last = {name: node for node in program.nodes for name in node.inputs if name in computed}
    done: dict[Node, list[str]] = {}
    for name, node in last.items():
        done.setdefault(node, []).append(name)
    return done


def run(program: Program, inputs: Tensors, offset: Tensors, done: Mapping[Node, list[str]]) -> Base:
    values = {**program.constants, **inputs}
    values |= {name: values[name] + delta for name, delta in offset.items()}
    attrs = {}
    nothing = torch.zeros((), dtype=torch.float32, device=next(iter(inputs.values())).device)
    for node in program.nodes:
        attrs[node] = (*node.attrs, *((key, setting(values[name])) for key, name in node.late))
        operands = [values[name] for name in node.inputs]
        if node.op in _LOOKUPS:
            _check_indices(node, *operands)
        values[node.output] = OPERATORS[node.op](*operands, **dict(attrs[node]))
        for name in done.get(node, ()):
            if values[name].is_floating_point():
                values[name] = nothing.expand(values[name].shape)
    return Base(values, attrs)


def _check_indices(node: Node, table: torch.Tensor, indices: torch.Tensor) -> None:
    """On a GPU, an index out of range would end the process's use of the device for good."""
    sizes = table.shape[: indices.shape[-1]] if node.op == "GatherND" else table.shape[dict(node.attrs).get("axis", 0)]
    limit = torch.tensor(sizes, device=indices.device)
    if ((indices < -limit) | (indices >= limit)).any():
        raise IndexError(f"an index of a {node.op} is out of range")
