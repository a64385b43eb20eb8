"""The default method: probe only the rows that the model gets wrong or nearly so, along the lowest frequencies."""

import math
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import nn

from ..client import InputProbing, RemoteModel
from ..client.input_gradient import CALIBRATION_EVALUATIONS, calibrated
from ..protos.errors import InvalidArgument
from .denoisers import Denoiser
from .recipe import Ground, Lesson, Recipe

# The weight of the squared error, as a share of the variance, against cross-entropy; and how far and fast it adapts.
_WEIGHT, _LEEWAY, _PACE = 1.0, math.log(100), 0.1
_MEMORY = 0.9
# In free steps, the head must not cost much PSNR.
_FREE_HEAD = 0.2


@dataclass(frozen=True)
class Focused:
    """Each paid step asks for every row's loss, and probes the `share` of rows where it is highest.

    A throw-away head learns the model's labels from a built-in denoiser's features, which costs one evaluation a row.
    The weight of the squared error adapts, so that PSNR stays within `fidelity` dB of where the free steps left it.
    """

    share: float = 0.5
    fidelity: float = 3.0
    probing: InputProbing = field(default_factory=lambda: InputProbing(count=64))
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
        found = calibrated(self._method.probing, model, lesson.query(lesson.noisy), lesson.name)
        self.mu.copy_(torch.tensor([found.mu, found.central], dtype=torch.float64))
        if found.units is not None:
            self.units.copy_(found.units)

    def free_loss(self, lesson: Lesson) -> torch.Tensor:
        _, error, guessing = self._forward(lesson)
        self.free_error.lerp_(error.detach(), 1 - _MEMORY if self.free_error else 1)
        return error + _FREE_HEAD * guessing

    def measure(self, model: RemoteModel, lesson: Lesson, step: int) -> float:
        denoised, error, guessing = self._forward(lesson)
        losses = lesson.losses(model, denoised)
        worst = losses.topk(self._probed(len(losses))).indices
        probed = model.probing(replace(self._probing(), seed=lesson.seed))
        gradient = probed.gradient.estimate(probed, lesson.query(denoised, worst), lesson.name, torch.ones(len(worst)))
        # A few rows on a cliff of the loss would otherwise make up the whole step.
        norms = gradient.flatten(1).norm(dim=1, keepdim=True)
        clipped = gradient.flatten(1) * (norms.sum() / len(losses) / norms.clamp(min=1e-30)).clamp(max=1)
        stability = (denoised[worst].flatten(1) * clipped.to(denoised)).sum() / len(losses)
        (stability + self._weight(error.detach()) * error + guessing).backward()
        return float(losses.mean())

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
        return replace(self._method.probing, mu=mu, central=bool(central), units=units) if mu else self._method.probing
