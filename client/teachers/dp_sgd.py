"""DP-SGD (Abadi et al., 2016) with every row in every step, and the mean of each subject's clipped gradients.

Without sampling, each step is a plain Gaussian mechanism, so T steps of μ/√T cost exactly μ in the same ledger as
queries do. The number of rows is never used: Adam takes the noisy sum as it is.
"""

import copy
import math
from collections import Counter
from collections.abc import Callable, Sequence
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
from .shared import BATCH_ROWS, Features

# Each row's gradient is clipped to this norm.
_CLIP = 1.0
# A batch of one may take another kernel, and on a GPU that rounds to TF32.
_SAME_FEATURES = 1e-2


def require_trainable(head: nn.Module, x: torch.Tensor) -> None:
    """Tried on public rows, before anything is charged."""
    try:
        clipped_sum(head.eval(), x, torch.zeros(len(x), dtype=torch.int64), torch.ones(len(x)))
    except Exception as error:
        raise InvalidArgument(f"DP-SGD needs each row's gradient, and torch.vmap cannot give it: {error}") from error


class _RowByRow(nn.Module):
    def __init__(self, trunk: nn.Module, mapped: bool) -> None:
        super().__init__()
        self.trunk = trunk
        self._mapped = mapped

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        batches = x[:, None]
        features = torch.vmap(self.trunk)(batches) if self._mapped else torch.stack([*map(self.trunk, batches)])
        return features.squeeze(1)


def row_by_row(trunk: nn.Module | None, public: torch.Tensor) -> Features:
    """Give a function that shows the trunk each row as a batch of its own, so that no row can move another's gradient.

    `torch.vmap` does that at about the speed of a batch. A trunk that it cannot run on the `public` rows gets a loop.
    """
    if trunk is None:
        return lambda x: x
    try:
        alone = outputs(apart := _RowByRow(trunk, mapped=True), public.clone())
    except Exception:
        alone = outputs(apart := _RowByRow(trunk, mapped=False), public.clone())
    # The oracle runs the trunk on batches, so the teacher would learn from other features than it is given.
    if not agree(alone, outputs(trunk, public.clone()), _SAME_FEATURES):
        raise InvalidArgument(
            "the trunk's features of a row depend on the rest of its batch, which DP-SGD cannot allow; give a trunk "
            "that takes each row by itself"
        )

    def features(x: torch.Tensor) -> torch.Tensor:
        # Every batch is whole, so that the trunk rounds a row alike however many there are.
        return outputs(apart, x[torch.arange(BATCH_ROWS).clamp(max=len(x) - 1)])[: len(x)]

    return features


def row_shares(ids: Sequence[str]) -> torch.Tensor:
    """Give float64 [rows], in which the rows of each subject add up to 1."""
    counts = Counter(ids)
    return torch.tensor([1 / counts[subject] for subject in ids], dtype=torch.float64)


def trained_privately(
    start: nn.Module,
    x: torch.Tensor,
    y: torch.Tensor,
    shares: torch.Tensor,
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
        total = (clipped_sum(head, *batch, shares) * scale).round().long().numpy()
        return torch.from_numpy(private_noise.noised(total, mu / math.sqrt(steps))) / scale

    def update(step: int, noisy: torch.Tensor) -> None:
        for weight, gradient in zip(weights, noisy.split(sizes), strict=True):
            weight.grad = gradient.view(weight.shape).to(weight.dtype)
        scheduled_step(optimiser, min(1.0, 2 * (1 - step / steps)))

    for done in descend([(x, y)] * steps, measure, update):
        watcher(done)
    return head


@torch.no_grad()
def clipped_sum(head: nn.Module, x: torch.Tensor, y: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
    """Give float64 [weights]: each row's clipped gradient times its share, summed. One that is not finite is zero."""
    weights = {name: weight for name, weight in head.named_parameters() if weight.requires_grad}
    total = torch.zeros(sum(weight.numel() for weight in weights.values()), dtype=torch.float64)
    plain = isinstance(head, nn.Linear) and type(head).forward is nn.Linear.forward and len(weights) == 2

    def loss(weights: dict[str, Any], row: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(func.functional_call(head, weights, row[None]), label[None])

    rows = 512 if plain else at_once(len(total))
    for part, labels, share in zip(x.split(rows), y.split(rows), shares.split(rows), strict=True):
        if plain:
            # A row's gradient is an outer product, whose norm is the product of two.
            part = part.double()
            slopes = F.linear(part, *(weight.double() for weight in weights.values())).softmax(1)
            slopes -= F.one_hot(labels, slopes.shape[1])
            norms = slopes.norm(dim=1) * (part.norm(dim=1).square() + 1).sqrt()
            if not (sound := norms.isfinite()).all():
                part, slopes, norms, share = part[sound], slopes[sound], norms[sound], share[sound]
            slopes *= (share * (_CLIP / norms).clamp(max=1))[:, None]
            total += torch.cat([(slopes.T @ part).flatten(), slopes.sum(0)])
        else:
            found = func.vmap(func.grad(loss), (None, 0, 0))(weights, part, labels)
            gradients = torch.cat([found[name].reshape(len(part), -1) for name in weights], 1).double()
            norms = gradients.norm(dim=1)
            sound = norms.isfinite()
            total += (share * (_CLIP / norms).clamp(max=1))[sound] @ gradients[sound]
    return total
