"""What a method of distillation is given, and how it shares out a budget."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import nn

from ...core.privacy import MU_RANGE, cost_of, mu_within, too_few_teachers, useful_rows
from ...core.private_query import PrivateDescription
from ...core.progress import Reporter
from ...protos.errors import InvalidArgument, NoSignal, NotPermitted
from ..local.fitting import fit
from ..local.images import Images
from ..local.public import Public
from ..local.runtime import OnnxFile
from .answers import Answers, Ask


@dataclass(frozen=True)
class Lesson:
    """`public` is the method's pool, whose first rows are the `real` ones. `steps` are the student's to take in all."""

    student: nn.Module
    public: Public
    real: int
    images: Images | None
    about: PrivateDescription
    answers: Answers
    trunk: nn.Module | None
    auxiliary: OnnxFile | None
    steps: int
    rate: float
    tell: Reporter

    def train(self, x: torch.Tensor, targets: torch.Tensor, steps: int, **settings: Any) -> None:
        """`settings` are those of `fit`."""

        def watcher(done: int) -> None:
            self.tell("training the student", done, steps)

        fit(self.student, x, targets, steps, rate=self.rate, images=self.images, watcher=watcher, **settings)

    def asking(self) -> None:
        self.tell("asking the teachers", self.answers.asked, len(self.answers.plan))


class Method(Protocol):
    """How a student is taught, and what is asked for that."""

    @property
    def identity(self) -> str:
        """All that decides what is bought. Saved answers are found by it, so any change to it buys them again."""

    @property
    def name(self) -> str: ...

    @property
    def needs_auxiliary(self) -> bool: ...

    def pool(self, public: Public, images: Images | None, classes: int) -> Public:
        """The rows to ask about and learn from: the public ones first, and the same in every run."""

    def plan(self, about: PrivateDescription, cost: int, pool: Public) -> list[Ask]:
        """Queries that cost at most `cost` together."""

    def teach(self, lesson: Lesson) -> None:
        """Train the student in place, and ask the planned queries on the way."""


def class_asks(about: PrivateDescription, kind: str, cost: int, pool: int, rows: int | None, rounds: int) -> list[Ask]:
    """Rounds of queries about classes: by default, about as many rows as the noise leaves useful."""
    if not pool:
        return []
    if about.training_mu:
        return asks(about, kind, 0, min(rows or pool, pool), 1)
    mu = mu_within(cost)
    if rows is None and (why := too_few_teachers(about.teachers, about.model.classes, mu, about.delta)):
        raise NoSignal(f"{why}. Nothing was spent; to ask all the same, set rows (--rows)")
    return asks(about, kind, cost, min(rows or useful_rows(about.teachers, mu), pool), rounds)


def asks(about: PrivateDescription, kind: str, cost: int, rows: int, parts: int) -> list[Ask]:
    """Even parts, which all get the same noise: Δ² and μ² both grow with the rows."""
    if kind not in about.model.queries:
        raise NotPermitted(f"the owner does not offer {kind}, only {', '.join(about.model.queries)}")
    parts = max(min(parts, rows), -(-rows // about.most_rows(kind)))
    sizes = [len(range(part, rows, parts)) for part in range(parts)]
    if not about.training_mu and cost * sizes[-1] // rows < cost_of(MU_RANGE[0]):
        raise InvalidArgument(f"epsilon is too small to share among {parts} queries")
    return [Ask(kind, size, cost * size // rows) for size in sizes]


def require_settings(rows: int | None, rounds: int, hints: float) -> None:
    if (rows is not None and rows < 1) or not 1 <= rounds <= 1000 or not 0 <= hints < 1:
        raise InvalidArgument("rows is at least 1, rounds from 1 to 1,000, and hints a share from 0 to under 1")
