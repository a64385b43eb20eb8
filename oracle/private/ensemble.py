"""Loading teachers, and running them so that nothing but an answer's values depends on them.

Only the public trunk runs on a GPU, and its failure refuses a query before the charge. Teachers run on the CPU. On a
GPU one of them could end the device for all: to hide that would sell pure noise, and to show it would tell of a shard.
"""

import contextlib
import math
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from scipy.special import softmax

from ...core.description import Description, Limits
from ...core.devices import to_device
from ...core.losses import Head, class_logits
from ...core.manifest import MARK, File, Manifest, sha256
from ...core.private_query import ON_SIMPLEX, PrivateAnswer, PrivateDescription, PrivateQuery, centre_of
from ...core.runtime import NoCuda
from ...protos.errors import BadModel
from ..hardware import Hardware
from ..ledger import DataSets, Marks
from ..loading.read import read
from ..loading.session import CPU, Session
from ..settings import PrivateSettings
from . import mechanism
from .mechanism import Floats

# A reply is one message under gRPC's usual 4 MiB, and is kept in the ledger.
_LIMITS = Limits(rows=1 << 16, reply_values=1_000_000, probes=0, step_values=0)
_FEW_VALUES, _INPUT_VALUES_AT_ONCE, _FEATURES_AT_ONCE = 1 << 12, 1 << 17, 1 << 21

Batch = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Ensemble:
    """`description` is made of the manifest's public fields and the settings. `turn` lets one query run at a time."""

    description: PrivateDescription
    manifest: Manifest
    folder: Path
    marks: Marks
    trunk: Session | None
    teachers: tuple[Session, ...]
    hardware: Hardware
    notes: tuple[str, ...]
    turn: threading.Lock = field(default_factory=threading.Lock)

    def answer(self, query: PrivateQuery) -> PrivateAnswer:
        """For a checked query. It can fail in the public trunk, but in no teacher."""
        about, centre = self.description, centre_of(query, self.description).numpy()
        answers = self.unprotected(query.inputs, query.kind)
        if about.training_mu:
            (alone,) = answers
            values, sd = np.where(np.isfinite(alone).all(1, keepdims=True), alone, centre), 0.0
        else:
            grid = mechanism.Grid(centre, query.radius or math.inf, query.kind in ON_SIMPLEX)
            values, sd = mechanism.release(answers, len(self.teachers), grid, query.mu)
        return PrivateAnswer(torch.from_numpy(values).float().view(query.rows, *about.row_shape(query.kind)), sd)

    def unprotected(self, inputs: Batch, kind: str) -> Iterator[Floats]:
        """Each teacher's own [rows, values], with NaN where it fails. Only the mechanism and the owner may see them."""
        batches = self._batches(inputs)

        def whole(teacher: Session) -> Floats:
            return np.concatenate([self._guarded(teacher, batch, kind) for batch in batches])

        workers = min(len(self.teachers), torch.get_num_threads())
        # Handing a teacher to another thread takes longer than running it on a few values.
        parallel = workers > 1 and sum(x.numel() for batch in batches for x in batch) > _FEW_VALUES
        with ThreadPoolExecutor(workers, "zoracle-teacher") as threads:
            for start in range(0, len(self.teachers), 4 * workers):
                some = self.teachers[start : start + 4 * workers]
                yield from threads.map(whole, some) if parallel else map(whole, some)

    def _batches(self, inputs: Batch) -> list[list[torch.Tensor]]:
        """What teachers are fed, a part of the rows at a time. A trunk runs here, once for them all."""
        batches = _cut([x.cpu() for x in inputs.values()], _INPUT_VALUES_AT_ONCE)
        if (trunk := self.trunk) is None:
            return batches

        def features(batch: list[torch.Tensor]) -> torch.Tensor:
            there = (to_device(x, self.hardware.device) for x in batch)
            return self.hardware.compute(lambda: trunk.output(dict(zip(inputs, there, strict=True))).cpu())

        return _cut([torch.cat([*map(features, batches)])], _FEATURES_AT_ONCE)

    def _guarded(self, teacher: Session, batch: list[torch.Tensor], kind: str) -> Floats:
        rows, about = len(batch[0]), self.description
        shape = rows, math.prod(about.row_shape(kind))
        # Nothing is logged or counted: that a teacher fails on an input is a fact about its shard.
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            names = teacher.inputs if self.trunk else [spec.name for spec in about.model.inputs]
            output = teacher(dict(zip(names, batch, strict=False)))[teacher.outputs[kind == "hints"]].float()
            if kind != "hints":
                head = Head(self.manifest.output_kind, self.manifest.output_kind, output.shape[1:])
                output = class_logits(head.scores(output))
            return _as_kind(output.numpy().astype(np.float64).reshape(shape), kind)
        return np.full(shape, np.nan)


