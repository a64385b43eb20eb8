"""`tune`: from a model, data and a budget to a plugin."""

import functools
import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from types import CodeType, FunctionType

from ..core.autocast import without_autocast
from ..core.progress import Watcher
from ..core.storage import PathLike, locked
from .data import Data, DataOptions, Rows, labelled_rows
from .methods import Method, choose_method
from .model import RemoteModel
from .scoring import score
from .training import Judge, Run, Setting, Trained
from .training.resuming import checked_start, identity, saved_run, started
from .training.split import Split

_ONCE_AUTO = ("sparse-adam", "front-end")


@without_autocast()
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
    progress: Watcher | None = None,
) -> Trained:
    """Lower the model's loss on `data`, spending at most `budget` evaluations, scoring included.

    Without a budget, the method spends its usual amount, or what the oracle has left if that is less. `held_out` is
    the data that picks the result, or how many rows of `data` to keep back for that.

    On Ctrl-C, when the oracle's budget ends or when it is lost, the best plugin so far is returned, with a `status`
    that says so. To go on, call again with the same arguments: with the same `checkpoint` file, or with the result as
    `resume`. A larger budget then extends the run. `resume=False` starts afresh, and replaces the checkpoint.
    """
    budget, seed = checked_start(model, budget, seed)
    with locked(checkpoint):
        if method == "auto" and (saved := saved_run(checkpoint, resume)) is not None and saved.fields["history"]:
            # A run goes on by the method that "auto" stood for when it began.
            method = earlier if (earlier := saved.fields["identity"]["method"]) in _ONCE_AUTO else method
        job = Job.of(model, data, method, loss, held_out, seed, options)
        return started(job.start, model, budget, checkpoint, resume).train(progress, checkpoint)


@dataclass(frozen=True)
class Job:
    """All of a run but its budget. Scoring is `apart` from that in a benchmark."""

    model: RemoteModel
    name: str
    method: Method
    rows: Rows
    held_out: Rows | int | None
    loss: str
    seed: int
    apart: bool = False

    @staticmethod
    def of(
        model: RemoteModel,
        data: Data,
        method: str | Method,
        loss: str,
        held_out: Data | int | None,
        seed: int,
        options: DataOptions | None,
    ) -> "Job":
        about = model.description
        name, chosen = choose_method(method, about)
        rows = labelled_rows(data, about, options)
        held = held_out if held_out is None or isinstance(held_out, int) else labelled_rows(held_out, about, options)
        return Job(model, name, chosen, rows, held, loss or about.losses[0], seed)

    def setting(self, budget: int | None) -> tuple[Setting, Split]:
        split = Split(self.rows, self.held_out, budget, self.seed)
        return Setting(self.model, self.loss, budget, len(split.training), split.batch, self.seed), split

    def start(self, first_budget: int | None, budget: int | None) -> Run:
        setting, split = self.setting(first_budget)
        held, about = len(split.held), self.model.description
        judge = Judge(lambda view: score(view, split.held_batches(about), held, self.loss), held, held, self.apart)
        tensors = hashlib.sha256(repr(list(about.tunable)).encode()).hexdigest()
        known = identity(self.model, self.name, described(self.method), self.seed, split)
        known |= {"loss": self.loss, "set of tunable tensors": tensors}
        known["version of its loss"] = about.loss_versions.get(self.loss, "")
        known["function in its method"] = hashlib.sha256(repr([*_nameless(self.method)]).encode()).hexdigest()
        return Run(self.model, self.method.learner(setting), judge, budget, known)


def described(method: Method) -> str:
    """The same in every process, though the method may hold functions."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(method))


def _nameless(held: object) -> Iterator[object]:
    """Yield what tells apart the lambdas and inner functions that a method holds: their code and their numbers."""
    parts: list[object] = []
    if isinstance(held, FunctionType) and "<" in held.__qualname__:
        captured = [*(held.__defaults__ or ()), *(cell.cell_contents for cell in held.__closure__ or ())]
        yield [value for value in captured if isinstance(value, int | float | str)]
        parts = [held.__code__]
    elif isinstance(held, CodeType):
        # The repr of code holds its address, and that of a set has no fixed order.
        yield held.co_code, held.co_names, [c for c in held.co_consts if not isinstance(c, CodeType | frozenset)]
        parts = [*held.co_consts]
    elif isinstance(held, functools.partial):
        parts = [held.func, *held.args, *held.keywords.values()]
    elif is_dataclass(held) and not isinstance(held, type):
        parts = [getattr(held, field.name) for field in fields(held)]
    for part in parts:
        yield from _nameless(part)
