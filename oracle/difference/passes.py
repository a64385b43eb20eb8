"""Plain passes in float64: the slow way, for the probes that no rule can answer exactly."""

import torch

from ..engine import Group, Stack, Tensors
from . import base
from .program import Program


class Float64Pass:
    """Each probe is one whole pass, so ties and zeros fall exactly as they do in the model.

    Weights are widened as each node needs them, so no second copy of them is kept.
    """

    def __init__(self, program: Program, inputs: Tensors, offset: Tensors) -> None:
        self._program, self._inputs, self._offset = program, inputs, offset
        self._done = base.last_uses(program, ())
        self.output = self._run({})

    def stack(self, group: Group) -> int:
        return 1

    def probed(self, stack: Stack, mu: float) -> torch.Tensor:
        singles = (group.part(number, number + 1) for group in stack for number in range(group.count))
        return torch.stack([self._run(self._moved(single, mu)) for single in singles])

    def _moved(self, probe: Group, mu: float) -> Tensors:
        given, moved = {**self._program.constants, **self._inputs}, {}
        for name in probe.names:
            start = given[name] + self._offset.get(name, 0)
            moved[name] = start.double().contiguous()
            if (coordinates := probe.coordinates) is None:
                moved[name].add_(probe.vectors(name, start)[0], alpha=mu)
            else:
                moved[name].view(-1)[int(coordinates)] += mu
        return moved

    def _run(self, moved: Tensors) -> torch.Tensor:
        offset = {name: delta for name, delta in self._offset.items() if name not in moved}
        values = base.run(self._program, {**self._inputs, **moved}, offset, self._done, dtype=torch.float64).values
        return values[self._program.output].double()
