"""What a client makes: a small file that changes how one version of one model behaves."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch

from ..protos.errors import BadFile, VersionMismatch
from . import storage
from .front_end import FrontEnd
from .storage import PathLike

FORMAT_VERSION = 2


@dataclass(frozen=True, eq=False)
class Plugin:
    """Offsets to add to tunable tensors, by name; and front-ends, in the order that an input passes through them."""

    model_version: str
    offset: Mapping[str, torch.Tensor] = field(default_factory=dict)
    front_ends: tuple[FrontEnd, ...] = ()

    def require_version(self, version: str) -> None:
        if version != self.model_version:
            raise VersionMismatch(
                f"the plugin was made for model version {self.model_version}, but this model is version {version}"
            )

    def then(self, later: "Plugin") -> "Plugin":
        """One plugin that does what both do, where `later` was made on the model using this one."""
        later.require_version(self.model_version)
        return Plugin(self.model_version, summed(self.offset, later.offset), (*later.front_ends, *self.front_ends))

    def save(self, path: PathLike) -> None:
        graphs = {
            str(n): torch.from_numpy(np.frombuffer(f.onnx, np.uint8).copy()) for n, f in enumerate(self.front_ends)
        }
        tensors = storage.prefixed("offset", self.offset) | storage.prefixed("front_end", graphs)
        fields = {"model_version": self.model_version, "front_ends": [front.input for front in self.front_ends]}
        storage.write(path, "plugin", FORMAT_VERSION, tensors, fields)

    @staticmethod
    def load(path: PathLike) -> "Plugin":
        tensors, fields = storage.read(path, "plugin", FORMAT_VERSION)
        graphs = storage.section("front_end", tensors)
        try:
            fronts = [FrontEnd(name, graphs[str(n)].numpy().tobytes()) for n, name in enumerate(fields["front_ends"])]
            return Plugin(str(fields["model_version"]), storage.section("offset", tensors), tuple(fronts))
        except (KeyError, TypeError) as error:
            raise BadFile(f"the plugin {path} is incomplete: {error}") from None


def summed(a: Mapping[str, torch.Tensor], b: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {**a, **{name: a[name] + tensor if name in a else tensor for name, tensor in b.items()}}
