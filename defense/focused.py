"""The default method: spend probes where they can win a larger radius, along the lowest frequencies."""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import nn

from ..client import InputProbing, RemoteModel
from ..core.losses import NO_LABEL
from ..protos.errors import InvalidArgument
from .denoisers import Denoiser
from .lessons import Lesson
from .recipe import Ground, Recipe, doubt

# The weight of the squared error, as a share of the variance, against cross-entropy; and how far and fast it adapts.
_WEIGHT, _LEEWAY, _PACE = 1.0, math.log(100), 0.1
_MEMORY = 0.9
_FREQUENCIES = 8 * 8
_ROWS_FOR_A_HEAD = 100_000


@dataclass(frozen=True)
class Focused:
    """Each row gets two draws of noise, and each draw counts by the label's probability under the other, to the power
    `focus`. So effort goes to rows that can win a large radius, and not to hopeless ones.

    Only a `share` of the draws are probed, chosen by what they could gain. Without `probing`, an image is probed along
    its 8 × 8 lowest DCT frequencies in each channel. The weight of the squared error adapts, so that PSNR stays within
    `fidelity` dB of where the free steps left it. With `head`, a throw-away layer learns the model's labels from the
    features of a built-in denoiser; by default in long runs only, since in short ones it cost more than it taught.
    """

    focus: float = 1.0
    share: float = 0.5
    fidelity: float = 3.0
    probing: InputProbing | None = None
    head: bool | None = None
    rate: float = 2e-3
    rows: int | None = None

    def recipe(self, ground: Ground) -> Recipe:
        if not 0 < self.share <= 1 or not (0 <= self.fidelity < math.inf and 0 <= self.focus < math.inf):
            raise InvalidArgument("share must lie above 0 and up to 1, and focus and fidelity must be 0 or more")
        return _Focused(self, ground)


class _Focused(Recipe):
    draws = 2
    free_error: torch.Tensor
    log_weight: torch.Tensor
    probing: InputProbing

    def __init__(self, method: Focused, ground: Ground) -> None:
        super().__init__(ground.denoiser, ground)
        self._method, self._ground, self.rate = method, ground, method.rate
        channels = ground.frame.inward(ground.sample).shape[1] if ground.frame.layout else math.inf
        self.probing = method.probing or InputProbing(count=int(min(_FREQUENCIES * channels, InputProbing.count)))
        self.register_buffer("free_error", torch.zeros(()))
        self.register_buffer("log_weight", torch.zeros(()))
        head = ground.budget >= self.cost(_ROWS_FOR_A_HEAD) if method.head is None else method.head
        features = self.front.features if head and isinstance(self.front, Denoiser) else 0
        self.head = nn.Linear(features, ground.model.description.classes) if features else None

    def cost(self, rows: int) -> int:
        ground = self._ground
        # Until calibration finds otherwise, probes are taken to be one-sided.
        probing = replace(self.probing, central=bool(self.probing.central))
        probes = probing.evaluations(ground.model.description, ground.name, ground.sample)
        return 2 * rows + self._probed(2 * rows) * (probes + ground.model.sends_passes)

    def free_loss(self, lesson: Lesson) -> torch.Tensor:
        error = super().free_loss(lesson)
        self.free_error.lerp_(error.detach(), 1 - _MEMORY if self.free_error else 1)
        return error

    def measure(self, model: RemoteModel, lesson: Lesson, step: int) -> torch.Tensor:
        denoised, guesses = self._forward(lesson)
        losses, error = lesson.losses(model, denoised), self.error(denoised, lesson)
        worth = (-losses).exp().float().roll(len(losses) // 2) ** self._method.focus
        rows, weights = _drawn(worth * doubt(losses), self._probed(len(losses)))
        probed = model.probing(replace(self.probing, seed=lesson.seed))
        gradient = probed.gradient.estimate(probed, lesson.query(denoised, rows), lesson.name, torch.ones(len(rows)))
        # Each is clipped to the batch's mean norm. A few rows on a cliff of the loss would otherwise be the whole step.
        norms = gradient.flatten(1).norm(dim=1).clamp(min=1e-30)
        weights *= worth[rows] * ((weights * norms).sum() / len(losses) / norms).clamp(max=1)
        stability = (denoised[rows].flatten(1) * (weights[:, None] * gradient.flatten(1)).to(denoised)).sum()
        ((stability + guesses) / len(losses) + self._weight(error.detach()) * error).backward()
        return losses

    def _forward(self, lesson: Lesson) -> tuple[torch.Tensor, torch.Tensor | float]:
        """The denoised rows, and the sum of the head's losses."""
        if self.head is None or not isinstance(self.front, Denoiser):
            return self.front(lesson.noisy), 0.0
        denoised, features = self.front.with_features(lesson.noisy)
        labels = lesson.labels.to(features.device)
        return denoised, F.cross_entropy(self.head(features), labels, ignore_index=NO_LABEL, reduction="sum")

    def _weight(self, error: torch.Tensor) -> torch.Tensor:
        if not self.free_error:
            self.free_error.copy_(error)
        excess = (error / self.free_error).log().nan_to_num(0) - self._method.fidelity / 10 * math.log(10)
        self.log_weight.add_(_PACE * excess).clamp_(-_LEEWAY, _LEEWAY)
        return _WEIGHT * self.log_weight.exp()

    def _probed(self, rows: int) -> int:
        return math.ceil(self._method.share * rows)


def _drawn(sizes: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Rows drawn about in proportion to their sizes, and the weights that leave a sum over them unbiased.

    This is priority sampling (Duffield et al. 2007). Taking only the largest would train on hopeless rows alone.
    """
    if count >= len(sizes):
        return torch.arange(len(sizes)), torch.ones(len(sizes))
    sizes = sizes.float().nan_to_num(1).clamp(min=1e-9)
    top = (sizes / (1 - torch.rand(len(sizes)))).topk(count + 1)
    return top.indices[:-1], (top.values[-1] / sizes[top.indices[:-1]]).clamp(min=1)
