"""Scoring a model on data."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch

from ..core.description import Description
from ..core.query import Query
from ..protos.errors import BudgetExhausted, InvalidArgument
from .data import Batch, Data, DataOptions, Rows, as_rows
from .model import RemoteModel

_STATISTICS_ROWS = 256
_BATCH_BYTES = 16 << 20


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
    progress: Callable[[int, int], None] | None = None,
) -> Score:
    """Mean loss and accuracy, for one evaluation a row. `progress` is told the rows done and their total."""
    rows = labelled_rows(data, model.description, options)
    require_budget(model, len(rows) * model.description.label_draws, "scoring")
    with_losses = "losses" in model.description.queries or bool(loss) or not model.description.classes
    return score(model, rows, torch.arange(len(rows)), loss if with_losses else None, progress)


def labels(model: RemoteModel, data: Data, options: DataOptions) -> torch.Tensor:
    """The model's label for each row of some data."""
    rows = as_rows(data, model.description, options.without_labels())
    require_budget(model, len(rows) * model.description.label_draws, "predicting")
    found = torch.zeros(len(rows), dtype=torch.int64)
    for places, batch in batches(rows, torch.arange(len(rows)), model.description):
        found[places] = model.predict(batch.inputs)
    return found


def require_budget(model: RemoteModel, evaluations: int, job: str) -> None:
    """So that nothing is spent on a job that cannot be finished."""
    if (remaining := model.remaining) is not None and remaining < evaluations:
        raise BudgetExhausted(f"{job} costs {evaluations:,} evaluations; {remaining:,} are left")


def score(
    model: RemoteModel,
    rows: Rows,
    indices: torch.Tensor,
    loss: str | None,
    progress: Callable[[int, int], None] | None = None,
) -> Score:
    """With None for `loss`, only labels are asked for."""
    losses, right, done = torch.zeros(len(indices), dtype=torch.float64), [], 0
    classifies = model.description.classes > 0 and "labels" in model.description.queries
    for places, (inputs, targets) in batches(rows, indices, model.description):
        answer = model.ask(
            Query(inputs, targets, loss or "", want_losses=loss is not None, want_labels=classifies or loss is None)
        )
        assert targets is not None
        losses[places] = math.nan if answer.losses is None else answer.losses
        if answer.labels is not None and (wanted := labels_of(targets, model.description.classes)) is not None:
            right.append(answer.labels == wanted)
        done += len(places)
        if progress:
            progress(done, len(indices))
    accuracy = float(torch.cat(right).double().mean()) if right else None
    return Score(float(losses.mean()), accuracy, len(indices), losses)


def batches(rows: Rows, indices: torch.Tensor, model: Description) -> Iterator[tuple[torch.Tensor, Batch]]:
    """Batches of about one size, each with its places in `indices`.

    Where rows affect one another they are shuffled, the same way every time: data is often sorted by class, and the
    statistics of one class are not those that the model knows.
    """
    if model.independent_rows:
        row_bytes = sum(x.nbytes for x in rows.take(indices[:1]).inputs.values())
        places, size = torch.arange(len(indices)), max(1, _BATCH_BYTES // row_bytes)
    else:
        places = torch.from_numpy(np.random.default_rng(0).permutation(len(indices)))
        size = min(_STATISTICS_ROWS, model.limits.rows)
    for some in places.tensor_split(math.ceil(len(indices) / size)):
        yield some, rows.take(indices[some])


def labelled_rows(data: Data, model: Description, options: DataOptions | None) -> Rows:
    rows = as_rows(data, model, options or DataOptions())
    if not rows.labelled:
        raise InvalidArgument(f"{rows.source} has no targets to take a loss against; set the option label (--label)")
    return rows


def labels_of(targets: torch.Tensor, classes: int) -> torch.Tensor | None:
    """The labels that targets stand for: themselves, or the likeliest class of a distribution."""
    if targets.numel() == len(targets):
        return targets.flatten().float().round().long()
    one_each = targets.shape[1:] == (classes,) and bool(((targets.sum(1) - 1).abs() < 0.01).all())
    return targets.argmax(1) if one_each else None
