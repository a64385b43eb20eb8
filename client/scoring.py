"""Scoring a model on data."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field

import torch

from ..core.checkpoint import Checkpoint, require_same
from ..core.description import Description
from ..core.journal import Journal
from ..core.progress import Reporter, Watcher
from ..core.query import Query
from ..core.storage import PathLike, locked
from ..core.validation import checked
from ..protos.errors import BudgetExhausted
from .backends.paying import Tag
from .data import Batch, Data, DataOptions, Rows, as_rows, batches, labelled_rows
from .data.batching import Placed
from .model import RemoteModel
from .pinning import Pin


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
    checkpoint: PathLike | None = None,
    resume: bool = True,
    progress: Watcher | None = None,
) -> Score:
    """Mean loss and accuracy, for one evaluation a row.

    With a `checkpoint`, a run that was stopped goes on from the answers that it has, unless `resume` is false.
    """
    rows, about = labelled_rows(data, model.description, options), model.description
    asked = loss if "losses" in about.queries or loss or not about.classes else None
    with _paying(model, rows, asked, "scoring", checkpoint, resume, progress) as (view, placed):
        return score(view, placed, len(rows), asked)


def labels(
    model: RemoteModel,
    data: Data,
    options: DataOptions,
    progress: Watcher | None = None,
    checkpoint: PathLike | None = None,
    resume: bool = True,
) -> torch.Tensor:
    """The model's label for each row of some data. It resumes as `evaluate` does."""
    rows = as_rows(data, model.description, options.without_labels())
    found = torch.zeros(len(rows), dtype=torch.int64)
    with _paying(model, rows, None, "predicting", checkpoint, resume, progress) as (view, placed):
        for places, batch in placed:
            found[places] = view.predict(batch.inputs)
    return found


def require_budget(model: RemoteModel, evaluations: int, job: str) -> None:
    """So that nothing is spent on a job that cannot be finished."""
    if (remaining := model.remaining) is not None and remaining < evaluations:
        raise BudgetExhausted(f"{job} costs {evaluations:,} evaluations; {remaining:,} are left")


def score(model: RemoteModel, placed: Placed, rows: int, loss: str | None) -> Score:
    """Of so many `rows`, which come in batches. With None for `loss`, only labels are asked for."""
    losses, right = torch.zeros(rows, dtype=torch.float64), []
    for places, batch in placed:
        answer, targets = model.ask(_query(model.description, batch, loss)), batch.targets
        assert targets is not None
        losses[places] = math.nan if answer.losses is None else answer.losses
        if answer.labels is not None and (wanted := labels_of(targets, model.description.classes)) is not None:
            right.append(answer.labels == wanted)
    accuracy = float(torch.cat(right).double().mean()) if right else None
    return Score(float(losses.mean()), accuracy, rows, losses)


def _query(model: Description, batch: Batch, loss: str | None) -> Query:
    classifies = model.classes > 0 and "labels" in model.queries
    return Query(*batch, loss or "", want_losses=loss is not None, want_labels=classifies or loss is None)


@contextlib.contextmanager
def _paying(
    model: RemoteModel,
    rows: Rows,
    loss: str | None,
    job: str,
    checkpoint: PathLike | None,
    resume: bool,
    progress: Watcher | None,
) -> Iterator[tuple[RemoteModel, Placed]]:
    """Give a view that pays once for each of the batches. The checkpoint is no more than the journal of its answers."""
    about, report = model.description, Reporter(progress)
    quote = len(rows) * about.label_draws

    def placed(seed: int | None, paid: int = 0) -> Placed:
        done, resumed = 0, f", of which {paid:,} are paid for already" if paid else ""
        report(job, 0, len(rows), quote=quote, note=f"{job} {len(rows):,} rows takes {quote:,} evaluations{resumed}")
        for places, batch in batches(rows, torch.arange(len(rows)), about, seed):
            yield places, batch
            report(job, done := done + len(places), len(rows), evaluations=done * about.label_draws)

    if checkpoint is None:
        require_budget(model, quote, job)
        yield model, placed(None)
        return
    model.require_clear()
    # A job that would be refused leaves no checkpoint.
    first = checked(_query(about, rows.take(torch.tensor([0]), 0), loss), about)
    identity = {
        "version": about.version,
        "plugin": model.plugin_digest,
        "data set": rows.fingerprint,
        "job": job,
        "smoothing": about.smoothing and asdict(about.smoothing),
        "loss": None if loss is None else [first.loss, about.loss_versions.get(first.loss)],
    }
    pin = Pin(model, len(rows), lambda places: rows.take(places, 0).inputs)
    with locked(checkpoint):
        if saved := Checkpoint.at(checkpoint if resume else None, "scores"):
            require_same(saved.fields, identity)
        else:
            # Only at the start: a request that was under way at a stop may have been paid for, and is free again.
            require_budget(model, quote + pin.evaluations, job)
        journal = (saved and saved.journal) or Journal()
        with pin.saving(checkpoint, saved, lambda: Checkpoint({}, identity, "scores", journal.copy()), journal):
            yield model.tagged(Tag(journal.name, journal)), placed(0, journal.evaluations)


def labels_of(targets: torch.Tensor, classes: int) -> torch.Tensor | None:
    """The labels that targets stand for: themselves, or the likeliest class of a distribution."""
    if targets.numel() == len(targets):
        return targets.flatten().float().round().long()
    one_each = targets.shape[1:] == (classes,) and bool(((targets.sum(1) - 1).abs() < 0.01).all())
    return targets.argmax(1) if one_each else None
