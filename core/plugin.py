"""What a client makes: a small file that changes how one version of one model behaves."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from ..protos.errors import BadFile, VersionMismatch
from . import storage
from .storage import PathLike

FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False)
class Plugin:
    """Offsets to add to tunable tensors, by name."""

    model_version: str
    offset: Mapping[str, torch.Tensor] = field(default_factory=dict)

    def require_version(self, version: str) -> None:
        if version != self.model_version:
            raise VersionMismatch(
                f"the plugin was made for model version {self.model_version[:12]}, but this model is {version[:12]}"
            )

    def save(self, path: PathLike) -> None:
        tensors = storage.prefixed("offset", self.offset)
        storage.write(path, "plugin", FORMAT_VERSION, tensors, {"model_version": self.model_version})

    @staticmethod
    def load(path: PathLike) -> "Plugin":
        tensors, fields = storage.read(path, "plugin", FORMAT_VERSION)
        if "model_version" not in fields:
            raise BadFile(f"the plugin {path} does not say which model it is for")
        return Plugin(str(fields["model_version"]), storage.section("offset", tensors))
