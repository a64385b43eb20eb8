"""All that a run needs to go on as if it had never stopped."""

from dataclasses import dataclass
from typing import Any

import torch

from ...core import storage
from ...core.storage import PathLike

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Checkpoint:
    tensors: dict[str, torch.Tensor]
    fields: dict[str, Any]

    def save(self, path: PathLike) -> None:
        storage.write(path, "checkpoint", FORMAT_VERSION, self.tensors, self.fields)

    @staticmethod
    def load(path: PathLike) -> "Checkpoint":
        return Checkpoint(*storage.read(path, "checkpoint", FORMAT_VERSION))
