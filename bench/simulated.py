"""A stand-in for an oracle that answers probes from autograd, to explore recipes at a fraction of their cost.

A difference is μ times the slope, so nothing of a probe's curvature shows. Only two-sided probes along weight
directions, which are there to measure curvature, take real passes. Figures from it are called simulated.
"""

from dataclasses import replace
from typing import Any

import torch

from ..client import RemoteModel
from ..client.backends.backend import Meter
from ..client.backends.passes import by_draws
from ..core import losses
from ..core.offset import with_scales
from ..core.plugin import summed
from ..core.probes import InputCoordinates, InputProbes, WeightCoordinates, WeightDirections
from ..core.query import Answer, Query
from ..core.storage import PathLike
from ..oracle.difference import base
from ..oracle.engine import Tensors
from ..oracle.model import load
from ..oracle.settings import read_settings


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
        real = probes if isinstance(probes, WeightDirections) and query.central else None
        names = [] if probes is None or real else _names(probes)
        moved |= {name: torch.zeros_like(self._program.constants[name]) for name in names if name not in moved}
        leaves = [moved[name].requires_grad_() for name in names]
        with torch.enable_grad():
            inputs = {name: moved.pop(name) for name in query.inputs}
            (output, found), differences = self._pass(query, inputs, moved), None
            if real and found is not None:
                differences = self._by_passes(query, real, inputs, moved, found)
            elif probes is not None and found is not None:
                apart = query.per_row and not isinstance(probes, InputProbes)
                each = [torch.autograd.grad(x, leaves, retain_graph=True) for x in (found if apart else [found.sum()])]
                slopes = torch.cat([_slopes(probes, dict(zip(names, g, strict=True)), query) for g in each], 1).cpu()
                differences = query.mu * torch.stack([slopes, -slopes][: 1 + query.central], 1)
        scores = head.scores(output.detach())
        return Answer(
            labels=losses.labels(scores).cpu() if query.want_labels else None,
            losses=found.detach().cpu() if query.want_losses and found is not None else None,
            outputs=head.outputs(scores).cpu() if query.want_outputs else None,
            differences=None if differences is None else differences.float(),
        )

    def _pass(self, query: Query, inputs: Tensors, offset: Tensors) -> tuple[torch.Tensor, torch.Tensor | None]:
        output = base.run(self._program, inputs, offset, {}).values[self._program.output]
        if query.targets is None:
            return output, None
        return output, self._model.losses[query.loss](self._model.prepared.head, output, query.targets.to(self._device))

    def _by_passes(
        self, query: Query, probes: WeightDirections, inputs: Tensors, offset: Tensors, unprobed: torch.Tensor
    ) -> torch.Tensor:
        shapes, found = {name: self.description.tunable[name].shape for name in probes.scales}, []
        for number in range(len(probes)):
            vectors = {n: probes.vectors(slice(number, number + 1), n, shapes[n], self._device)[0] for n in shapes}
            for mu in (query.mu, -query.mu):
                losses = self._pass(query, inputs, summed(offset, {n: mu * u for n, u in vectors.items()}))[1]
                assert losses is not None
                found.append(losses - unprobed)
        differences: torch.Tensor = torch.stack(found).unflatten(0, (-1, 2)).cpu()
        return differences if query.per_row else differences.mean(2, keepdim=True)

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
    """[probes, rows or 1], from the gradients of the sum of the rows' losses; or for weights, of one row's."""
    if isinstance(probes, InputProbes):
        gradient = gradients[probes.input]
        if isinstance(probes, InputCoordinates):
            slopes = gradient.flatten(1).T[probes.indices.to(gradient.device)]
        else:
            vectors = probes.vectors(slice(None), gradient).flatten(2)
            slopes = torch.einsum("prv,rv->pr", vectors, gradient.flatten(1))
        return slopes if query.per_row else slopes.mean(1, keepdim=True)
    if isinstance(probes, WeightCoordinates):
        total = torch.cat([gradients[n].flatten()[i.to(gradients[n].device)] for n, i in probes.indices.items()])
    else:
        each = [
            probes.vectors(slice(None), n, g.shape, g.device).flatten(1) @ g.flatten() for n, g in gradients.items()
        ]
        total = torch.stack(each).sum(0)
    return total[:, None] / (1 if query.per_row else query.rows)
