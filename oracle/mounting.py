"""Plugins that the owner has mounted, and the aliases under which callers know tunable tensors."""

import hashlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from ..core.front_end import FrontEnd, mixes_rows
from ..core.plugin import Plugin, summed
from ..protos.errors import BadFile, BadModel, VersionMismatch, ZoracleError
from .engine import Group, Stack, Tensors
from .general import GeneralEngine
from .loading import tunable
from .loading.prepare import Prepared
from .settings import ModelSettings


@dataclass(frozen=True, eq=False)
class Mount:
    """What is always added to a model for some callers, by the graph's own names. It makes a `version` of its own.

    Where the model has `independent_rows`, the front-ends are run so that it keeps them.
    """

    version: str
    offset: Tensors = field(default_factory=dict)
    front_ends: tuple[FrontEnd, ...] = ()
    independent_rows: bool = True

    def then(self, plugin: Plugin, aliases: Mapping[str, str]) -> "Mount":
        """With a plugin that was made on this."""
        plugin.require_version(self.version)
        digest = hashlib.sha256()
        for name, values in sorted(plugin.offset.items()):
            digest.update(hashlib.sha256(name.encode()).digest() + values.float().numpy().astype("<f4").tobytes())
        for front_end in plugin.front_ends:
            digest.update(hashlib.sha256(front_end.input.encode()).digest() + hashlib.sha256(front_end.onnx).digest())
        real = real_names(aliases)
        offset = summed(self.offset, {real.get(name, name): values for name, values in plugin.offset.items()})
        version = f"{self.version}+{digest.hexdigest()[:16]}"
        return replace(self, version=version, offset=offset, front_ends=(*plugin.front_ends, *self.front_ends))

    def fronted(self, inputs: Tensors) -> dict[str, torch.Tensor]:
        inputs = dict(inputs)
        for front_end in self.front_ends:
            x = inputs[front_end.input]
            inputs[front_end.input] = (front_end.by_row(x) if self.independent_rows else front_end(x)).to(x.device)
        return inputs


def real_names(aliases: Mapping[str, str]) -> dict[str, str]:
    return {alias: name for name, alias in aliases.items()}


def alias_problems(aliases: Mapping[str, str], names: Collection[str]) -> list[str]:
    """`names` are those of the tunable tensors."""
    shown = [aliases.get(name, name) for name in names]
    problems = [f"aliases: {name!r} is not a tunable tensor" for name in aliases if name not in names]
    return problems + [f"aliases: two tensors would be named {n!r}" for n in sorted({*shown}) if shown.count(n) > 1]


def mounts(prepared: Prepared, settings: ModelSettings) -> dict[str, Mount]:
    """By the key's name; that under "" is for all others. A key's own plugins come on top of the common ones."""
    bare = Mount(prepared.version, independent_rows=prepared.survey.independent_rows)
    common = _stacked(bare, settings.plugins, prepared, settings)[-1]
    own = {key: _stacked(common, files, prepared, settings)[-1] for key, files in settings.key_plugins.items()}
    return own | {"": common}


def for_the_file(plugin: Plugin, prepared: Prepared, settings: ModelSettings) -> Plugin:
    """A caller's plugin as one for the model's file: by real names, and with whatever was mounted beneath it."""
    known = [Mount(prepared.version)]
    if "+" in plugin.model_version:
        known = _stacked(known[0], settings.plugins, prepared, settings)
        common = known[-1]
        known += [m for files in settings.key_plugins.values() for m in _stacked(common, files, prepared, settings)]
    beneath = next((mount for mount in known if mount.version == plugin.model_version), None)
    if beneath is None:
        return plugin  # it is another model's, and is refused as such
    whole = beneath.then(plugin, settings.aliases)
    return replace(plugin, model_version=prepared.version, offset=whole.offset, front_ends=whole.front_ends)


def _stacked(start: Mount, files: Iterable[Path], prepared: Prepared, settings: ModelSettings) -> list[Mount]:
    """`start`, and it after each plugin in turn."""
    stack = [start]
    for file in files:
        try:
            plugin = Plugin.load(file)
            plugin.require_version(stack[-1].version)
            _require_fit(plugin, prepared, settings)
        except VersionMismatch as error:
            raise BadModel(f"cannot mount {file}: {error}; each must be made on the ones before it") from None
        except ZoracleError as error:
            raise BadModel(f"cannot mount {file}: {error}") from None
        stack.append(stack[-1].then(plugin, settings.aliases))
    return stack


def _require_fit(plugin: Plugin, prepared: Prepared, settings: ModelSettings) -> None:
    """A plugin comes from a caller, and its claim to a version proves nothing."""
    graph, batch, real = prepared.model.graph, prepared.trial.batch(), real_names(settings.aliases)
    names = tunable.movable(graph, settings.tunable)
    shapes = {name: tuple(graph.initializers[name].const_value.shape) for name in names}  # type: ignore[union-attr]
    for name, values in plugin.offset.items():
        if shapes.get(real.get(name, name)) != values.shape or values.dtype != torch.float32:
            raise BadFile(f"its offset {name!r} fits no tunable weight of the model")
        if not values.isfinite().all():
            raise BadFile(f"its offset {name!r} holds a NaN or an infinity")
    for front_end in plugin.front_ends:
        x = batch.get(front_end.input)
        if x is None or not x.is_floating_point() or front_end(x).shape != x.shape:
            raise BadFile(f"its front-end for {front_end.input!r} fits no input of the model")
        # It would be run a row at a time, which is not what its maker meant.
        if prepared.survey.independent_rows and mixes_rows(front_end, x):
            raise BadFile("its front-end mixes the rows of a batch, or is random")


class FrontedPass:
    """A pass for input probes, which must go through the front-ends as the rows do."""

    def __init__(self, engine: GeneralEngine, mount: Mount, inputs: Tensors, offset: Tensors) -> None:
        self._engine, self._mount, self._inputs, self._offset = engine, mount, inputs, offset
        self.output = self._run(inputs)

    def stack(self, group: Group) -> int:
        largest = len(self.output) * self._engine.survey.row_sizes(self._inputs).largest
        return self._engine.hardware.stack(largest) if self._engine.stacks else 1

    def probed(self, stack: Stack, mu: float) -> torch.Tensor:
        (group,) = stack
        (name,) = group.names
        moved = self._inputs[name].add(group.vectors(name, self._inputs[name]), alpha=mu).flatten(0, 1)
        batch = {other: moved if other == name else torch.cat([x] * group.count) for other, x in self._inputs.items()}
        return self._run(batch).view(group.count, *self.output.shape)

    def _run(self, inputs: Tensors) -> torch.Tensor:
        return self._engine.run(self._mount.fronted(inputs), self._offset).output
