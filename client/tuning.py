"""`tune`: from a model, data and a budget to a plugin."""

import hashlib
import math
from collections.abc import Callable
from pathlib import Path

from ..core.storage import PathLike
from ..protos.errors import InvalidArgument
from .data import Data, DataOptions
from .methods import Method, choose_method
from .model import RemoteModel
from .scoring import labelled_rows
from .training import Progress, Run, Setting, Trained
from .training.checkpoint import Checkpoint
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
    if not 0 <= seed < 1 << 64 or (budget is not None and not 1 <= budget < math.inf):
        raise InvalidArgument("the budget must be at least 1, and the seed from 0 to 2**64 - 1")
    budget, seed = budget and int(budget), int(seed)  # as in budget=2e6
    if model.offset.sizes or len(model.fronts) != len(model.plugin.front_ends if model.plugin else ()):
        raise InvalidArgument("tune starts from a model or from `model.using(plugin)`, not from another view")
    description = model.description
    name, chosen = choose_method(method, description)
    rows = labelled_rows(data, description, options)
    held = held_out if held_out is None or isinstance(held_out, int) else labelled_rows(held_out, description, options)
    saved = resume.checkpoint if isinstance(resume, Trained) else None
    if resume is True and checkpoint is not None and Path(checkpoint).exists():
        saved = Checkpoint.load(checkpoint)
    loss = loss or description.losses[0]

    def start(first_budget: int | None, budget: int | None) -> Run:
        """The first budget of a run fixes its batches and probes; a later one only changes how many steps it takes."""
        split = Split(rows, held, first_budget, seed)
        setting = Setting(model, loss, first_budget, len(split.training), lambda count: split.batch(0, count), seed)
        fronts = [front.onnx for front in model.plugin.front_ends] if model.plugin else []
        identity = {
            "model": description.version,
            "method": name,
            "setting of its method": repr(chosen),
            "loss": loss,
            "seed": str(seed),
            "set of tunable tensors": hashlib.sha256(repr(list(description.tunable)).encode()).hexdigest(),
            "data set": split.fingerprint,
            "number of held-out rows": str(len(split.held)),
            "starting plugin": hashlib.sha256(b"".join([model.offset.digest, *fronts])).hexdigest(),
        }
        return Run(model, chosen.learner(setting), split, loss, budget, identity)

    if saved is not None:
        run = start(saved.fields["first_budget"], budget or saved.fields["budget"])
        run.restore(saved)
    else:
        run = start(budget, budget)
        if budget is None and (left := model.remaining) is not None and left < run.plan.evaluations:
            run = start(max(1, left), left)
    return run.train(progress, checkpoint)
