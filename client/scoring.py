"""Scoring a model on data."""

import math
from dataclasses import dataclass, field

import torch

from ..core.progress import Reporter, Watcher
from ..core.query import Query
from ..protos.errors import BudgetExhausted
from .data import Data, DataOptions, Rows, as_rows, batches, labelled_rows
from .data.batching import Placed
from .model import RemoteModel


@dataclass(frozen=True)
class Score:
    """`accuracy` is a fraction; None where the data or the oracle gives no labels. `loss` is NaN without losses."""

    loss: float
    accuracy: float | None
    rows: int
    losses: torch.Tensor = field(repr=False, compare=False)


def evaluate(
    model: RemoteModel,
    data: Data,
    *,
    loss: str = "",
    options: DataOptions | None = None,
    progress: Watcher | None = None,
) -> Score:
    """Mean loss and accuracy, for one evaluation a row."""
    rows, about = labelled_rows(data, model.description, options), model.description
    with_losses = "losses" in about.queries or bool(loss) or not about.classes
    return score(model, _paid_batches(model, rows, "scoring", progress), len(rows), loss if with_losses else None)


def labels(model: RemoteModel, data: Data, options: DataOptions, progress: Watcher | None = None) -> torch.Tensor:
    """The model's label for each row of some data."""
    rows = as_rows(data, model.description, options.without_labels())
    found = torch.zeros(len(rows), dtype=torch.int64)
    for places, batch in _paid_batches(model, rows, "predicting", progress):
        found[places] = model.predict(batch.inputs)
    return found


def require_budget(model: RemoteModel, evaluations: int, job: str) -> None:
    """So that nothing is spent on a job that cannot be finished."""
    if (remaining := model.remaining) is not None and remaining < evaluations:
        raise BudgetExhausted(f"{job} costs {evaluations:,} evaluations; {remaining:,} are left")


def score(model: RemoteModel, placed: Placed, rows: int, loss: str | None) -> Score:
    """Of so many `rows`, which come in batches. With None for `loss`, only labels are asked for."""
    losses, right = torch.zeros(rows, dtype=torch.float64), []
    classifies = model.description.classes > 0 and "labels" in model.description.queries
    for places, (inputs, targets) in placed:
        answer = model.ask(
            Query(inputs, targets, loss or "", want_losses=loss is not None, want_labels=classifies or loss is None)
        )
        assert targets is not None
        losses[places] = math.nan if answer.losses is None else answer.losses
        if answer.labels is not None and (wanted := labels_of(targets, model.description.classes)) is not None:
            right.append(answer.labels == wanted)
    accuracy = float(torch.cat(right).double().mean()) if right else None
    return Score(float(losses.mean()), accuracy, rows, losses)


def _paid_batches(model: RemoteModel, rows: Rows, job: str, progress: Watcher | None) -> Placed:
    each, done, report = model.description.label_draws, 0, Reporter(progress)
    require_budget(model, quote := len(rows) * each, job)
    report(job, 0, len(rows), quote=quote, note=f"{job} {len(rows):,} rows takes {quote:,} evaluations")
    for places, batch in batches(rows, torch.arange(len(rows)), model.description):
        yield places, batch
        report(job, done := done + len(places), len(rows), evaluations=done * each)


def labels_of(targets: torch.Tensor, classes: int) -> torch.Tensor | None:
    """The labels that targets stand for: themselves, or the likeliest class of a distribution."""
    if targets.numel() == len(targets):
        return targets.flatten().float().round().long()
    one_each = targets.shape[1:] == (classes,) and bool(((targets.sum(1) - 1).abs() < 0.01).all())
    return targets.argmax(1) if one_each else None
