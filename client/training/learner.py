"""What a run needs of a method."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch

from ...core.plugin import Plugin
from ...protos.errors import InvalidArgument
from ..data import Batch
from ..model import RemoteModel
from ..scoring import Score

Tensors = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Setting:
    """What a method may choose its settings from. `batch(step, n)` gives n of the training `rows`, or all there are."""

    model: RemoteModel
    loss: str
    budget: int | None
    rows: int
    batch: Callable[[int, int], Batch]
    seed: int

    def sample(self, rows: int) -> Batch:
        return self.batch(0, rows)


@dataclass(frozen=True)
class Judge:
    """Scores the held-out `rows`, first on the model as it was and then on views of it, for `cost` evaluations a time.

    If it is `apart`, as in a benchmark, its evaluations, time and bytes are not the run's, nor out of its budget.
    """

    score: Callable[[RemoteModel], Score]
    rows: int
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

    def prepare(self, step: int) -> Any:
        """A step's batch, with whatever else does not depend on earlier steps. It runs while one of those waits."""

    def measure(self, model: RemoteModel, batch: Any, step: int, /) -> float | None:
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


def require_positive(method: object) -> None:
    """Of the settings that methods have in common."""
    for name in ("rows", "pool", "probes", "directions", "grasp_directions", "code", "epochs", "rate", "mu"):
        if (value := getattr(method, name, None)) is not None and not 0 < value < math.inf:
            raise InvalidArgument(f"the method's {name} is {value}; it must be above 0")
