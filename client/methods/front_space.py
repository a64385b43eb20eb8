"""The parameters of a front-end, as a space for a method to move in."""

import copy
import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import nn

from ...core.chunks import at_once
from ...core.description import Input
from ...core.front_end import FrontEnd
from ...core.plugin import Plugin
from ...core.probes import WeightDirections, WeightProbes
from ...protos.errors import InvalidArgument
from .. import front_ends
from ..data import Batch, image_layout
from ..estimating.calibration import Gauge, moving_gauge
from ..estimating.objective import probed
from ..model import RemoteModel
from ..training import Setting
from ..training.learner import Tensors
from .spaces import Batches, Space, Weights, row_losses

_SAMPLE_ROWS = 256


def space_for(setting: Setting, front: str | nn.Module | None) -> Space:
    """Without a `front`, the tunable tensors if there are any."""
    return Weights(setting) if front is None and setting.model.description.tunable else Front(setting, front or "auto")


class Front:
    """The oracle cannot move these parameters, so each probe sends the rows that it makes."""

    section, by_description, largest_mu = "module", False, math.inf

    def __init__(self, setting: Setting, front: str | nn.Module, input: str | None = None) -> None:
        self._about, self._loss = setting.model.description, setting.loss
        floats = [spec for spec in self._about.inputs if spec.dtype.startswith("float") and input in (None, spec.name)]
        if not floats:
            raise InvalidArgument(
                "a front-end needs an input of floats; without one, the owner must make weights tunable"
            )
        self.input, self.sample = floats[0].name, setting.sample(_SAMPLE_ROWS)
        self.example = self.sample.inputs[self.input].float()
        self.module = _module(front, floats[0], self.example)
        self.parameters: Mapping[str, torch.Tensor] = dict(self.module.named_parameters())
        self.scales: Mapping[str, float] = dict.fromkeys(self.parameters, 1.0)
        self._start = self.values()

    @torch.no_grad()
    def differences(
        self, model: RemoteModel, batch: Batch, probes: WeightProbes, mu: float, central: bool, per_row: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        x, targets, module = batch.inputs[self.input].float(), batch.targets, self.module.eval()
        assert targets is not None
        stack = at_once(x.numel()) if self._about.independent_rows else 1
        waiting, found = list[torch.Tensor](), list[torch.Tensor]()

        def send() -> None:
            inputs = {name: torch.cat([value] * len(waiting)) for name, value in batch.inputs.items()}
            stacked = Batch(inputs | {self.input: torch.cat(waiting)}, torch.cat([targets] * len(waiting)))
            found.append(row_losses(model, stacked, self._loss).view(len(waiting), -1))
            waiting.clear()

        def queue() -> None:
            if len(waiting) == stack:
                send()
            waiting.append(module(x))

        queue()
        for side in (mu, -mu) if central else (mu,):
            probed(self.parameters, probes, side, queue)
        send()
        losses = torch.cat(found)
        sides = (losses[1:] - losses[0]).view(1 + central, len(probes), -1).transpose(0, 1)
        return losses[0], sides if per_row else sides.mean(2, keepdim=True)

    def gauge(self, model: RemoteModel, loss: str, batches: Batches) -> Gauge:
        def sides(batch: int, probes: WeightDirections, mu: float) -> tuple[float, torch.Tensor]:
            losses, found = self.differences(model, batches(batch), probes, mu, central=True, per_row=False)
            return float(losses.mean()), found[..., 0]

        return moving_gauge(self.parameters, self.scales, sides)

    def confine(self) -> None:
        """The owner sets no limits on inputs."""

    def view(self, model: RemoteModel) -> RemoteModel:
        return model.behind(self.input, lambda x: self.module.eval()(x.float()))

    def values(self) -> dict[str, torch.Tensor]:
        return copy.deepcopy(dict(self.module.state_dict()))

    def load(self, values: Tensors) -> None:
        self.module.load_state_dict(values or self._start)

    def plugin(self, values: Tensors) -> Plugin:
        module = copy.deepcopy(self.module)
        module.load_state_dict(values)
        return Plugin(self._about.version, front_ends=(FrontEnd.from_module(self.input, module, self.example),))


def _module(front: str | nn.Module, spec: Input, sample: torch.Tensor) -> nn.Module:
    layout = image_layout(replace(spec, shape=tuple(sample.shape[1:])))
    if isinstance(front, nn.Module):
        return copy.deepcopy(front).cpu()
    if front == "colour" and layout is None:
        raise InvalidArgument(f"input {spec.name!r} is not an image, so it has no colour; use the method affine")
    if front in ("auto", "colour") and layout is not None:
        return front_ends.Colour(sample, layout)
    if front not in ("auto", "affine", "prompt"):
        raise InvalidArgument(f"there is no front-end {front!r}; choose colour, affine or prompt, or give a module")
    return front_ends.Prompt(sample) if front == "prompt" else front_ends.Affine(sample)
