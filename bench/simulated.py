"""A stand-in for an oracle that answers probes from autograd, to explore recipes at a fraction of their cost.

A difference is μ times the slope, so nothing of a probe's curvature shows. Figures from it are called simulated.
"""

from dataclasses import replace
from typing import Any

import torch

from ..client import RemoteModel
from ..client.backend import Meter, by_draws
from ..core import losses
from ..core.offset import with_scales
from ..core.probes import InputCoordinates, InputProbes, WeightCoordinates, WeightDirections
from ..core.query import Answer, Query
from ..core.storage import PathLike
from ..oracle.difference import base
from ..oracle.engine import Tensors
from ..oracle.model import load
from ..oracle.settings import read_settings
from ..protos.errors import InvalidArgument


def simulated(source: PathLike, **options: Any) -> RemoteModel:
    """Takes what `serve` does, for one model that torch can run. It counts the evaluations that an oracle would."""
    return RemoteModel(_Autograd(source, options))


class _Autograd:
    expands_probes = True

    def __init__(self, source: PathLike, options: dict[str, Any]) -> None:
        name, settings = next(iter(read_settings(source, options | {"path": "difference"}).models.items()))
        self._model = load(name, settings)
        assert self._model.difference is not None
        self._program, self._device = self._model.difference.program, self._model.difference.device
        self.description, self.meter = replace(self._model.description, path="simulated"), Meter(None)

    def ask(self, query: Query, request_id: str) -> Answer:
        if query.noise is not None:
            return by_draws(query, RemoteModel(self, offset=query.offset).predict)
        self.meter.count(evaluations=query.evaluations)
        probes, head = query.probes, self._model.prepared.head
        offset = query.offset.expanded(self.description, device=self._device)
        moved = {name: x.detach().to(self._device) for name, x in (*query.inputs.items(), *offset.items())}
        if isinstance(probes, WeightDirections):
            probes = with_scales(probes, self.description)
        names = [] if probes is None else _names(probes)
        moved |= {name: torch.zeros_like(self._program.constants[name]) for name in names if name not in moved}
        leaves = [moved[name].requires_grad_() for name in names]
        with torch.enable_grad():
            inputs = {name: moved.pop(name) for name in query.inputs}
            output = base.run(self._program, inputs, moved, {}).values[self._program.output]
            found = differences = None
            if query.targets is not None:
                found = self._model.losses[query.loss](head, output, query.targets.to(self._device))
            if probes is not None and found is not None:
                gradients = dict(zip(names, torch.autograd.grad(found.sum(), leaves), strict=True))
                slopes = _slopes(probes, gradients, query).cpu()
                differences = query.mu * torch.stack([slopes, -slopes][: 1 + query.central], 1)
        scores = head.scores(output.detach())
        return Answer(
            labels=losses.labels(scores).cpu() if query.want_labels else None,
            losses=found.detach().cpu() if query.want_losses and found is not None else None,
            outputs=head.outputs(scores).cpu() if query.want_outputs else None,
            differences=differences,
        )

    def remaining(self) -> None:
        """It keeps no budget."""

    def weights(self) -> dict[str, torch.Tensor]:
        return {name: self._program.constants[name].cpu() for name in self.description.tunable}

    def close(self) -> None:
        """There is no connection."""


def _names(probes: WeightCoordinates | WeightDirections | InputProbes) -> list[str]:
    if isinstance(probes, InputProbes):
        return [probes.input]
    return list(probes.indices if isinstance(probes, WeightCoordinates) else probes.scales)


def _slopes(
    probes: WeightCoordinates | WeightDirections | InputProbes, gradients: Tensors, query: Query
) -> torch.Tensor:
    """[probes, rows or 1], from the gradients of the sum of the rows' losses."""
    if isinstance(probes, InputProbes):
        gradient = gradients[probes.input]
        if isinstance(probes, InputCoordinates):
            slopes = gradient.flatten(1).T[probes.indices.to(gradient.device)]
        else:
            vectors = probes.vectors(slice(None), gradient).flatten(2)
            slopes = torch.einsum("prv,rv->pr", vectors, gradient.flatten(1))
        return slopes if query.per_row else slopes.mean(1, keepdim=True)
    if query.per_row:
        raise InvalidArgument("the simulation gives only mean differences for weights")
    if isinstance(probes, WeightCoordinates):
        total = torch.cat([gradients[n].flatten()[i.to(gradients[n].device)] for n, i in probes.indices.items()])
    else:
        each = [
            probes.vectors(slice(None), n, g.shape, g.device).flatten(1) @ g.flatten() for n, g in gradients.items()
        ]
        total = torch.stack(each).sum(0)
    return total[:, None] / query.rows
