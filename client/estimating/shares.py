"""How much of each tensor an active set should hold."""

import math
from collections.abc import Callable, Mapping

import torch

from ...protos.errors import InvalidArgument
from .estimators import RGE, AnyParameters, by_name
from .objective import Objective, Parameters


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
    scores = grasp_scores(named, objective, weights=weights, directions=directions, mu=mu, seed=seed)
    return {name: len(kept) / named[name].numel() for name, kept in strongest(named, scores, density).items()}


def grasp_scores(
    parameters: Parameters,
    objective: Objective | Callable[[], torch.Tensor | float],
    *,
    weights: Mapping[str, torch.Tensor | float] | None = None,
    directions: int = 192,
    mu: float = 5e-3,
    seed: int = 0,
    fresh: bool = False,
) -> dict[str, torch.Tensor]:
    """|θ ⊙ Hĝ| for each tensor of several dimensions. The published code draws `fresh` directions the second time."""
    pruned = {name: parameter for name, parameter in parameters.items() if parameter.ndim > 1}
    if not pruned:
        return {}
    scales = {name: 1 / math.sqrt(parameter.numel()) for name, parameter in pruned.items()}
    kept = {name: (parameter.detach().clone(), parameter.grad) for name, parameter in parameters.items()}

    def gradient(draw: int) -> dict[str, torch.Tensor]:
        estimator = RGE(parameters, directions=directions, scales=scales, mu=mu, seed=seed)
        estimator.step = draw
        estimator.estimate(objective)
        return {name: parameter.grad for name, parameter in pruned.items() if parameter.grad is not None}

    try:
        first = gradient(0)
        for name, parameter in pruned.items():
            parameter.detach().add_(first[name], alpha=mu)
        second = gradient(int(fresh))
    finally:
        for name, parameter in parameters.items():
            parameter.detach().copy_(kept[name][0])
            parameter.grad = kept[name][1]
    theta = {name: kept[name][0] for name in pruned} if weights is None else weights
    return {name: (theta[name] * (second[name] - first[name]) / mu).abs() for name in pruned}


def strongest(parameters: Parameters, scores: Mapping[str, torch.Tensor], density: float) -> dict[str, torch.Tensor]:
    """Flat indices of the `density` of all scored weights that score highest, and of all weights without a score."""
    sizes = [score.numel() for score in scores.values()]
    chosen = torch.zeros(sum(sizes), dtype=torch.bool)
    if scores:
        joined = torch.cat([score.flatten() for score in scores.values()])
        chosen[joined.topk(max(1, round(density * len(chosen)))).indices.cpu()] = True
    parts = dict(zip(scores, chosen.split(sizes), strict=False))
    return {n: parts[n].nonzero()[:, 0] if n in parts else torch.arange(x.numel()) for n, x in parameters.items()}


def kept_by_grasp(parameters: Parameters, density: float) -> int:
    """How many coordinates ZO-GraSP leaves to probe, whichever they are."""
    pruned = sum(x.numel() for x in parameters.values() if x.ndim > 1)
    return sum(x.numel() for x in parameters.values()) - pruned + (pruned and max(1, round(density * pruned)))


def root_shares(sizes: Mapping[str, int], coordinates: int) -> dict[str, float]:
    """Shares for about so many `coordinates`, with each tensor's count in proportion to the root of its size."""
    return {name: count / sizes[name] for name, count in root_counts(sizes, coordinates, sizes).items()}


def root_counts(sizes: Mapping[str, int], coordinates: int, most: Mapping[str, int]) -> dict[str, int]:
    counts, left = {}, float(coordinates)
    roots = sum(math.sqrt(size) for size in sizes.values())
    # Those that fill up soonest go first: what a tensor cannot take goes to the others.
    for name, size in sorted(sizes.items(), key=lambda item: most[item[0]] / math.sqrt(item[1])):
        counts[name] = max(1, min(most[name], round(left * math.sqrt(size) / roots)))
        left, roots = left - counts[name], max(1.0, roots - math.sqrt(size))
    return {name: counts[name] for name in sizes}
