"""Plain passes in place of the difference path, where they are faster and prove exact enough.

In float32, a direction through the weights costs the difference path two products a layer, and a probe of the input
costs it rules that ONNX Runtime would have fused. Two plain passes differ by their rounding as well as by the probe,
though. So one probe first runs both ways on the largest rows, which shows that rounding; and a stack's differences
stand only if they are large beside it. Nothing is remembered between queries, so the same query always gets the same
answer.
"""

import functools
from collections.abc import Callable

import torch

from ...core.probes import Probes
from ...core.signs import signs
from ..difference.precision import TOLERANCE
from ..engine import Engine, Group, Pass, Scorer, Stack, Tensors, stacks

# The rounding is an estimate, so less error is allowed than is promised.
_ALLOWED = TOLERANCE[torch.float32] / 3
_LEAST_ROUNDING = 2 * torch.finfo(torch.float32).eps
_PATTERNS = 8


def keeps_steps(x: torch.Tensor, mu: float) -> bool:
    """Whether x + μ is close enough to what was asked for, in float32."""
    least, most = x.aminmax()
    return max(-float(least), float(most)) * torch.finfo(torch.float32).eps / 2 < _ALLOWED * mu


def largest_rows(inputs: Tensors, count: int) -> Tensors:
    """Those with the largest values, which round the most."""
    sizes = [x.reshape(len(x), -1).abs().amax(1) for x in inputs.values() if x.is_floating_point()]
    rows = torch.stack(sizes).amax(0).topk(count).indices if sizes else torch.arange(count)
    return {name: x[rows] for name, x in inputs.items()}


def rounding(
    engines: tuple[Engine, Engine], inputs: Tensors, offset: Tensors, probes: Probes, first: Group, mu: float
) -> float | None:
    """The error of two subtracted outputs, relative to an output. None where it is too large beside the first probe."""
    runs = [engine.run(inputs, offset, probes) for engine in engines]
    outputs = [run.output.double() for run in runs]
    plain, exact = (run.differences([first.part(0, 1)], mu, Scorer(torch.Tensor.double, None))[0] for run in runs)
    plain, exact = plain - outputs[0], exact - outputs[1]
    error = max((plain - exact).norm(), (outputs[0] - outputs[1]).norm(), _LEAST_ROUNDING * outputs[0].norm())
    return float(error / outputs[0].norm()) if error < _ALLOWED * exact.norm() and outputs[0].any() else None


class Subtracted:
    """A pass of the general path, which hands over to the `exact` one once its differences are too small."""

    def __init__(self, passes: Pass, exact: Callable[[], Pass], rounding: float) -> None:
        self.output = passes.output
        self._passes, self._exact, self._rounding = passes, functools.cache(exact), rounding
        self._squared_error: float | None = None  # of one probe
        self._slack = 0.0

    def stack(self, group: Group) -> int:
        return self._passes.stack(group)

    def differences(self, stack: Stack, mu: float, scorer: Scorer) -> torch.Tensor:
        if self._slack >= 0:
            found = self._passes.differences(stack, mu, scorer)
            self._slack += _ALLOWED**2 * float(found.square().sum()) - len(found) * self._scored_rounding(scorer)
            if self._slack >= 0:  # which a NaN fails
                return found
        exact = self._exact()
        # The scorer subtracts the loss of this pass's output, and not of that one's.
        gap = self.output.double() - exact.output.double()
        shifted = Scorer(lambda probed: scorer.differences(probed + gap), scorer.kind)
        return torch.cat([exact.differences(part, mu, shifted) for part in stacks(stack, exact.stack)])

    def _scored_rounding(self, scorer: Scorer) -> float:
        """The square of what rounding does to one probe's differences. Each row rounds by its own size."""
        if self._squared_error is None:
            rows = self.output.double().reshape(len(self.output), -1)
            size = self._rounding * rows.square().mean(1, keepdim=True).sqrt()
            noise = signs(range(_PATTERNS), "rounding", rows.numel()).view(-1, *rows.shape) * size
            self._squared_error = float(scorer.differences((rows + noise).view(-1, *self.output.shape)).square().sum())
        return self._squared_error / _PATTERNS
