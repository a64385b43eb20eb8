"""Plain passes in float64: the slow way, for the probes that no rule can answer exactly."""

import dataclasses

import torch

from ..engine import Group, Stack, Tensors
from . import base
from .program import Program


class Float64Pass:
    """Each probe is one whole pass, so ties and zeros fall exactly as they do in the model."""

    def __init__(self, program: Program, inputs: Tensors, offset: Tensors) -> None:
        given = {name: _wide(x) for name, x in (*program.constants.items(), *inputs.items())}
        given |= {name: given[name] + delta for name, delta in offset.items()}
        self._program = dataclasses.replace(program, constants={})
        self._given, self._done = given, base.last_uses(program, ())
        self.output = self._run({})

    def stack(self, group: Group) -> int:
        return 1

    def probed(self, stack: Stack, mu: float) -> torch.Tensor:
        singles = (group.part(number, number + 1) for group in stack for number in range(group.count))
        return torch.stack([self._run(self._moved(single, mu)) for single in singles])

    def _moved(self, probe: Group, mu: float) -> Tensors:
        given = self._given
        if (coordinates := probe.coordinates) is None:
            return {
                name: given[name] + mu * probe.vectors(name, given[name].float())[0].double() for name in probe.names
            }
        moved = given[probe.names[0]].clone(memory_format=torch.contiguous_format)
        moved.view(-1)[int(coordinates)] += mu
        return {probe.names[0]: moved}

    def _run(self, moved: Tensors) -> torch.Tensor:
        values = base.run(self._program, {**self._given, **moved}, {}, self._done, dtype=torch.float64).values
        return values[self._program.output]


def _wide(x: torch.Tensor) -> torch.Tensor:
    return x.double() if x.is_floating_point() else x
