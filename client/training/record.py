"""A run's learning curve, its best point, and what to do when it diverges."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import torch

from ...core import storage
from ...core.checkpoint import Checkpoint
from ...protos.errors import NotFinite
from ..scoring import Score
from .learner import Learner, Retreating
from .spending import Spent

T = TypeVar("T")

# A run has diverged once the held-out loss, or a batch's, has risen by so many times the first loss or its spread.
# After that it is given less room, or it would settle at a step size that does harm, only more slowly.
_WILD_CHECK, _WILD_AGAIN, _WILD_BATCH, _LEAST_UNIT = 2, 0.05, 100, 0.1
_SLOWING, _MOST_RETREATS = 0.25, 8
# An improvement must be this many standard errors. The best of many looks at a few rows is otherwise often luck.
_CONFIDENCE = 2.0


@dataclass(frozen=True)
class Point:
    """One point of the learning curve. Step 0 is the model as it was; `loss` is that of the step's batch."""

    step: int
    evaluations: int
    seconds: float
    loss: float | None = None
    held_out_loss: float | None = None
    held_out_accuracy: float | None = None


class Diverged(Exception):
    """The learner cannot retreat, or has done so too often."""


def finite(measure: Callable[[], T]) -> T | NotFinite:
    """An overflow is an outcome like any other: its queries were paid for, and the run may survive it."""
    try:
        return measure()
    except NotFinite as error:
        return error


class Record:
    """`history` has a point for each step, after one for the start. `checked` is the latest with a held-out score."""

    def __init__(self, learner: Learner) -> None:
        self._learner, self.history, self.retreats = learner, list[Point](), 0
        self.before: Score | None = None
        self.checked: Point | None = None
        self.best_step, self.best_values = 0, dict[str, torch.Tensor]()

    @property
    def steps(self) -> int:
        return max(0, len(self.history) - 1)

    def start(self, before: Score, spent: Spent) -> None:
        self.before, self.checked = (
            before,
            Point(0, spent.evaluations, spent.seconds, None, before.loss, before.accuracy),
        )
        self.history.append(self.checked)

    def step(self, loss: float | NotFinite | None, spent: Spent, steps: int) -> None:
        """Take the step that was measured or, after a wild one, go back."""
        if not self._retreated(loss, _WILD_BATCH):
            self._learner.update(self.steps, steps)
        shown = None if isinstance(loss, NotFinite) else loss
        self.history.append(Point(len(self.history), spent.evaluations, spent.seconds, shown))

    def check(self, found: Score | NotFinite, spent: Spent) -> None:
        """Give the latest point its held-out score."""
        loss, accuracy = (found.loss, found.accuracy) if isinstance(found, Score) else (math.inf, None)
        self.history[-1] = self.checked = replace(
            self.history[-1], evaluations=spent.evaluations, held_out_loss=loss, held_out_accuracy=accuracy
        )
        wild = self._retreated(
            loss if isinstance(found, Score) else found, _WILD_AGAIN if self.retreats else _WILD_CHECK
        )
        if not wild and isinstance(found, Score) and self._improves(found):
            self.best_step, self.best_values = self.steps, self._learner.values()

    def checkpoint(self) -> Checkpoint:
        tensors = storage.prefixed("best", self.best_values) | ({"before": self.before.losses} if self.before else {})
        history = [tuple(vars(point).values()) for point in self.history]
        return Checkpoint(tensors, {"best_step": self.best_step, "retreats": self.retreats, "history": history})

    def restore(self, saved: Checkpoint) -> None:
        self.history, self.retreats = (
            [Point(*point) for point in saved.fields["history"]],
            saved.fields.get("retreats", 0),
        )
        self.best_step, self.best_values = saved.fields["best_step"], storage.section("best", saved.tensors)
        if self.history:
            losses = saved.tensors["before"]
            self.before = Score(float(losses.mean()), self.history[0].held_out_accuracy, len(losses), losses)
            self.checked = next(point for point in reversed(self.history) if point.held_out_loss is not None)

    def _improves(self, score: Score) -> bool:
        """Whether it is the lowest yet and shows, beyond chance, a lower loss than at first at no cost in accuracy."""
        before, lowest = self.before, self.history[self.best_step].held_out_loss
        assert before is not None and lowest is not None
        gains = before.losses - score.losses
        sure = score.loss < lowest and bool(gains.mean() > _CONFIDENCE * gains.std() / len(gains) ** 0.5)
        return sure and (score.accuracy is None or before.accuracy is None or score.accuracy >= before.accuracy)

    def _retreated(self, loss: float | NotFinite | None, tolerance: float) -> bool:
        """A finite loss far above the first is a divergence too, unless the learner could do nothing but stop."""
        learner = self._learner
        if not (trouble := str(loss) if isinstance(loss, NotFinite) else self._rise(loss, tolerance)):
            return False
        if isinstance(learner, Retreating) and self.retreats < _MOST_RETREATS:
            learner.retreat(self.best_values, _SLOWING)
            self.retreats += 1
            return True
        if isinstance(learner, Retreating) or isinstance(loss, NotFinite):
            raise Diverged(trouble)
        return False

    def _rise(self, loss: float | None, tolerance: float) -> str:
        assert self.before is not None
        first = self.before.loss
        unit = max(abs(first), float(self.before.losses.std(correction=0)), _LEAST_UNIT)
        return (
            "" if loss is None or loss <= first + tolerance * unit else f"the loss went from {first:.4g} to {loss:.4g}"
        )
