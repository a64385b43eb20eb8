"""What the methods have in common: the batch that they learn from, and the part that each must supply."""

from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import nn

from ..client import RemoteModel
from ..core.query import Query
from .denoisers import Frame

LOSS = "cross_entropy"


def doubt(losses: torch.Tensor) -> torch.Tensor:
    """From the stability loss to the probability that the model gives to other labels.

    Runs are judged by this. A certificate counts votes, so a few rows that are very wrong must not outweigh the rest.
    """
    return -(-losses).expm1()


@dataclass(frozen=True)
class Lesson:
    """Rows of the input `name` with fresh noise, on the denoiser's device: all rows for one draw, then the next.

    `labels` are the model's own for the clean rows, and negative where it gave none or was not asked.
    """

    name: str
    inputs: dict[str, torch.Tensor]
    clean: torch.Tensor
    noisy: torch.Tensor
    labels: torch.Tensor
    seed: int

    def query(self, denoised: torch.Tensor, rows: torch.Tensor | slice = slice(None)) -> Query:
        """The stability loss: the cross-entropy of denoised rows against the labels of the clean ones."""
        inputs = self.inputs | {self.name: denoised.detach().cpu()}
        inputs = {name: x[rows] for name, x in inputs.items()}
        return Query(inputs, self.labels[rows].clamp(min=0), LOSS, want_losses=True)

    def losses(self, model: RemoteModel, denoised: torch.Tensor) -> torch.Tensor:
        losses = model.ask(self.query(denoised)).losses
        assert losses is not None
        return losses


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
    """

    rate = 0.0
    draws = 1
    set_up_cost = 0

    def __init__(self, front: nn.Module, ground: Ground) -> None:
        super().__init__()
        self.front, self._variance = front, ground.frame.spread**2

    def cost(self, rows: int) -> int:
        """The most evaluations for a paid step, beside its labels."""
        return 0

    def set_up(self, model: RemoteModel, lesson: Lesson) -> None:
        """Make any queries that come before the first step."""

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
