"""The gradient of a hidden model's loss with respect to its input, estimated by probes when autograd asks for it."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import torch

from ...core.description import Description
from ...core.probes import InputBasis, InputCoordinates, InputCosines, InputDirections, InputProbes
from ...core.query import Answer, Query
from ...core.signs import derive_seed
from ...protos.errors import InvalidArgument, NoSignal, NotFinite
from ..data import image_layout

if TYPE_CHECKING:
    from ..model import RemoteModel

Kind = Literal["coordinates", "directions", "cosines"]

# Probe sizes to try, as multiples of the spread of the input.
_LADDER = tuple(2.0**power for power in (-9, -8, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3))
_CALIBRATION_ROWS, _CALIBRATION_PROBES = 16, 8
_SMOOTH, _GOOD, _USABLE = 0.98, 0.9, 0.2
_VALUES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class InputProbing:
    """How `backward()` probes. What is left out is chosen from the model, and `mu` and `central` by a few queries.

    `kind` is "cosines" (the lowest DCT frequencies) for an image of more than `count` values, "coordinates" for a
    smaller input and "directions" for a larger one; or give a `basis`, [probes, *row], of orthogonal vectors.
    Coordinates are multiplied by `units`, [*row], where values of a row differ in scale. Where rows affect one another,
    only directions, which differ by row, can tell their gradients apart, and they are always used.
    """

    kind: Kind | None = None
    count: int = 192
    basis: torch.Tensor | None = None
    mu: float | None = None
    central: bool | None = None
    units: torch.Tensor | None = None
    seed: int = 0

    def probes(self, model: Description, name: str, x: torch.Tensor, step: int) -> InputProbes:
        spec = next(spec for spec in model.inputs if spec.name == name)
        size, layout = x[0].numel(), image_layout(replace(spec, shape=tuple(x.shape[1:])))
        kind = self.kind or ("coordinates" if size <= self.count else "cosines" if layout else "directions")
        if not model.independent_rows:
            kind = "directions"
        elif self.basis is not None:
            return InputBasis(spec.name, self.basis)
        if kind == "coordinates" and self.units is not None:
            return InputBasis(spec.name, self.units.flatten().diag().view(size, *x.shape[1:]))
        if kind == "coordinates":
            return InputCoordinates(spec.name, torch.arange(size))
        if kind == "directions":
            return InputDirections(spec.name, [derive_seed(self.seed, f"{step}/{n}") for n in range(self.count)])
        if kind != "cosines":
            raise InvalidArgument(f"probes of kind {kind!r} do not exist; use coordinates, directions or cosines")
        names = layout or "s" * (x.ndim - 1)
        axes = dict(zip(names, x.shape[1:], strict=True))
        side = max(1, int((self.count / axes.get("c", 1)) ** (1 / (x.ndim - 1 - ("c" in axes))) + 1e-9))
        return InputCosines(
            spec.name, [n if a == "c" else min(n, side) for a, n in zip(names, x.shape[1:], strict=True)]
        )

    def evaluations(self, model: Description, name: str, x: torch.Tensor) -> int:
        """The most that one `backward()` costs for each row, beside the calibration."""
        return len(self.probes(model, name, x, 0)) * (1 if self.central is False else 2)


CALIBRATION_EVALUATIONS = len(_LADDER) * _CALIBRATION_ROWS * (2 * _CALIBRATION_PROBES + 1)


def calibrated(settings: InputProbing, model: "RemoteModel", query: Query, name: str) -> InputProbing:
    """Settle `mu` and `central`: about the smallest μ whose slopes agree best with those at 2μ.

    A smooth model agrees at once. A staircase (int8, trees) gives zeros or noise until μ spans several of its steps;
    so large a μ would bias a one-sided difference, and it is probed on both sides.
    """
    if settings.mu is not None:
        return replace(settings, central=bool(settings.central))
    x = query.inputs[name].detach().float()
    if x.ndim == 2 and len(x) > 1 and isinstance(settings.probes(model.description, name, x, 0), InputCoordinates):
        # The columns of a table have units of their own.
        spread = x.std(0)
        settings = replace(settings, units=spread.where(spread > 0, spread.max() or 1.0))
    probes = settings.probes(model.description, name, x, 0)
    some = torch.linspace(0, len(probes) - 1, min(len(probes), _CALIBRATION_PROBES)).long().tolist()
    vectors = torch.cat([probes.vectors(slice(n, n + 1), x[:1])[:, 0] for n in some])
    unit = 1.0 if settings.units is not None else float(x.std(correction=0) or 1.0) / float(vectors.abs().max() or 1.0)

    # Batch statistics would cancel a vector that is the same for every row.
    along = (
        replace(probes, seeds=probes.seeds[: len(some)])
        if isinstance(probes, InputDirections)
        else InputBasis(name, vectors)
    )
    rows = slice(_CALIBRATION_ROWS)
    inputs = {key: value[rows].detach() for key, value in query.inputs.items()}
    targets = None if query.targets is None else query.targets[rows]
    trial = Query(inputs, targets, query.loss, probes=along, central=True, per_row=True)
    agreement: dict[float, float] = {}
    slopes = ((size, model.ask(replace(trial, mu=size * unit)).across().double() / size) for size in _LADDER)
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
    if (best := max(agreement.values())) < _USABLE:
        raise NoSignal(
            f"no probe of input {name!r}, from {_LADDER[0] * unit:.2g} to {_LADDER[-1] * unit:.2g} in size, moves the "
            "loss in a steady way; check the input's scaling, or use a loss that is not flat, such as cross_entropy"
        )
    size = min(size for size in agreement if agreement[size] >= 0.95 * best)
    central = size > _LADDER[0] if settings.central is None else settings.central
    return replace(settings, mu=size * unit, central=central)


class InputGradient:
    """Estimates for one connection: each input is calibrated once, and each estimate has directions of its own."""

    def __init__(self, settings: InputProbing | None = None) -> None:
        self._asked = settings or InputProbing()
        self._settings: dict[tuple[str, torch.Size], InputProbing] = {}
        self._steps = itertools.count()

    def estimate(self, model: "RemoteModel", query: Query, name: str, weights: torch.Tensor) -> torch.Tensor:
        """The gradient of Σ weights[row] · loss[row] with respect to the input `name`."""
        x = query.inputs[name]
        if (key := (name, x.shape[1:])) not in self._settings:
            self._settings[key] = calibrated(self._asked, model, query, name)
        settings = self._settings[key]
        assert settings.mu is not None
        probes = settings.probes(model.description, name, x, next(self._steps))
        independent = model.description.independent_rows
        return estimated(model.ask, query, probes, settings.mu, bool(settings.central), weights, independent)


def estimated(
    ask: Callable[[Query], Answer],
    query: Query,
    probes: InputProbes,
    mu: float,
    central: bool,
    weights: torch.Tensor | float = 1.0,
    independent: bool = True,
) -> torch.Tensor:
    """RGE along directions, and CGE along any other probes: the gradient of Σ weights[row] · loss[row]."""
    x = query.inputs[probes.input]
    asked = replace(query, want_losses=False, probes=probes, mu=mu, central=central, per_row=True)
    slopes = ask(asked).across() / (mu * (1 + central)) * weights
    if not slopes.isfinite().all():
        raise NotFinite(f"probes of input {probes.input!r} made the loss NaN or infinite; try a smaller mu")
    slopes = slopes if independent else slopes.sum(1, keepdim=True).expand_as(slopes)

    gradient = torch.zeros(len(x), x[0].numel(), dtype=torch.float32)
    if isinstance(probes, InputCoordinates):
        return gradient.index_add_(1, probes.indices, slopes.T).view(x.shape).to(x.dtype)
    stack = max(1, _VALUES_AT_ONCE // (x.numel() if isinstance(probes, InputDirections) else x[0].numel()))
    for start in range(0, len(probes), stack):
        vectors, some = probes.vectors(slice(start, start + stack), x).flatten(2), slopes[start : start + stack]
        if isinstance(probes, InputDirections):
            gradient += (some[..., None] * vectors).sum(0) / len(probes)
        else:
            gradient += some.T @ (vectors / vectors.square().sum(2, keepdim=True).clamp(min=1e-30))[:, 0]
    return gradient.view(x.shape).to(x.dtype)


def with_gradient(model: "RemoteModel", query: Query, losses: torch.Tensor) -> torch.Tensor:
    """The losses, joined to autograd's graph at each input that needs a gradient."""
    if not torch.is_grad_enabled() or not any(x.requires_grad for x in query.inputs.values()):
        return losses
    joined: torch.Tensor = _Probed.apply(model, query, losses, *query.inputs.values())
    return joined


class _Probed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, model: "RemoteModel", query: Query, losses: torch.Tensor, *inputs: torch.Tensor) -> Any:
        ctx.model, ctx.query = model, query
        ctx.save_for_backward(*inputs)  # so that autograd notices if one is changed in place
        return losses.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, weights: torch.Tensor) -> Any:
        model: RemoteModel = ctx.model
        inputs = {name: x.detach() for name, x in zip(ctx.query.inputs, ctx.saved_tensors, strict=True)}
        query, needed = replace(ctx.query, inputs=inputs), dict(zip(inputs, ctx.needs_input_grad[3:], strict=True))
        return (
            None,
            None,
            None,
            *(model.gradient.estimate(model, query, n, weights) if needed[n] else None for n in inputs),
        )