def load(name: str, settings: PrivateSettings, data_sets: DataSets) -> Ensemble:
    manifest, folder = Manifest.read(settings.manifest), settings.manifest.parent
    # The answers of a teacher that DP-SGD trained spend nothing, so its folder may be read-only.
    marks = Marks(manifest.data_set, None if manifest.protection == "dp-sgd" else settings.marks or folder, (folder,))
    data_set = data_sets.verified(marks)
    training_mu = 0.0
    if manifest.protection == "dp-sgd":
        training_mu = data_sets.training_mu(data_set.id, manifest.version)
        if not training_mu or len(manifest.teachers) > 1:
            raise BadModel(f"the ledger holds no charge for training the teacher of {settings.manifest}")
    if len({file.path for file in manifest.teachers}) < len(manifest.teachers):
        raise BadModel(f"{settings.manifest} lists a teacher twice, which would count its subjects twice")
    kinds = tuple(kind for kind in dict.fromkeys(settings.answers) if kind != "hints" or manifest.hint_shape)
    if not kinds:
        raise BadModel("answers offers only hints, and the teachers have none")

    # Teachers run side by side, since a pool of threads for each would be thousands.
    threads = 1 if manifest.teachers[1:] else None
    teachers = tuple(_session(folder, file, CPU, threads, data_set.id) for file in manifest.teachers)
    trunk, hardware, notes = _trunk(folder, manifest.trunk, settings.device)
    classes = len(manifest.class_names)
    model = Description(name, manifest.version, manifest.inputs, (classes,), classes, ("cross_entropy",))
    limits = replace(_LIMITS, **settings.limits.model_dump(exclude_none=True))
    model = replace(model, repeatable=bool(training_mu), device=str(hardware.device), limits=limits, queries=kinds)
    public = data_set.id, data_set.delta, len(teachers), manifest.class_names, manifest.hint_shape, training_mu
    return Ensemble(PrivateDescription(model, *public), manifest, folder, marks, trunk, teachers, hardware, notes)


def _trunk(folder: Path, file: File | None, asked: str) -> tuple[Session | None, Hardware, tuple[str, ...]]:
    """The trunk, where it runs, and the cause if that is not where it was meant to."""
    cpu = Hardware.choose("cpu", None)
    if file is None:
        unused = f"device {asked} is not used: teachers run on the CPU, and these have no trunk"
        return None, cpu, () if asked in ("auto", "cpu") else (unused,)
    hardware = Hardware.choose(asked, None)
    try:
        return _session(folder, file, hardware.device, None, None), hardware, hardware.notes
    except NoCuda as error:
        if asked != "auto":
            raise BadModel(f"device {asked} was asked for, but {error}") from None
        return _session(folder, file, CPU, None, None), cpu, (f"the trunk runs on the CPU, because {error}",)


def _session(folder: Path, file: File, device: torch.device, threads: int | None, mark: str | None) -> Session:
    if sha256(path := folder / file.path) != file.sha256:
        raise BadModel(f"{path} is not the file that its manifest lists; make the teachers again")
    model, _ = read(path)
    if model.metadata_props.get(MARK) != mark:
        raise BadModel(f"{path} belongs to another data set than its manifest names")
    try:
        return Session(model, device=device, threads=threads)
    except NoCuda:
        raise
    except Exception as error:
        raise BadModel(f"ONNX Runtime refuses {path}: {error}") from None


def _as_kind(values: Floats, kind: str) -> Floats:
    if kind not in ON_SIMPLEX:
        return values
    # A logit of −∞ only rules a class out.
    broken = ~np.isfinite(values.max(1, keepdims=True))
    shares = softmax(values, 1) if kind == "probabilities" else np.arange(values.shape[1]) == values.argmax(1)[:, None]
    return np.where(broken, np.nan, shares)


def _cut(tensors: list[torch.Tensor], values: int) -> list[list[torch.Tensor]]:
    rows = max(1, values // sum(x[0].numel() for x in tensors))
    return [list(parts) for parts in zip(*(x.split(rows) for x in tensors), strict=True)]
