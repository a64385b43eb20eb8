"""RONA's schedule (Wang et al., AAAI 2019): hints, then rounds of self-learning and distillation."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from ...core.private_query import PrivateDescription, onto_simplex
from ...protos.errors import BadFile, InvalidArgument
from ..local.fitting import outputs
from ..local.images import Images
from ..local.public import UNLABELLED, Public
from .answers import Ask
from .hints import adaptive_bound, hint_asks, learn_hints
from .lesson import Lesson, class_asks, require_settings
from .selection import require_selection, selected

_HINTS = 0.2


@dataclass(frozen=True)
class Rona:
    """Each answer is clipped about the student's own, to the distance between the student and the auxiliary teacher.

    `kind` is probabilities, votes or logits, and `temperature` softens answers after the noise. `hints` is the share of
    the budget for the hint stage at the student's `layer`: by default a fifth, if the teachers have hints.
    """

    rows: int | None = None
    rounds: int = 5
    selection: str = "k-center"
    kind: str = "probabilities"
    hints: float | None = None
    layer: str | None = None
    temperature: float = 1.0

    name = "rona"
    needs_auxiliary = True

    @property
    def identity(self) -> str:
        asked = f"rows={self.rows!r}, rounds={self.rounds!r}, selection={self.selection!r}, kind={self.kind!r}"
        return f"Rona({asked}, hints={self.hints!r})"

    def __post_init__(self) -> None:
        require_settings(self.rows, self.rounds, self.hints or 0)
        require_selection(self.selection)
        if self.kind not in ("probabilities", "votes", "logits") or not 0 < self.temperature < math.inf:
            raise InvalidArgument("rona asks for probabilities, votes or logits, at a temperature above 0")

    def pool(self, public: Public, images: Images | None, classes: int) -> Public:
        return public

    def plan(self, about: PrivateDescription, cost: int, pool: Public) -> list[Ask]:
        rows = int(_askable(pool).sum())
        share = _HINTS * ("hints" in about.model.queries) if self.hints is None else self.hints
        first = hint_asks(about, share, cost, rows)
        return first + class_asks(about, self.kind, cost - sum(ask.cost for ask in first), rows, self.rows, self.rounds)

    def teach(self, lesson: Lesson) -> None:
        public, answers, classes = lesson.public, lesson.answers, lesson.about.model.classes
        if lesson.auxiliary and lesson.auxiliary(public.x[:1])[0].shape != (1, classes):
            raise BadFile(f"the auxiliary teacher does not give {classes} logits; it belongs to other teachers")
        learn_hints(lesson, self.layer)
        labelled, open_rows, known = public.labelled, _askable(public), public.y != UNLABELLED
        targets = F.one_hot(public.y.clamp(min=0), classes).float()
        rounds = len(answers.plan) - answers.asked or self.rounds
        steps = math.ceil(lesson.steps / (2 * rounds))
        for _ in range(rounds):
            lesson.train(public.x[labelled], public.y[labelled], steps)
            if ask := answers.upcoming:
                assert lesson.auxiliary is not None
                lesson.asking()
                logits = outputs(lesson.student, public.x)
                chosen = selected(self.selection, logits.softmax(1), logits, open_rows, ask.rows)
                own, auxiliary = self._as_answer(logits[chosen]), lesson.auxiliary(public.x[chosen])[0]
                rows, answer = answers.next(public.x, chosen, own, adaptive_bound(own, self._as_answer(auxiliary)))
                targets[rows], open_rows[rows], known[rows] = self._softened(answer.values), False, True
            lesson.train(public.x[known], targets[known], steps)

    def _as_answer(self, logits: torch.Tensor) -> torch.Tensor:
        return logits - logits.mean(1, keepdim=True) if self.kind == "logits" else logits.softmax(1)

    def _softened(self, values: torch.Tensor) -> torch.Tensor:
        return ((values if self.kind == "logits" else onto_simplex(values).log()) / self.temperature).softmax(1)


def _askable(pool: Public) -> torch.Tensor:
    """The rows without a label or, if there are none, as in the paper, all."""
    return pool.y == UNLABELLED if len(pool.labelled) < len(pool) else torch.ones(len(pool), dtype=torch.bool)
