"""A student beside its teachers, for their owner. The teachers answer without noise, so no figure here is private."""

import math
from dataclasses import dataclass
from pathlib import Path

import onnx
import torch

from ..client import DataOptions
from ..client.data import Data
from ..client.distilling.result import Accuracy
from ..client.local.public import read_public
from ..client.local.runtime import OnnxFile, seconds_a_row
from ..core.storage import PathLike
from ..oracle.private.owner import ensemble_of, plurality
from ..protos.errors import BadFile, InvalidArgument

_ROWS_AT_ONCE, _TIMED_ROWS = 4096, 64


@dataclass(frozen=True)
class Comparison:
    """The teachers' accuracy is that of their plurality. Sizes and speeds are of one teacher with any trunk.

    Speeds are in ONNX Runtime on one thread: `speed_up` for single rows, and `batch_speed_up` for batches of 64.
    """

    student: float | None
    teachers: float | None
    agreement: float
    rows: int
    student_weights: int
    teacher_weights: int
    times_smaller: float
    speed_up: float
    batch_speed_up: float
    student_by_class: dict[str, float | None]
    teachers_by_class: dict[str, float | None]


def compared(
    config: PathLike,
    student: PathLike,
    data: Data,
    *,
    model: str = "",
    options: DataOptions | None = None,
) -> Comparison:
    small, ensemble = OnnxFile(student, threads=1), ensemble_of(config, model)
    about, manifest = ensemble.description, ensemble.manifest
    spec, names = about.model.inputs[0], about.class_names
    scored = read_public(data, spec, names, options or DataOptions())
    if not len(scored := scored[scored.labelled]):
        raise InvalidArgument("the data has no labels to score on")
    if (logits := small(scored.x)[0]).shape != (len(scored), len(names)):
        raise BadFile(f"{student} does not give a logit for each of {len(names)} classes")
    chosen = logits.argmax(1), plurality(ensemble, ({spec.name: x} for x in scored.x.split(_ROWS_AT_ONCE)))
    ours, theirs = (Accuracy.of(labels, scored.y, names) for labels in chosen)

    files = [ensemble.folder / file.path for file in (manifest.trunk, manifest.teachers[0]) if file]
    stages = [OnnxFile(file, threads=1) for file in files]

    def large(x: torch.Tensor) -> None:
        for stage in stages:
            x = stage(x)[0]

    alone, batched = (seconds_a_row(large, x) / seconds_a_row(small, x) for x in (scored.x[:1], scored.x[:_TIMED_ROWS]))
    few, many = _weights(Path(student)), sum(map(_weights, files))
    agreement = float((chosen[0] == chosen[1]).double().mean())
    costs = few, many, many / max(1, few), alone, batched
    return Comparison(ours.overall, theirs.overall, agreement, len(scored), *costs, ours.by_class, theirs.by_class)


def _weights(path: Path) -> int:
    return sum(math.prod(tensor.dims) for tensor in onnx.load(path, load_external_data=False).graph.initializer)
