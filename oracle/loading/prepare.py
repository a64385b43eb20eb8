"""The passes, in order."""

import hashlib
import math
from dataclasses import dataclass, replace

import onnx_ir as ir

from ...core.export import settle_casts
from ...core.losses import Head
from ...core.trial import Trial
from ...protos.errors import BadModel
from ..settings import ModelSettings
from . import batch_statistics
from .free_batch import free_batch
from .graph import name_of
from .labels import Labels, class_labels, labels_note
from .output import choose_output, doubt_about, find_head
from .preprocess import preprocess
from .read import read
from .survey import Survey, survey
from .trial import find_trial
from .widen import widen


@dataclass(frozen=True)
class Prepared:
    """`runtime` is `model` as ONNX Runtime gets it, and what `survey` describes. `notes` list the rewrites."""

    model: ir.Model
    runtime: ir.Model
    version: str
    head: Head
    trial: Trial
    survey: Survey
    notes: tuple[str, ...]


def prepare(settings: ModelSettings) -> Prepared:
    model, digest = read(settings.file)
    notes = []
    labels = class_labels(model.graph)
    choose_output(model, settings.output)
    # Recorded shapes may hold the batch size of the export, and are often stale.
    for node in model.graph.all_nodes():
        for value in node.outputs:
            value.shape = None
    if widen(model):
        notes.append("its 16-bit floats are computed in float32")
    settle_casts(model.graph)
    trial, session = find_trial(model, settings.input_shapes)
    rows, version = trial.fixed_rows, _version(digest, settings)
    freed = free_batch(model, trial, session) if rows else None
    del session
    fixed = f"the file takes batches of {rows} only"
    if freed is not None:
        how = [*notes, f"{fixed}; a checked rewrite frees it"]
        prepared = _finished(freed, replace(trial, fixed_rows=None), labels, settings, version, how)
        # A saturated output can hide that the rewrite mixes rows, which the survey of every value shows.
        if prepared.survey.independent_rows:
            return prepared
    if rows:
        notes.append(f"{fixed}; it is run {rows} at a time")
    return _finished(model, trial, labels, settings, version, notes)


def _finished(
    model: ir.Model, trial: Trial, labels: Labels, settings: ModelSettings, version: str, notes: list[str]
) -> Prepared:
    model, head = find_head(model, trial, settings)
    if note := labels_note(labels, math.prod(head.shape), settings.classes):
        notes.append(note)
    if settings.output_kind is None and (doubt := doubt_about(head, model, trial)):
        notes.append(doubt)
    if settings.preprocesses:
        preprocess(model, trial.inputs, settings)

    runtime, facts = model, survey(model, trial)
    if batch_statistics.batch_norms(model.graph):
        runtime = model.clone()
        batch_statistics.expand(runtime, facts)
        facts = survey(runtime, trial)
        notes.append("batch norm uses each query's own statistics")
    if name_of(model.graph.outputs[0]) not in facts.by_row:
        raise BadModel("the model's output does not depend on its input row by row")
    return Prepared(model, runtime, version, head, trial, facts, tuple(notes))


def _version(digest: str, settings: ModelSettings) -> str:
    """The file's digest, and that of any settings that change the model's answers."""
    meaning = settings.model_dump_json(
        include={"scale", "mean", "std", "output", "output_kind", "classes", "aliases"}, exclude_defaults=True
    )
    return digest if meaning == "{}" else f"{digest}-{hashlib.sha256(meaning.encode()).hexdigest()[:8]}"
