"""The default method: probe mostly the rows that the model is unsure of, along the lowest frequencies."""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import nn

from ..client import InputProbing, RemoteModel
from ..client.input_gradient import CALIBRATION_EVALUATIONS, calibrated
from ..protos.errors import InvalidArgument
from .denoisers import Denoiser
from .recipe import Ground, Lesson, Recipe, doubt

# The weight of the squared error, as a share of the variance, against cross-entropy; and how far and fast it adapts.
_WEIGHT, _LEEWAY, _PACE = 1.0, math.log(100), 0.1
_MEMORY = 0.9
_FREQUENCIES = 8 * 8
# In free steps, the head must not cost much PSNR.
_FREE_HEAD = 0.2


@dataclass(frozen=True)
class Focused:
    """Each paid step asks for every row's loss, and probes a `share` of the rows, drawn by how unsure the model is.

    Without `probing`, an image is probed along its 8 × 8 lowest DCT frequencies in each channel.

    A throw-away head learns the model's labels from a built-in denoiser's features, which costs one evaluation a row.
    The weight of the squared error adapts, so that PSNR stays within `fidelity` dB of where the free steps left it.
    """

    share: float = 0.5
    fidelity: float = 3.0
    probing: InputProbing | None = None
    rate: float = 2e-3
    rows: int | None = None

    def recipe(self, ground: Ground) -> Recipe:
        if not 0 < self.share <= 1 or not 0 <= self.fidelity < math.inf:
            raise InvalidArgument("share must lie above 0 and up to 1, and fidelity must be 0 dB or more")
        return _Focused(self, ground)


class _Focused(Recipe):
    set_up_cost = CALIBRATION_EVALUATIONS
    free_error: torch.Tensor
    log_weight: torch.Tensor
    mu: torch.Tensor  # with whether it is central; 0 until it is calibrated
    units: torch.Tensor

    def __init__(self, method: Focused, ground: Ground) -> None:
        super().__init__(ground.denoiser, ground)
        self._method, self._ground, self.rate = method, ground, method.rate
        channels = ground.frame.inward(ground.sample).shape[1] if ground.frame.layout else math.inf
        self._asked = method.probing or InputProbing(count=int(min(_FREQUENCIES * channels, InputProbing.count)))
        features = self.front.features if isinstance(self.front, Denoiser) else 0
        self.head = nn.Linear(features, ground.model.description.classes) if features else None
        self.learns_labels = self.head is not None
        self.register_buffer("free_error", torch.zeros(()))
        self.register_buffer("log_weight", torch.zeros(()))
        self.register_buffer("mu", torch.zeros(2, dtype=torch.float64))
        self.register_buffer("units", torch.zeros(ground.sample.shape[1:]))

    def cost(self, rows: int) -> int:
        ground = self._ground
        # Until calibration finds otherwise, probes are taken to be one-sided.
        probing = replace(probing := self._probing(), central=bool(probing.central))
        probes = probing.evaluations(ground.model.description, ground.name, ground.sample)
        return rows + self._probed(rows) * (probes + ground.model.sends_passes)

    def set_up(self, model: RemoteModel, lesson: Lesson) -> None:
        # On clean rows the loss of the model's own label can be flat.
        found = calibrated(self._asked, model, lesson.query(lesson.noisy), lesson.name)
        self.mu.copy_(torch.tensor([found.mu, found.central], dtype=torch.float64))
        if found.units is not None:
            self.units.copy_(found.units)

    def free_loss(self, lesson: Lesson) -> torch.Tensor:
        _, error, guessing = self._forward(lesson)
        self.free_error.lerp_(error.detach(), 1 - _MEMORY if self.free_error else 1)
        return error + _FREE_HEAD * guessing

    def measure(self, model: RemoteModel, lesson: Lesson, step: int) -> torch.Tensor:
        denoised, error, guessing = self._forward(lesson)
        losses = lesson.losses(model, denoised)
        rows, weights = _drawn(doubt(losses), self._probed(len(losses)))
        probed = model.probing(replace(self._probing(), seed=lesson.seed))
        gradient = probed.gradient.estimate(probed, lesson.query(denoised, rows), lesson.name, torch.ones(len(rows)))
        # Each is clipped to the batch's mean norm. A few rows on a cliff of the loss would otherwise be the whole step.
        norms = gradient.flatten(1).norm(dim=1).clamp(min=1e-30)
        weights *= ((weights * norms).sum() / len(losses) / norms).clamp(max=1)
        stability = (denoised[rows].flatten(1) * (weights[:, None] * gradient.flatten(1)).to(denoised)).sum()
        (stability / len(losses) + self._weight(error.detach()) * error + guessing).backward()
        return losses

    def _forward(self, lesson: Lesson) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The denoised rows, their error, and the head's loss."""
        if self.head is None or not isinstance(self.front, Denoiser):
            denoised = self.front(lesson.noisy)
            return denoised, self.error(denoised, lesson), denoised.new_zeros(())
        denoised, features = self.front.with_features(lesson.noisy)
        labels = lesson.labels.to(features.device).clamp(min=-1)
        guessing = F.cross_entropy(self.head(features), labels, ignore_index=-1, reduction="sum") / len(labels)
        return denoised, self.error(denoised, lesson), guessing

    def _weight(self, error: torch.Tensor) -> torch.Tensor:
        if not self.free_error:
            self.free_error.copy_(error)
        excess = (error / self.free_error).log().nan_to_num(0) - self._method.fidelity / 10 * math.log(10)
        self.log_weight.add_(_PACE * excess).clamp_(-_LEEWAY, _LEEWAY)
        return _WEIGHT * self.log_weight.exp()

    def _probed(self, rows: int) -> int:
        return math.ceil(self._method.share * rows)

    def _probing(self) -> InputProbing:
        mu, central = self.mu.tolist()
        units = self.units.cpu() if self.units.any() else None
        return replace(self._asked, mu=mu, central=bool(central), units=units) if mu else self._asked


def _drawn(sizes: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Rows drawn about in proportion to their sizes, and the weights that leave a sum over them unbiased.

    This is priority sampling (Duffield et al. 2007). Taking only the largest would train on hopeless rows alone.
    """
    if count >= len(sizes):
        return torch.arange(len(sizes)), torch.ones(len(sizes))
    sizes = sizes.float().nan_to_num(1).clamp(min=1e-9)
    top = (sizes / (1 - torch.rand(len(sizes)))).topk(count + 1)
    return top.indices[:-1], (top.values[-1] / sizes[top.indices[:-1]]).clamp(min=1)
