"""What a method starts from, and the part that each must supply."""

from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import nn

from ..client import InputProbing, RemoteModel
from .denoisers import Frame
from .lessons import Lesson


def doubt(losses: torch.Tensor) -> torch.Tensor:
    """From the stability loss to the probability that the model gives to other labels.

    Runs are judged by this. A certificate counts votes, so a few rows that are very wrong must not outweigh the rest.
    """
    return -(-losses).expm1()


@dataclass(frozen=True)
class Ground:
    """What a method starts from. `sample` is some clean rows of the input `name`."""

    model: RemoteModel
    name: str
    sample: torch.Tensor
    frame: Frame
    denoiser: nn.Module
    budget: int
    seed: int


class Recipe(nn.Module):
    """A method at work, whose `state_dict` is all that it has learnt. As it stands, it learns the clean rows alone.

    `front` goes before the model. In paid steps, `rate` is Adam's step size and each row has `draws` of noise.
    Any `probing` is calibrated before the first step.
    """

    rate = 0.0
    draws = 1
    probing: InputProbing | None = None

    def __init__(self, front: nn.Module, ground: Ground) -> None:
        super().__init__()
        self.front, self._variance = front, ground.frame.spread**2

    def cost(self, rows: int) -> int:
        """The most evaluations for a paid step, beside its labels."""
        return 0

    def free_loss(self, lesson: Lesson) -> torch.Tensor:
        return self.error(self.front(lesson.noisy), lesson)

    def measure(self, model: RemoteModel, lesson: Lesson, step: int) -> torch.Tensor:
        """Fill the gradients for a paid step, and return each row's stability loss."""
        raise NotImplementedError

    def error(self, denoised: torch.Tensor, lesson: Lesson) -> torch.Tensor:
        """The mean squared error, as a share of the data's variance."""
        return F.mse_loss(denoised, lesson.clean) / self._variance


class Method(Protocol):
    """`rows` is the size of a paid step's batch; None leaves it to the budget."""

    @property
    def rows(self) -> int | None: ...

    def recipe(self, ground: Ground) -> Recipe: ...
