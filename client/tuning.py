"""`tune`: from a model, data and a budget to a plugin."""

import hashlib
from collections.abc import Callable

from ..core.storage import PathLike
from .data import Data, DataOptions
from .methods import Method, choose_method
from .model import RemoteModel
from .scoring import labelled_rows, score
from .training import Judge, Progress, Run, Setting, Trained
from .training.resuming import checked_start, identity, started
from .training.split import Split


def tune(
    model: RemoteModel,
    data: Data,
    *,
    budget: int | None = None,
    method: str | Method = "auto",
    loss: str = "",
    held_out: Data | int | None = None,
    seed: int = 0,
    options: DataOptions | None = None,
    checkpoint: PathLike | None = None,
    resume: Trained | bool = True,
    progress: Callable[[Progress], None] | None = None,
) -> Trained:
    """Lower the model's loss on `data`, spending at most `budget` evaluations, scoring included.

    Without a budget, the method spends its usual amount, or what the oracle has left if that is less. `held_out` is
    the data that picks the result, or how many rows of `data` to keep back for that.

    On Ctrl-C, when the oracle's budget ends or when it is lost, the best plugin so far is returned, with a `status`
    that says so. To go on, call again with the same arguments: with the same `checkpoint` file, or with the result as
    `resume`. A larger budget then extends the run. `resume=False` starts afresh, and replaces the checkpoint.
    """
    budget, seed = checked_start(model, budget, seed)
    description = model.description
    name, chosen = choose_method(method, description)
    rows = labelled_rows(data, description, options)
    held = held_out if held_out is None or isinstance(held_out, int) else labelled_rows(held_out, description, options)
    loss = loss or description.losses[0]

    def start(first_budget: int | None, budget: int | None) -> Run:
        split = Split(rows, held, first_budget, seed)
        setting = Setting(model, loss, first_budget, len(split.training), lambda count: split.batch(0, count), seed)
        judge = Judge(lambda view: score(view, split.held_rows, split.held, loss), len(split.held))
        own = {
            "loss": loss,
            "set of tunable tensors": hashlib.sha256(repr(list(description.tunable)).encode()).hexdigest(),
        }
        known = identity(model, name, repr(chosen), seed, split) | own
        return Run(model, chosen.learner(setting), split, judge, budget, known)

    return started(start, model, budget, checkpoint, resume).train(progress, checkpoint)
