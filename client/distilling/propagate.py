"""The default method: spread labels and denoised answers over the whole pool, and train the student on that."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from ...core.devices import seeded
from ...core.private_query import ON_SIMPLEX, PrivateDescription
from ...protos.errors import InvalidArgument
from ..local.embedding import embedding
from ..local.images import Images
from ..local.public import UNLABELLED, Public
from .answers import Ask
from .beliefs import Beliefs, evening
from .hints import hint_asks, learn_hints
from .lesson import Lesson, class_asks, require_settings
from .selection import require_selection, selected

_MOST_INVENTED = 20_000
# A class with no label is absent if it seems to have less than this part of an even share of the real rows.
_ABSENT, _HANDICAP = 0.4, 2.0


@dataclass(frozen=True)
class Propagate:
    """`rows` are asked about in `rounds`, each chosen by `selection` from what the earlier ones taught.

    `kind` is votes or probabilities. `hints` is the share of the budget for a hint stage at the student's `layer`.
    Where a class has no public label, images are spliced into `invented` more, since it may have no public row either.
    """

    rows: int | None = None
    rounds: int = 8
    selection: str = "diverse"
    kind: str | None = None
    hints: float = 0.0
    layer: str | None = None
    invented: int | None = None

    name = "propagate"

    @property
    def identity(self) -> str:
        asked = f"rows={self.rows!r}, rounds={self.rounds!r}, selection={self.selection!r}, kind={self.kind!r}"
        return f"Propagate({asked}, hints={self.hints!r}, invented={self.invented!r})"

    def __post_init__(self) -> None:
        require_settings(self.rows, self.rounds, self.hints)
        require_selection(self.selection)
        if self.kind not in (None, *ON_SIMPLEX) or not 0 <= (self.invented or 0) <= 1_000_000:
            raise InvalidArgument("propagate asks for votes or probabilities, and invents from 0 to 1,000,000 rows")

    @property
    def needs_auxiliary(self) -> bool:
        return self.hints > 0

    def plan(self, about: PrivateDescription, cost: int, pool: Public) -> list[Ask]:
        rows = len(pool) - len(pool.labelled)
        # Votes stand out best from noise, and without noise, probabilities say more.
        liked = ON_SIMPLEX[::-1] if about.training_mu else ON_SIMPLEX
        kind = self.kind or next((kind for kind in liked if kind in about.model.queries), liked[0])
        first = hint_asks(about, self.hints, cost, rows)
        return first + class_asks(about, kind, cost - sum(ask.cost for ask in first), rows, self.rows, self.rounds)

    def pool(self, public: Public, images: Images | None, classes: int) -> Public:
        lacking = len(public.y[public.labelled].unique()) < classes
        count = min(2 * len(public), _MOST_INVENTED) * lacking if self.invented is None else self.invented
        if self.invented and not images:
            raise InvalidArgument("only images can be invented, and these rows are none")
        if not images or not count:
            return public
        images = replace(images, flip=False)
        # Saved answers name rows by their place, so every run must invent the same ones.
        with seeded(0):
            x = torch.cat(
                [public.x, *(images.spliced(public.x, len(part)) for part in torch.arange(count).split(1000))]
            )
        return Public(x, torch.cat([public.y, torch.full((count,), UNLABELLED)]))

    def teach(self, lesson: Lesson) -> None:
        pool, answers = lesson.public, lesson.answers
        lesson.tell("embedding the public rows")
        _, points = embedding(pool.x, lesson.images, lesson.trunk)
        classes, invented = lesson.about.model.classes, len(pool) > lesson.real
        beliefs = Beliefs(points, pool.y, classes, rare=invented)
        learn_hints(lesson, self.layer)
        while ask := answers.upcoming:
            lesson.asking()
            chosen = selected(self.selection, beliefs.distributions(), points, beliefs.open, ask.rows)
            beliefs.add(*answers.next(pool.x, chosen))
        targets = beliefs.distributions()
        if not invented:
            lesson.train(pool.x, targets, lesson.steps)
            return
        # Invented rows only skirt a class that has no real ones, so the student would draw it too small. Trained
        # against a handicap, it makes up for that (Menon et al., 2021).
        absent = (targets[: lesson.real].mean(0) < _ABSENT / classes) & ~torch.isin(torch.arange(classes), pool.y)

        def loss(logits: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
            return F.cross_entropy(logits - _HANDICAP * absent.to(logits.device), wanted)

        lesson.train(pool.x, targets, lesson.steps, weights=evening(targets), loss=loss)
