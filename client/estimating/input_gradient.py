"""The gradient of a hidden model's loss with respect to its input, estimated by probes when autograd asks for it."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from ...core.chunks import at_once
from ...core.probes import InputCoordinates, InputDirections, InputProbes
from ...core.query import Answer, Query
from ...protos.errors import NotFinite
from .input_calibration import calibrated
from .input_probing import InputProbing

if TYPE_CHECKING:
    from ..model import RemoteModel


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
    stack = at_once(x.numel() if isinstance(probes, InputDirections) else x[0].numel())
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
