"""A model that is ready to answer: its description, and the engines behind it."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch

from ..core.description import Description
from ..core.losses import Loss
from ..core.trial import agree
from ..protos.errors import BadModel
from .difference import DifferenceEngine, Unsupported
from .difference.program import translate
from .general import GeneralEngine
from .hardware import Hardware
from .loading import tunable
from .loading.prepare import Prepared, prepare
from .loading.session import CPU, NoCuda
from .offsets import OffsetCache
from .owner_losses import offered_losses
from .settings import ModelSettings

T = TypeVar("T")


@dataclass(frozen=True)
class Model:
    """Plain losses and labels come from `general`; probes go to `difference` where there is one."""

    description: Description
    prepared: Prepared
    losses: Mapping[str, Loss]
    general: GeneralEngine
    difference: DifferenceEngine | None
    offsets: OffsetCache
    notes: tuple[str, ...]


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
    if problems or hardware is None or tensors is None or losses is None:
        raise BadModel(*problems)

    notes = list(prepared.notes)
    try:
        general = GeneralEngine(prepared, tensors, hardware)
    except NoCuda as error:
        if settings.device != "auto":
            raise BadModel(f"device {settings.device} was asked for, but {error}") from None
        notes.append(f"ONNX Runtime runs on the CPU: {error}")
        general = GeneralEngine(prepared, tensors, Hardware.choose(str(CPU), settings.memory))
    difference = None
    if settings.path != "general":
        try:
            difference = hardware.compute(
                lambda: _difference_engine(prepared, list(tensors), general, hardware, settings)
            )
        except Unsupported as reason:
            if settings.path == "difference":
                raise BadModel(f"the difference path was asked for, but {reason}") from None
            notes.append(f"it takes the general path, because {reason}")

    description = Description(
        name=name,
        version=prepared.version,
        inputs=prepared.trial.inputs,
        output_shape=prepared.head.output_shape,
        classes=prepared.head.classes,
        losses=tuple(losses),
        tunable=tensors,
        weights_shared=settings.share_weights,
        independent_rows=prepared.survey.independent_rows,
        repeatable=prepared.survey.repeatable,
        outputs_shared=settings.share_outputs,
        device=str((difference or general).device),
        path="difference" if difference else "general",
    )
    if prepared.trial.fixed_rows and not description.independent_rows:
        limits = dataclasses.replace(description.limits, rows=prepared.trial.fixed_rows)
        description = dataclasses.replace(description, limits=limits)
    return Model(
        description,
        prepared,
        losses,
        general,
        difference,
        OffsetCache(description, (difference or general).hardware),
        tuple(notes),
    )


def _difference_engine(
    prepared: Prepared, names: list[str], general: GeneralEngine, hardware: Hardware, settings: ModelSettings
) -> DifferenceEngine:
    """The graph in torch, provided that it gives what ONNX Runtime gives."""
    if not prepared.survey.repeatable:
        raise Unsupported("its answers are random")
    batch = prepared.trial.batch(seed=2)
    expected = general.run({name: x.to(general.device) for name, x in batch.items()}, {}).output.cpu()
    batch = {name: x.to(hardware.device) for name, x in batch.items()}
    carry: torch.dtype = hardware.fast_dtype if settings.precision == "auto" else getattr(torch, settings.precision)
    try:
        program = translate(prepared.model, names, prepared.survey, hardware.device)
        engine = DifferenceEngine(program, batch, hardware, carry, settings.compile)
        output = engine.run(batch, {}).output.cpu()
    except Unsupported:
        raise
    except Exception as error:
        raise Unsupported(f"torch cannot run it: {type(error).__name__}: {error}") from error
    if not agree(output, expected, 1e-3):
        raise Unsupported("torch and ONNX Runtime disagree about its output")
    return engine
