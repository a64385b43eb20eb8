"""What the training loop needs of a method."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch

from ...core import storage
from ...core.plugin import Plugin
from ..data import Batch
from ..model import RemoteModel
from ..scoring import Score

Tensors = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Setting:
    """What a method may choose its settings from. `sample(n)` gives the first n training rows, or all there are."""

    model: RemoteModel
    loss: str
    budget: int | None
    rows: int
    sample: Callable[[int], Batch]
    seed: int


@dataclass(frozen=True)
class Judge:
    """Scores the held-out rows, first on the model as it was and then on views of it, for `cost` evaluations a time.

    If it is `apart`, as in a benchmark, its evaluations, time and bytes are not the run's, nor out of its budget.
    """

    score: Callable[[RemoteModel], Score]
    cost: int
    apart: bool = False


class Learner(Protocol):
    """A method at work. All that it does follows from the seed, the step's number and its `state`."""

    rows: int  # of a step's batch
    set_up_cost: int  # in evaluations, at most
    default_steps: int  # where no budget is given

    @property
    def step_cost(self) -> int:
        """In evaluations, at most. It may fall during `set_up`."""

    def set_up(self, model: RemoteModel, before: Score) -> None:
        """Make any queries that come before the first step. `before` is the held-out score so far."""

    def measure(self, model: RemoteModel, batch: Batch, step: int) -> float | None:
        """Make a step's queries, and return the batch's loss, if any. If this is cut short, it can be done again."""

    def update(self, step: int, steps: int) -> None:
        """Take the step that was just measured."""

    def view(self, model: RemoteModel) -> RemoteModel:
        """The model with what has been learnt so far."""

    def values(self) -> dict[str, torch.Tensor]:
        """A copy of what has been learnt so far."""

    def plugin(self, values: Tensors) -> Plugin: ...

    def state(self) -> dict[str, torch.Tensor]: ...

    def restore(self, state: Tensors) -> None: ...


@runtime_checkable
class Retreating(Protocol):
    """A learner that can go on after it has diverged."""

    def retreat(self, values: Tensors, factor: float) -> None:
        """Go back to some earlier `values` or, given none, to the start; and make all later steps `factor` as long."""


def cosine(step: int, steps: int, warm_up: float) -> float:
    """A factor for the step size: it rises over the share `warm_up` of the steps, and then falls as a cosine."""
    rising = max(1, round(warm_up * steps))
    return (step + 1) / rising if step < rising else (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2


def scheduled_step(optimiser: torch.optim.Optimizer, factor: float) -> None:
    for group in optimiser.param_groups:
        group["lr"] = group.setdefault("initial_lr", group["lr"]) * factor
    optimiser.step()


def optimiser_state(optimiser: torch.optim.Optimizer) -> dict[str, torch.Tensor]:
    state = optimiser.state_dict()["state"]
    return {f"optimiser/{number}/{key}": x for number in state for key, x in state[number].items() if x is not None}


def restore_optimiser(optimiser: torch.optim.Optimizer, saved: Tensors) -> None:
    state: dict[int, dict[str, torch.Tensor]] = {}
    for name, tensor in storage.section("optimiser", saved).items():
        number, key = name.split("/")
        state.setdefault(int(number), {})[key] = tensor.clone()
    optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
