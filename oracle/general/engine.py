"""Probes as real forward passes of the stages that they reach."""

import functools
from collections.abc import Collection, Iterator, Sequence

import torch

from ...core.probes import Probes, WeightCoordinates, WeightDirections, WeightProbes
from ..engine import Group, Stack, Tensors
from ..hardware import Hardware
from ..loading.graph import name_of, to_torch
from ..loading.prepare import Prepared
from .stages import Stage, cut


class GeneralEngine:
    def __init__(self, prepared: Prepared, tunable: Collection[str], hardware: Hardware, *, pads: bool = True) -> None:
        self.hardware, self.device, self.survey = hardware, hardware.device, prepared.survey
        self.output = name_of(prepared.runtime.graph.outputs[0])
        self.stacks = self.survey.independent_rows and not prepared.trial.fixed_rows
        self._model, self._tunable = prepared.runtime, tunable
        self._cut = functools.partial(cut, self._model, facts=self.survey, device=self.device, pads=pads)
        # With its weights built in, the whole graph is optimised best.
        self._whole = self._cut(())

    @functools.cached_property
    def stages(self) -> list[Stage]:
        return self._cut(self._tunable)

    @functools.cached_property
    def _fed(self) -> list[Stage]:
        return self._cut(self._tunable, whole=True)

    @functools.cached_property
    def weights(self) -> Tensors:
        initializers = self._model.graph.initializers
        return {name: to_torch(initializers[name].const_value).to(self.device) for name in self._tunable}

    @property
    def kept_per_row(self) -> int:
        return (
            sum(self.survey.size(name) for stage in self.stages for name in stage.session.outputs) // self.survey.rows
        )

    def run(self, inputs: Tensors, offset: Tensors, probes: Probes | None = None) -> "GeneralPass":
        stages, values = self._whole, dict(inputs)
        if offset or isinstance(probes, WeightProbes):
            stages = self._fed if self._moves_all(probes) else self.stages
            values |= self.weights
        values |= {name: values[name] + delta for name, delta in offset.items()}
        for number, stage in enumerate(stages):
            values |= stage.session(values)
            if probes is None:
                values = _still_needed(values, stages[number + 1 :], self.output)
        return GeneralPass(self, stages, values, self.survey.row_sizes(inputs).largest)

    def _moves_all(self, probes: Probes | None) -> bool:
        """Whether every pass is a whole one, so that cuts would only slow it."""
        if isinstance(probes, WeightDirections):
            return len(probes.scales) == len(self._tunable)
        return not isinstance(probes, WeightCoordinates)


class GeneralPass:
    def __init__(self, engine: GeneralEngine, stages: Sequence[Stage], values: Tensors, largest: int) -> None:
        """`largest` is the size of one row of the largest tensor."""
        self._engine, self._stages, self._values = engine, stages, values
        self.output = values[engine.output]
        self._largest = len(self.output) * largest

    def stack(self, group: Group) -> int:
        own = sum(self._values[name].numel() for name in group.names if group.source)
        kept = sum(x.numel() for name, x in self._values.items() if name in self._engine.survey.by_row)
        return self._engine.hardware.stack(self._largest, 2 * own, kept=kept)

    def probed(self, stack: Stack, mu: float) -> torch.Tensor:
        return torch.cat([self._probed(group, mu) for group in stack])

    def _probed(self, group: Group, mu: float) -> torch.Tensor:
        """The outputs: [probes, rows, ...]."""
        count, rows, output = group.count, len(self.output), self._engine.output
        alone, together = self._reached(group.names)

        def one(moved: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
            for place, stage in enumerate(alone):
                moved |= stage.session({**self._values, **moved})
                moved = _still_needed(moved, [*alone[place + 1 :], *together], output)
            return moved

        if alone or group.source is None:
            results = [one(moved) for moved in self._each_moved(group, mu)]
            moved = {name: torch.cat([result[name] for result in results]) for name in results[0]}
        else:
            moved = {name: x.flatten(0, 1) for name, x in self._moved(group, mu).items()}
        for place, stage in enumerate(together):
            still = [name for name in stage.session.inputs if name not in moved and name not in stage.weights]
            repeated = {name: torch.cat([self._values[name]] * count) for name in still}
            moved |= stage.session({**self._values, **repeated, **moved})
            moved = _still_needed(moved, together[place + 1 :], output)
        if output not in moved:
            return self.output.expand(count, *self.output.shape)
        return moved[output].view(count, rows, *self.output.shape[1:])

    def _reached(self, names: Collection[str]) -> tuple[list[Stage], list[Stage]]:
        """The stages that a probe changes: those that it must run alone, and then those that a stack can share."""
        moving, stages, alone = set(names), [], 0
        for stage in self._stages:
            if not moving.isdisjoint(stage.session.inputs):
                moving.update(stage.session.outputs)
                stages.append(stage)
                if not (self._engine.stacks and stage.stackable and stage.weights.isdisjoint(names)):
                    alone = len(stages)
        return stages[:alone], stages[alone:]

    def _moved(self, group: Group, mu: float) -> dict[str, torch.Tensor]:
        """Copies moved along vectors, [probes, *shape]: undoing a probe in place would let the weights drift."""
        return {n: self._values[n].add(group.vectors(n, self._values[n]), alpha=mu) for n in group.names}

    def _each_moved(self, group: Group, mu: float) -> Iterator[dict[str, torch.Tensor]]:
        if (coordinates := group.coordinates) is None:
            moved = self._moved(group, mu)
            yield from ({name: x[number] for name, x in moved.items()} for number in range(group.count))
            return
        for index in coordinates.tolist():
            probed = self._values[group.names[0]].clone(memory_format=torch.contiguous_format)
            probed.view(-1)[index] += mu
            yield {group.names[0]: probed}


def _still_needed(values: Tensors, stages: Sequence[Stage], output: str) -> dict[str, torch.Tensor]:
    needed = {output, *(name for stage in stages for name in stage.session.inputs)}
    return {name: value for name, value in values.items() if name in needed}
