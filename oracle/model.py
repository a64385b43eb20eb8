"""A model that is ready to answer: its description, and the engines behind it."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch

from ..core.description import Description, Limits, Tunable
from ..core.losses import Loss
from ..core.offset import LEAST_STEP_VALUES, MOST_STEPS
from ..core.runtime import NoCuda
from ..core.smoothable import smoothing
from ..core.trial import agree
from ..protos.errors import BadModel, InvalidArgument
from . import mounting
from .difference.engine import DifferenceEngine
from .difference.program import Unsupported, translate
from .general import GeneralEngine
from .hardware import Hardware
from .loading import tunable
from .loading.prepare import Prepared, prepare
from .loading.session import CPU
from .owner_losses import loss_versions, offered_losses
from .queries.chooser import Chooser
from .queries.offset_cache import OffsetCache
from .queries.pass_cache import PassCache
from .settings import ModelSettings

T = TypeVar("T")

_LEAST_REQUEST_BYTES = 8 << 20


@dataclass(frozen=True)
class Model:
    """Plain losses and labels come from `general`. Probes go where `chooser` sends them, if there is a `difference`.

    `description` is all that any caller may get. It uses aliases, which `real_names` turns into the graph's names.
    """

    description: Description
    prepared: Prepared
    losses: Mapping[str, Loss]
    general: GeneralEngine
    difference: DifferenceEngine | None
    chooser: Chooser
    offsets: OffsetCache
    held: PassCache
    notes: tuple[str, ...]
    real_names: Mapping[str, str]
    mounts: Mapping[str, mounting.Mount]
    deterministic: bool

    @functools.cached_property
    def kept_per_row(self) -> int:
        """By the engine that answers probes."""
        engine = self.difference or self.general
        return engine.hardware.compute_here(lambda: engine.kept_per_row)


def load(name: str, settings: ModelSettings) -> Model:
    """Raises one BadModel with every problem that could be found."""
    problems: list[str] = []

    def attempt(step: Callable[[], T]) -> T | None:
        try:
            return step()
        except BadModel as error:
            problems.extend(error.problems)
            return None

    hardware = attempt(lambda: Hardware.choose(settings.device, settings.memory))
    prepared = attempt(lambda: prepare(settings))
    if prepared is None:
        raise BadModel(*problems)
    graph = prepared.model.graph
    tensors = attempt(lambda: tunable.describe(graph, tunable.matching(graph, settings.tunable), prepared.survey))
    losses = attempt(lambda: offered_losses(prepared.head, settings))
    if settings.share_weights and not settings.tunable:
        problems.append("share_weights shares the tunable tensors, and there are none; set tunable")
    if settings.tunable and "losses" not in settings.queries:
        problems.append('tuning is done by losses; add "losses" to queries, or leave out tunable')
    asked_losses = "queries" in settings.model_fields_set and "losses" in settings.queries
    if settings.smoothing and (asked_losses or settings.tunable or settings.share_outputs):
        problems.append("a smoothed model gives only labels; offer losses, outputs or tuning under another model name")
    if tensors is not None:
        problems += mounting.alias_problems(settings.aliases, tensors)
    inputs = {spec.name for spec in prepared.trial.inputs}
    problems += [
        f"aliases: {alias!r} is the name of an input" for alias in settings.aliases.values() if alias in inputs
    ]
    mounts = None if tensors is None else attempt(lambda: mounting.mounts(prepared, settings))
    if problems or hardware is None or tensors is None or losses is None or mounts is None:
        raise BadModel(*problems)
    # A plugin can be mounted on a model that offers no tuning.
    moved = list(dict.fromkeys([*tensors, *(name for mount in mounts.values() for name in mount.offset)]))

    notes = [*prepared.notes, *hardware.notes]
    try:
        general = GeneralEngine(prepared, moved, hardware, pads=not settings.deterministic)
    except NoCuda as error:
        if settings.device != "auto":
            raise BadModel(f"device {settings.device} was asked for, but {error}") from None
        notes.append(f"plain passes run on the CPU, because {error}")
        general = GeneralEngine(prepared, moved, Hardware.choose(str(CPU), settings.memory))
    difference = None
    if settings.path != "general" and not settings.smoothing:
        try:
            difference = hardware.compute(lambda: _difference_engine(prepared, moved, general, hardware, settings))
        except Unsupported as reason:
            if settings.path == "difference":
                raise BadModel(f"the difference path was asked for, but {reason}") from None
            notes.append(f"it takes the general path, because {reason}")

    description = Description(
        name=name,
        version=mounts[""].version,
        inputs=prepared.trial.inputs,
        output_shape=prepared.head.output_shape,
        classes=prepared.head.classes,
        losses=tuple(losses),
        tunable=_aliased(tensors, settings.aliases),
        weights_shared=settings.share_weights,
        independent_rows=prepared.survey.independent_rows,
        repeatable=prepared.survey.repeatable,
        outputs_shared=settings.share_outputs,
        device=str((difference or general).device),
        path="difference" if difference else "general",
        limits=_limits(prepared, tensors, settings),
        queries=settings.queries,
        loss_versions=loss_versions(losses),
    )
    description = _pinned(_smoothed(description, settings))
    probing = (difference or general).hardware
    offsets, held = OffsetCache(description, probing), PassCache(probing.for_passes)
    real_names = mounting.real_names(settings.aliases)
    return Model(
        description=description,
        prepared=prepared,
        losses=losses,
        general=general,
        difference=difference,
        chooser=_chooser(prepared, hardware if difference else None, settings),
        offsets=offsets,
        held=held,
        notes=tuple(notes),
        real_names=real_names,
        mounts=mounts,
        deterministic=settings.deterministic,
    )


def _chooser(prepared: Prepared, hardware: Hardware | None, settings: ModelSettings) -> Chooser:
    """`hardware` is that of the difference path, where there is one."""
    narrow = torch.float32
    if hardware is not None and not settings.deterministic:
        narrow = hardware.fast_dtype if settings.precision == "auto" else getattr(torch, settings.precision)
    fixed = settings.deterministic or settings.path != "auto" or settings.precision != "auto"
    return Chooser(narrow, fixed, tuple(sorted((spec.name, tuple(spec.shape)) for spec in prepared.trial.sized)))


def _smoothed(description: Description, settings: ModelSettings) -> Description:
    if (asked := settings.smoothing) is None:
        return description
    try:
        found = smoothing(description, asked.input, asked.sigma, asked.n, asked.alpha)
    except InvalidArgument as error:
        raise BadModel(f"smoothing: {error}") from None
    return dataclasses.replace(description, smoothing=found, queries=("labels",))


def _pinned(description: Description) -> Description:
    """What is pinned stays out of the version, since a plugin fits the model whatever that is."""
    smoothing = description.smoothing and dataclasses.astuple(description.smoothing)
    terms = json.dumps([smoothing, description.losses[0], description.loss_versions], sort_keys=True)
    return dataclasses.replace(description, pin=hashlib.sha256(terms.encode()).hexdigest()[:16])


def _aliased(tensors: Mapping[str, Tunable], aliases: Mapping[str, str]) -> dict[str, Tunable]:
    shown = [dataclasses.replace(tensor, name=aliases.get(name, name)) for name, tensor in tensors.items()]
    return {tensor.name: tensor for tensor in shown}


def _limits(prepared: Prepared, tensors: Mapping[str, Tunable], settings: ModelSettings) -> Limits:
    # A request is copied on its way in, so one that is large beside the memory would take more than the work.
    request_bytes = min(Limits.request_bytes, max(_LEAST_REQUEST_BYTES, (settings.memory or 1 << 62) // 8))
    # An offset cannot be split, so a request has room for one. Protobuf ends at 2 GiB, and a coarse size tells less.
    offset_bytes = 4 * sum(tensor.size for tensor in tensors.values())
    request_bytes = min(max(request_bytes, 1 << (2 * offset_bytes).bit_length()), (1 << 31) - 1)
    one_step = sum(max(LEAST_STEP_VALUES, tensor.size) for tensor in tensors.values())
    step_values = min(MOST_STEPS << one_step.bit_length(), Limits.step_values)
    limits = Limits(request_bytes=request_bytes, step_values=step_values)
    limits = dataclasses.replace(limits, **settings.limits.model_dump(exclude_none=True))
    fixed = None if prepared.survey.independent_rows else prepared.trial.fixed_rows
    return dataclasses.replace(limits, rows=fixed) if fixed else limits


def _difference_engine(
    prepared: Prepared, names: list[str], general: GeneralEngine, hardware: Hardware, settings: ModelSettings
) -> DifferenceEngine:
    """The graph in torch, provided that it gives what ONNX Runtime gives."""
    if not prepared.survey.repeatable:
        raise Unsupported("its answers are random")
    batch = prepared.trial.batch(seed=2)
    expected = general.run({name: x.to(general.device) for name, x in batch.items()}, {}).output.cpu()
    batch = {name: x.to(hardware.device) for name, x in batch.items()}
    # A kernel that arrives in the middle of a job rounds in its own way.
    compile = "never" if settings.deterministic and settings.compile == "auto" else settings.compile
    try:
        program = translate(prepared.model, names, prepared.survey, hardware.device)
        engine = DifferenceEngine(program, batch, hardware, compile)
    except Unsupported:
        raise
    except Exception as error:
        raise Unsupported(f"torch cannot run it: {type(error).__name__}: {error}") from error
    if not agree(engine.trial_output.cpu(), expected, 1e-3):
        raise Unsupported("torch and ONNX Runtime disagree about its output")
    return engine
