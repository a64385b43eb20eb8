"""Starting a run, or taking one up from its checkpoint."""

import math
from collections.abc import Callable

from ...core.checkpoint import Checkpoint
from ...core.storage import PathLike
from ...protos.errors import InvalidArgument
from ..model import RemoteModel
from .result import Trained
from .run import Run
from .split import Split

Start = Callable[[int | None, int | None], Run]


def checked_start(model: RemoteModel, budget: int | None, seed: int) -> tuple[int | None, int]:
    """The budget and the seed as integers, for a model that a plugin can be made for."""
    model.require_clear()
    if not 0 <= seed < 1 << 64 or (budget is not None and not 1 <= budget < math.inf):
        raise InvalidArgument("the budget must be at least 1, and the seed from 0 to 2**64 - 1")
    if not model.is_plain_or_plugged:
        raise InvalidArgument("training starts from a model or from `model.using(plugin)`, not from another view")
    return budget and int(budget), int(seed)  # as in budget=2e6


def identity(model: RemoteModel, method: str, setting: str, seed: int, split: Split) -> dict[str, str]:
    """What every run shares with its checkpoint."""
    return {
        "model": model.description.version,
        "method": method,
        "setting of its method": setting,
        "seed": str(seed),
        "data set": split.fingerprint,
        "number of held-out rows": str(len(split.held)),
        "starting plugin": model.plugin_digest,
    }


def started(
    start: Start, model: RemoteModel, budget: int | None, checkpoint: PathLike | None, resume: Trained | bool
) -> Run:
    """`start` takes a run's first budget, which fixes its batches and probes, and the one that it now has."""
    if (saved := saved_run(checkpoint, resume)) is not None:
        run = start(saved.fields["first_budget"], budget or saved.fields["budget"])
        # A run that failed before it had scored anything, as on a mistyped option, leaves nothing worth a refusal.
        if saved.fields["history"] or saved.fields["identity"] == run.identity:
            run.restore(saved)
            return run
    run = start(budget, budget)
    if budget is None and (left := model.remaining) is not None and left < run.plan.evaluations:
        run = start(max(1, left), left)
    return run


def saved_run(checkpoint: PathLike | None, resume: Trained | bool) -> Checkpoint | None:
    return resume.checkpoint if isinstance(resume, Trained) else Checkpoint.at(checkpoint if resume else None)
