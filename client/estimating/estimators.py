"""Gradient estimators that fill `.grad`, so that any `torch.optim` optimiser and scheduler can take the step.

>>> offset = model.zero_offset()
>>> estimator, optimiser = SparseCGE(offset, shares=0.1), torch.optim.Adam(offset.values(), lr=1e-3)
>>> for x, y in loader:
...     loss = estimator.estimate(model.objective(x, y))
...     optimiser.step()

Parameters may also be a local network's, with `lambda: F.cross_entropy(net(x), y)` as the objective.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

import numpy as np
import torch

from ...core.probes import WeightCoordinates, WeightDirections, WeightProbes
from ...core.signs import derive_seed
from ...protos.errors import InvalidArgument, NotFinite, UnknownTensor
from .objective import Objective, Parameters, as_objective

AnyParameters = Parameters | Iterable[tuple[str, torch.Tensor]] | Iterable[torch.Tensor]


class Choice(Protocol):
    def __call__(self, step: int) -> WeightProbes:
        """The probes of a step, which depend on nothing else, so that a resumed run takes the same ones."""


class Estimator:
    """Turns the differences along the chosen probes into a gradient. `step` counts the estimates made."""

    def __init__(self, parameters: Parameters, choose: Choice, mu: float, central: bool) -> None:
        if not parameters:
            raise InvalidArgument("there are no parameters to estimate a gradient for")
        if not mu > 0:
            raise InvalidArgument(f"mu is {mu}; it must be above 0")
        self.parameters, self.choose, self.mu, self.central = parameters, choose, mu, central
        self.step = 0

    @property
    def passes(self) -> int:
        """Of one estimate, the unprobed one included. Times the rows, it is the cost in evaluations."""
        return len(self.choose(self.step)) * (1 + self.central) + 1

    def estimate(self, objective: Objective | Callable[[], torch.Tensor | float]) -> float:
        """Replace each parameter's `.grad`, and return the loss."""
        probes = self.choose(self.step)
        loss, differences = as_objective(objective).measure(self.parameters, probes, self.mu, self.central)
        require_finite(loss, differences)
        fill_gradients(self.parameters, probes, differences / (self.mu * (1 + self.central)))
        self.step += 1
        return loss


def require_finite(loss: float, differences: torch.Tensor) -> None:
    if not differences.isfinite().all():
        raise NotFinite(f"the loss is {loss} or its differences are not finite; the step size may be too large")


def fill_gradients(parameters: Parameters, probes: WeightProbes, slopes: torch.Tensor) -> None:
    """Set each `.grad` from the slopes along the probes."""
    parts = probes.by_tensor(slopes) if isinstance(probes, WeightCoordinates) else {}
    for name, parameter in parameters.items():
        gradient = torch.zeros(parameter.shape, dtype=parameter.dtype)
        if isinstance(probes, WeightCoordinates) and name in parts:
            gradient.put_(probes.indices[name], parts[name].to(gradient))
        elif isinstance(probes, WeightDirections) and name in probes.scales:
            gradient = probes.combined((slopes / len(probes)).tolist(), name, parameter.shape, parameter.device)
        parameter.grad = gradient.to(parameter)


def RGE(
    parameters: AnyParameters,
    *,
    directions: int = 1,
    scales: Mapping[str, float] | None = None,
    rank: int = 0,
    mu: float = 5e-3,
    central: bool = False,
    seed: int = 0,
) -> Estimator:
    """ĝ = mean of (ℓ(θ+μu) − ℓ(θ))/μ · u, over fresh seeded directions u of ±1.

    A tensor's part of u is multiplied by its entry in `scales`, and so its estimate by the square of that. With a
    `rank`, all estimates for a matrix lie in one subspace of that rank, as a LoRA update does.
    """
    if directions < 1:
        raise InvalidArgument(f"directions is {directions}; it must be at least 1")
    named = by_name(parameters)
    each = _for_each(named, 1.0 if scales is None else scales)

    def choose(step: int) -> WeightDirections:
        return WeightDirections(step_seeds(seed, step, directions), each, rank, seed)

    return Estimator(named, choose, mu, central)


def CGE(parameters: AnyParameters, *, mu: float = 5e-3, central: bool = False, seed: int = 0) -> Estimator:
    """ĝᵢ = (ℓ(θ+μeᵢ) − ℓ(θ))/μ for every coordinate. It takes a `seed` only so that all estimators are made alike."""
    return SparseCGE(parameters, shares=1.0, mu=mu, central=central, seed=seed)


def SparseCGE(
    parameters: AnyParameters,
    *,
    shares: float | Mapping[str, float],
    redraw_every: int = 1,
    mu: float = 5e-3,
    central: bool = False,
    seed: int = 0,
) -> Estimator:
    """CGE on an active set, and zero elsewhere (Chen et al. 2024, DeepZero).

    The set holds a share of each tensor, drawn at random every `redraw_every` steps. A tensor with a share above 0 has
    at least one coordinate in it. `zo_grasp` gives shares.
    """
    named = by_name(parameters)
    each = _for_each(named, shares)
    if not all(0 <= share <= 1 for share in each.values()) or not any(each.values()) or redraw_every < 1:
        raise InvalidArgument("shares must lie from 0 to 1, not all at 0, and redraw_every must be at least 1")
    sizes = {name: named[name].numel() for name in each if each[name]}

    def choose(step: int) -> WeightCoordinates:
        random = np.random.default_rng(derive_seed(seed, f"active set {step // redraw_every}"))
        drawn = {n: random.choice(size, max(1, round(each[n] * size)), replace=False) for n, size in sizes.items()}
        return WeightCoordinates({name: torch.from_numpy(np.sort(indices)) for name, indices in drawn.items()})

    return Estimator(named, choose, mu, central)


def step_seeds(seed: int, step: int, count: int) -> list[int]:
    return [derive_seed(seed, f"direction {step}/{number}") for number in range(count)]


def by_name(parameters: AnyParameters) -> dict[str, torch.Tensor]:
    """Tensors without names go by their position."""
    items = parameters.items() if isinstance(parameters, Mapping) else parameters
    return dict(item if isinstance(item, tuple) else (str(place), item) for place, item in enumerate(items))


def _for_each(parameters: Parameters, values: float | Mapping[str, float]) -> dict[str, float]:
    if not isinstance(values, Mapping):
        return dict.fromkeys(parameters, values)
    if unknown := [name for name in values if name not in parameters]:
        raise UnknownTensor(f"{unknown[0]!r} is not one of the parameters")
    return dict(values)
