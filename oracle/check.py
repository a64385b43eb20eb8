"""What would be served, by which path, and every problem, without listening."""

from dataclasses import dataclass, field
from typing import Any

from ..core.description import Description
from ..core.storage import PathLike
from ..protos.errors import BadModel
from .model import Model, load
from .server import listening_host
from .settings import read_settings


@dataclass(frozen=True)
class ModelReport:
    """`exposes` says what callers can learn."""

    description: Description
    output_kind: str
    precision: str
    notes: tuple[str, ...]
    exposes: tuple[str, ...]


@dataclass(frozen=True)
class Report:
    models: list[ModelReport] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def check(source: PathLike, **options: Any) -> Report:
    """Load everything that `serve` would, with the same arguments."""
    report = Report()
    try:
        settings = read_settings(source, options)
    except BadModel as error:
        return Report(problems=list(error.problems))
    try:
        listening_host(settings)
    except BadModel as error:
        report.problems.extend(error.problems)
    for name, model_settings in settings.models.items():
        try:
            report.models.append(model_report(load(name, model_settings)))
        except BadModel as error:
            report.problems.extend(f"{name}: {problem}" for problem in error.problems)
    return report


def model_report(model: Model) -> ModelReport:
    description, notes = model.description, list(model.notes)
    if not description.repeatable:
        notes.append("its answers are random, which swamps small differences; export it without dropout or noise")
    elif not description.independent_rows:
        notes.append("a row's answer depends on the rest of its batch, so batches are never split or stacked")
    exposes = ["labels and losses let a caller work out the outputs for its own inputs, and train an imitation"]
    if description.outputs_shared:
        exposes.append("share_outputs gives those outputs directly, at one evaluation a row")
    if description.weights_shared:
        exposes.append("share_weights gives every caller the values of the tunable tensors")
    if description.tunable:
        exposes.append(
            "tunable tensors show their names and shapes, and let a determined caller solve for their values "
            "and those of frozen neighbours"
        )
    narrow = str(model.difference.precision.narrow).removeprefix("torch.") if model.difference else "float32"
    return ModelReport(description, model.prepared.head.declared, narrow, tuple(notes), tuple(exposes))
