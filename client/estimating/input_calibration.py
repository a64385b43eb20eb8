"""Finding how large the probes of an input should be, and keeping that in a checkpoint."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from ...core.description import Description
from ...core.probes import InputBasis, InputCoordinates, InputDirections
from ...core.query import Query
from ...protos.errors import NoSignal
from .input_probing import InputProbing

if TYPE_CHECKING:
    from ..model import RemoteModel

# Probe sizes to try, as multiples of the spread of the input.
_LADDER = tuple(2.0**power for power in (-9, -8, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3))
_ROWS, _PROBES = 16, 8
_SMOOTH, _GOOD, _USABLE = 0.98, 0.9, 0.2

CALIBRATION_EVALUATIONS = len(_LADDER) * _ROWS * (2 * _PROBES + 1)


def calibrated(settings: InputProbing, model: "RemoteModel", query: Query, name: str) -> InputProbing:
    """Settle `mu` and `central`: about the smallest μ whose slopes agree best with those at 2μ.

    A smooth model agrees at once. A staircase (int8, trees) gives zeros or noise until μ spans several of its steps;
    so large a μ would bias a one-sided difference, and it is probed on both sides.
    """
    if settings.mu is not None:
        return replace(settings, central=bool(settings.central))
    x = query.inputs[name].detach().float()
    settings = _with_units(settings, model.description, name, x)
    trial, unit = _trial(settings, model.description, query, name, x)
    agreement = _agreement(
        (size, model.ask(replace(trial, mu=size * unit)).across().double() / size) for size in _LADDER
    )
    if (best := max(agreement.values())) < _USABLE:
        raise NoSignal(
            f"no probe of input {name!r}, from {_LADDER[0] * unit:.2g} to {_LADDER[-1] * unit:.2g} in size, moves the "
            "loss in a steady way; check the input's scaling, or use a loss that is not flat, such as cross_entropy"
        )
    size = min(size for size in agreement if agreement[size] >= 0.95 * best)
    central = size > _LADDER[0] if settings.central is None else settings.central
    return replace(settings, mu=size * unit, central=central)


def probing_state(probing: InputProbing) -> dict[str, torch.Tensor]:
    """What `calibrated` settled, if it has."""
    if probing.mu is None:
        return {}
    mu = torch.tensor([probing.mu, bool(probing.central)], dtype=torch.float64)
    return {"mu": mu} | ({} if probing.units is None else {"units": probing.units})


def restored_probing(probing: InputProbing, state: Mapping[str, torch.Tensor]) -> InputProbing:
    """Undo `probing_state`. Some checkpoints hold zeros for what was not settled."""
    (mu, central), units = state["mu"].tolist() if "mu" in state else (0, 0), state.get("units", torch.zeros(()))
    return (
        replace(probing, mu=mu, central=bool(central), units=units if units.any() else probing.units) if mu else probing
    )


def _with_units(settings: InputProbing, model: Description, name: str, x: torch.Tensor) -> InputProbing:
    """The columns of a table have units of their own."""
    if x.ndim != 2 or len(x) < 2 or not isinstance(settings.probes(model, name, x, 0), InputCoordinates):
        return settings
    spread = x.std(0)
    return replace(settings, units=spread.where(spread > 0, spread.max() or 1.0))


def _trial(settings: InputProbing, model: Description, query: Query, name: str, x: torch.Tensor) -> tuple[Query, float]:
    """A few of the probes on a few of the rows, and the μ that would move a value by the spread of the input."""
    probes = settings.probes(model, name, x, 0)
    some = torch.linspace(0, len(probes) - 1, min(len(probes), _PROBES)).long().tolist()
    vectors = torch.cat([probes.vectors(slice(n, n + 1), x[:1])[:, 0] for n in some])
    unit = 1.0 if settings.units is not None else float(x.std(correction=0) or 1.0) / float(vectors.abs().max() or 1.0)
    # Batch statistics would cancel a vector that is the same for every row.
    along = (
        replace(probes, seeds=probes.seeds[: len(some)])
        if isinstance(probes, InputDirections)
        else InputBasis(name, vectors)
    )
    inputs = {key: value[:_ROWS].detach() for key, value in query.inputs.items()}
    targets = None if query.targets is None else query.targets[:_ROWS]
    return Query(inputs, targets, query.loss, probes=along, central=True, per_row=True), unit


def _agreement(slopes: Iterator[tuple[float, torch.Tensor]]) -> dict[float, float]:
    """For each size, how well its [probes, rows] slopes agree with those at twice that. It stops at a good one."""
    agreement: dict[float, float] = {}
    for (size, near), (larger, far) in itertools.pairwise(slopes):
        if larger != 2 * size:
            continue
        # Row by row, so that one row's jump cannot speak for all. A row that nothing moves counts for 0.
        rows_agree = (2 * (near * far).sum(0) / (near.square() + far.square()).sum(0)).nan_to_num(0)
        agreement[size] = float(rows_agree.mean())
        if size == _LADDER[0] and rows_agree.any() and rows_agree[rows_agree != 0].median() >= _SMOOTH:
            agreement[size] = 1.0
        # Beyond the spread of the data, a probe says little about the place where it started.
        if max(agreement.values()) >= (_GOOD if size < 1 else _USABLE):
            break
    return agreement
