"""DP-SGD (Abadi et al., 2016) with every row in every step.

Without sampling, each step is a plain Gaussian mechanism, so T steps of μ/√T cost exactly μ in the same ledger as
queries do. The number of rows is never used: Adam takes the noisy sum as it is.
"""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import func, nn

from ...core import private_noise
from ...core.chunks import at_once
from ...core.trial import agree
from ...protos.errors import InvalidArgument
from ..local.fitting import outputs
from ..training import descend
from ..training.optimisers import scheduled_step

# Each row's gradient is clipped to this norm.
_CLIP = 1.0


def require_trainable(head: nn.Module, x: torch.Tensor) -> None:
    """Tried on public rows, before anything is charged."""
    try:
        clipped_sum(head.eval(), x[:2], torch.zeros(len(x[:2]), dtype=torch.int64))
    except Exception as error:
        raise InvalidArgument(f"DP-SGD needs each row's gradient, and torch.vmap cannot give it: {error}") from error


def require_rows_apart(trunk: nn.Module | None, x: torch.Tensor) -> None:
    """A trunk that mixes the rows of a batch would let one row move the gradients of others."""
    if trunk and not agree(outputs(trunk, x[[0, 0]])[0], outputs(trunk, x[[0, -1]])[0], 1e-5):
        raise InvalidArgument(
            "the trunk's features of a row depend on the rest of its batch, which DP-SGD cannot allow"
        )


def trained_privately(
    start: nn.Module,
    x: torch.Tensor,
    y: torch.Tensor,
    mu: float,
    steps: int,
    rate: float,
    watcher: Callable[[int], None],
) -> nn.Module:
    """A copy of `start`. It stays in evaluation mode, so batch norm keeps its public statistics and mixes no rows."""
    head = copy.deepcopy(start).eval()
    weights = [weight for weight in head.parameters() if weight.requires_grad]
    sizes = [weight.numel() for weight in weights]
    # Rounding moves each value of two sums by under 1, and float32 clips only to within a small fraction.
    scale = (private_noise.SENSITIVITY - 2 * math.sqrt(sum(sizes))) / (_CLIP * (1 + 1e-3))
    optimiser = torch.optim.Adam(weights, rate)

    def measure(step: int, batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        total = (clipped_sum(head, *batch) * scale).round().long().numpy()
        return torch.from_numpy(private_noise.noised(total, mu / math.sqrt(steps))) / scale

    def update(step: int, noisy: torch.Tensor) -> None:
        for weight, gradient in zip(weights, noisy.split(sizes), strict=True):
            weight.grad = gradient.view(weight.shape).to(weight.dtype)
        scheduled_step(optimiser, min(1.0, 2 * (1 - step / steps)))

    for done in descend([(x, y)] * steps, measure, update):
        watcher(done)
    return head


@torch.no_grad()
def clipped_sum(head: nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """float64 [weights]: the sum of the rows' gradients, each clipped. One that is not finite counts as zero."""
    weights = {name: weight for name, weight in head.named_parameters() if weight.requires_grad}
    total = torch.zeros(sum(weight.numel() for weight in weights.values()), dtype=torch.float64)
    plain = isinstance(head, nn.Linear) and type(head).forward is nn.Linear.forward and len(weights) == 2

    def loss(weights: dict[str, Any], row: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(func.functional_call(head, weights, row[None]), label[None])

    rows = 512 if plain else at_once(len(total))
    for part, labels in zip(x.split(rows), y.split(rows), strict=True):
        if plain:
            # A row's gradient is an outer product, whose norm is the product of two.
            part = part.double()
            slopes = F.linear(part, *(weight.double() for weight in weights.values())).softmax(1)
            slopes -= F.one_hot(labels, slopes.shape[1])
            norms = slopes.norm(dim=1) * (part.norm(dim=1).square() + 1).sqrt()
            if not (sound := norms.isfinite()).all():
                part, slopes, norms = part[sound], slopes[sound], norms[sound]
            slopes *= (_CLIP / norms).clamp(max=1)[:, None]
            total += torch.cat([(slopes.T @ part).flatten(), slopes.sum(0)])
        else:
            found = func.vmap(func.grad(loss), (None, 0, 0))(weights, part, labels)
            gradients = torch.cat([found[name].reshape(len(part), -1) for name in weights], 1).double()
            gradients = gradients[gradients.norm(dim=1).isfinite()]
            total += (_CLIP / gradients.norm(dim=1)).clamp(max=1) @ gradients
    return total
