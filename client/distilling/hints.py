"""RONA's hint stage: an inner layer of the student learns, through an adapter, to give a layer of the teachers."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from ...core.privacy import mu_within
from ...core.private_query import RADIUS_RANGE, PrivateDescription
from ...protos.errors import BadFile
from ..local.fitting import fit, outputs
from ..local.networks import Tapped, middle_layer
from .answers import Ask
from .lesson import Lesson, asks

_ROUNDS = 4
# Of the student's steps, over and above them.
_SHARE_OF_STEPS = 0.2
# The bound is at least this share of the auxiliary answer's norm. Else a student that has come to agree with the
# auxiliary teacher could be told nothing more.
_FLOOR = 0.25


def hint_asks(about: PrivateDescription, share: float, cost: int, pool: int) -> list[Ask]:
    """As many rows as leave the noise, of sd 2B/(Kμ), at about twice the signal."""
    if not share or not pool:
        return []
    cost = int(share * cost)
    useful = (about.teachers * mu_within(cost)) ** 2 / math.prod(about.hint_shape)
    return asks(about, "hints", cost, pool if about.training_mu else min(pool, max(_ROUNDS, round(useful))), _ROUNDS)


def adaptive_bound(own: torch.Tensor, auxiliary: torch.Tensor) -> float:
    """How far the student is from the auxiliary teacher on a batch: a free guess at how far it is from the teachers."""
    return max(float((own - auxiliary).norm()), _FLOOR * float(auxiliary.norm()), RADIUS_RANGE[0])


def learn_hints(lesson: Lesson, layer: str | None) -> None:
    """Ask the plan's queries for hints, about random rows. The adapter is thrown away afterwards."""
    x, answers, shape = lesson.public.x, lesson.answers, lesson.about.hint_shape
    planned = [ask for ask in answers.plan if ask.kind == "hints"]
    if not planned:
        return
    assert lesson.auxiliary is not None
    if [list(output.shape[1:]) for output in lesson.auxiliary(x[:1])[1:]] != [list(shape)]:
        raise BadFile(f"the auxiliary teacher gives no hints of shape {list(shape)}; it belongs to other teachers")
    tapped = Tapped(lesson.student, layer or middle_layer(lesson.student), alone=True)
    guided = nn.Sequential(tapped, _adapter(tuple(outputs(tapped, x[:1]).shape[1:]), shape))
    order = torch.randperm(len(x))[: sum(ask.rows for ask in planned)].split([ask.rows for ask in planned])
    asked, hints = [], []
    for chosen in order:
        lesson.asking()
        own = outputs(guided, x[chosen])
        rows, answer = answers.next(x, chosen, own, adaptive_bound(own, lesson.auxiliary(x[chosen])[1]))
        asked.append(rows)
        hints.append(answer.values)
        steps = math.ceil(_SHARE_OF_STEPS * lesson.steps / len(planned))
        # A map of hints is tied to places in the image, which a distortion would move.
        images = lesson.images if len(shape) == 1 else None
        fit(guided, x[torch.cat(asked)], torch.cat(hints), steps, rate=lesson.rate / 5, images=images, loss=F.mse_loss)


def _adapter(own: tuple[int, ...], wanted: tuple[int, ...]) -> nn.Module:
    """A 1×1 convolution between two maps, and otherwise a dense layer."""
    if len(own) == len(wanted) == 3:
        return nn.Sequential(nn.Conv2d(own[0], wanted[0], 1), nn.AdaptiveAvgPool2d((wanted[1], wanted[2])))
    pooled, values = (nn.AdaptiveAvgPool2d(4), 16 * own[0]) if len(own) == 3 else (nn.Identity(), math.prod(own))
    return nn.Sequential(pooled, nn.Flatten(), nn.Linear(values, math.prod(wanted)), nn.Unflatten(1, wanted))
