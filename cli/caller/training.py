"""What the commands that train a plugin share: the files that they write, and how they end."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from .. import output
from ..failures import INTERRUPTED

if TYPE_CHECKING:
    from ...client import Trained


def beside(out: Path, ending: str) -> Path:
    return Path(f"{out}.{ending}")


@contextlib.contextmanager
def prepared(out: Path, force: bool, inputs: Iterable[str | Path | None], *more: Path) -> Iterator[Path]:
    """Give the checkpoint of a run that may write `out`, its learning curve and `more`, and keep others off them."""
    from ...core.journal import journal_path
    from ...core.storage import locked

    checkpoint, inputs = beside(out, "checkpoint"), list(inputs)
    for path in (out, beside(out, "csv"), beside(out, "png"), *more):
        output.require_writable(path, force or checkpoint.exists(), inputs)
    for path in (checkpoint, journal_path(checkpoint)):
        output.require_writable(path, True, inputs)
    warnings.filterwarnings("ignore", "training stopped early")  # `finish` says so
    with locked(out):
        yield checkpoint


def finish(trained: "Trained", out: Path, force: bool, as_json: bool, more: Mapping[str, Any] = {}) -> None:
    if out.exists() and not force:
        output.say(f"this run went on from its checkpoint, so it replaces {out} and the curve beside it")
    trained.plugin.save(out)
    trained.write_csv(table := beside(out, "csv"))
    trained.plot().savefig(beside(out, "png"))
    output.result(_summary(trained) | {**more, "plugin": str(out), "curve": str(table)}, as_json)
    if trained.status != "finished":
        advice = "start afresh with another --method" if trained.status == "diverged" else output.to_go_on(force)
        reason = f" ({trained.reason})" if trained.reason else ""
        output.say(f"{trained.status}{reason}; the best so far is kept: {advice}")
        raise typer.Exit(INTERRUPTED if trained.status == "interrupted" else 1)
    if trained.best == trained.before:
        output.say("nothing did surely better on the held-out rows, so the plugin changes nothing")


def _summary(trained: "Trained") -> dict[str, Any]:
    """Scores are on the held-out rows."""
    before, best = trained.before, trained.best
    return {
        "status": trained.status,
        "method": trained.plan.method,
        "before": before and before.held_out_accuracy,
        "after": best and best.held_out_accuracy,
        "loss_before": before and before.held_out_loss,
        "loss_after": best and best.held_out_loss,
        "steps": max(0, len(trained.history) - 1),
        "evaluations": trained.evaluations,
        "retreats": trained.retreats,
    }
