"""The unprobed pass, and what it keeps for the rules."""

import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch

from ..engine import Tensors
from .operators import LOOKUPS, OPERATORS, out_of_range
from .program import Attrs, Node, Program, setting

# A function that flattens out acts as a step on operands of these sizes. Larger ones are masks, which no probe lifts.
_STEEP_FROM, _STEEP_TO = 1e4, 1e30
_SMALL = 4096


@dataclass(frozen=True)
class Base:
    """Every value of the pass, and every node's settings. A value that no rule reads has only its shape left.

    The `steep` nodes met operands so large that they act as steps.
    """

    values: Mapping[str, torch.Tensor]
    attrs: Mapping[Node, Attrs]
    steep: frozenset[Node]


def last_uses(program: Program, keep: Collection[str]) -> dict[Node, list[str]]:
    """For each node, the computed values that nothing needs once it has run."""
    computed = {node.output for node in program.nodes} - {*keep, program.output}
    last = {name: node for node in program.nodes for name in node.uses if name in computed}
    done: dict[Node, list[str]] = {}
    for name, node in last.items():
        done.setdefault(node, []).append(name)
    return done


def run(
    program: Program,
    inputs: Tensors,
    offset: Tensors,
    done: Mapping[Node, list[str]],
    watched: Collection[Node] = (),
    dtype: torch.dtype = torch.float32,
) -> Base:
    """Run the program, and compute its floats in `dtype`. The `watched` nodes may turn out to be steep."""
    known, attrs = program.known_for((dtype, *(inputs[name].shape for name in program.inputs)))
    settled = dict(known)  # a pass on another thread may add to it
    values = {**program.constants, **inputs, **settled}
    values |= {name: values[name] + delta for name, delta in offset.items()}
    nothing = torch.zeros((), dtype=dtype, device=next(iter(inputs.values())).device)
    bad_indices: dict[Node, torch.Tensor] = {}
    large: dict[Node, torch.Tensor] = {}
    for node in program.nodes:
        if node not in attrs:
            attrs[node] = (*node.attrs, *((key, setting(values[name])) for key, name in node.late))
        if node.output not in settled:
            operands, settings = [_as(dtype, values[name]) for name in node.inputs], dict(attrs[node])
            if node.op in LOOKUPS:
                bad_indices[node] = out_of_range(node.op, operands, settings)
            if node in watched and all(x.numel() for x in operands):
                ends = torch.stack([end for x in operands for end in (x.amax(), -x.amin())])
                large[node] = ~(ends.amax() <= _STEEP_FROM)
            values[node.output] = result = _as(dtype, OPERATORS[node.op](*operands, **settings))
            if node.output in program.from_shapes and result.numel() <= _SMALL and node not in bad_indices:
                known[node.output] = result
        for name in done.get(node, ()):
            if values[name].is_floating_point():
                values[name] = nothing.expand(values[name].shape)

    raised = _raised(bad_indices | large)
    for node in raised:
        if node in bad_indices:
            raise IndexError(f"an index of a {node.op} is out of range")
    steep = _raised({node: torch.stack([_is_steep(values[name]) for name in node.inputs]).any() for node in raised})
    return Base(values, attrs, frozenset(steep))


def _as(dtype: torch.dtype, x: torch.Tensor) -> torch.Tensor:
    return x.to(dtype) if x.dtype == torch.float32 != dtype else x


def _raised(flags: Mapping[Node, torch.Tensor]) -> list[Node]:
    """The nodes whose flags are true. All are read at once, since each reading waits for the device."""
    return list(itertools.compress(flags, torch.stack([*flags.values()]).tolist())) if flags else []


def _is_steep(x: torch.Tensor) -> torch.Tensor:
    return ((x.abs() > _STEEP_FROM) & (x.abs() < _STEEP_TO)).any()
