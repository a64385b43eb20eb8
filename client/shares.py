"""How much of each tensor an active set should hold."""

import math
from collections.abc import Callable, Mapping

import torch

from ..protos.errors import InvalidArgument
from .estimators import RGE, AnyParameters, by_name
from .objective import Objective


def zo_grasp(
    parameters: AnyParameters,
    objective: Objective | Callable[[], torch.Tensor | float],
    *,
    density: float,
    weights: Mapping[str, torch.Tensor | float] | None = None,
    directions: int = 192,
    mu: float = 5e-3,
    seed: int = 0,
) -> dict[str, float]:
    """Each tensor's share of the weights with the largest |θ ⊙ Hĝ|, when `density` of all are kept (Chen et al. 2024).

    Hĝ is (RGE(θ + μĝ) − RGE(θ))/μ, with the same directions both times, each of norm 1 in every tensor. That takes
    2·(directions + 1) passes. Biases and normalisation parameters, the tensors of one dimension, get a share of 1.

    θ is the parameters themselves, unless they are offsets: then give the shared `weights`, or where those are hidden
    each tensor's RMS, as in `model.description.scales`.
    """
    if not 0 < density <= 1:
        raise InvalidArgument(f"density is {density}; it must be above 0 and at most 1")
    named = by_name(parameters)
    pruned = {name: parameter for name, parameter in named.items() if parameter.ndim > 1}
    if not pruned:
        return dict.fromkeys(named, 1.0)
    scales = {name: 1 / math.sqrt(parameter.numel()) for name, parameter in pruned.items()}
    kept = {name: (parameter.detach().clone(), parameter.grad) for name, parameter in named.items()}

    def gradient() -> dict[str, torch.Tensor]:
        RGE(named, directions=directions, scales=scales, mu=mu, seed=seed).estimate(objective)
        return {name: parameter.grad for name, parameter in pruned.items() if parameter.grad is not None}

    try:
        first = gradient()
        for name, parameter in pruned.items():
            parameter.detach().add_(first[name], alpha=mu)
        second = gradient()
    finally:
        for name, parameter in named.items():
            parameter.detach().copy_(kept[name][0])
            parameter.grad = kept[name][1]

    theta = {name: kept[name][0] for name in pruned} if weights is None else weights
    scores = [(theta[name] * (second[name] - first[name]) / mu).abs().flatten() for name in pruned]
    chosen = torch.zeros(sum(map(len, scores)))
    chosen[torch.cat(scores).topk(max(1, round(density * len(chosen)))).indices.cpu()] = 1
    parts = dict(zip(pruned, chosen.split([len(score) for score in scores]), strict=True))
    return {name: int(parts[name].sum()) / len(parts[name]) if name in parts else 1.0 for name in named}


def root_shares(sizes: Mapping[str, int], coordinates: int) -> dict[str, float]:
    """Shares for about so many `coordinates`, with each tensor's count in proportion to the root of its size."""
    shares, left = {}, float(coordinates)
    roots = sum(math.sqrt(size) for size in sizes.values())
    # Smallest first: what a tensor is too small to take goes to the larger ones.
    for name, size in sorted(sizes.items(), key=lambda item: item[1]):
        count = max(1, min(size, round(left * math.sqrt(size) / roots)))
        shares[name], left, roots = count / size, left - count, max(1.0, roots - math.sqrt(size))
    return {name: shares[name] for name in sizes}
