"""A network with random weights, and its oracle."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...client import (
    DataOptions,
    RemoteModel,
    connect,
    export,
)
from ...client.data import Data
from ...core.devices import seeded
from ...oracle import serve
from ...protos.errors import BadFile
from ..networks import ResNet, small_cnn
from ..simulated import simulated

NETWORKS: dict[str, Callable[[], nn.Module]] = {"cnn": small_cnn, "resnet20": ResNet}


@dataclass(frozen=True)
class Experiment:
    """`folder` keeps the network and the checkpoint, so that the same call goes on from them."""

    network: str
    data: Data
    folder: Path
    seed: int = 0
    options: DataOptions = field(default_factory=DataOptions)
    engine: Mapping[str, Any] = field(default_factory=dict)

    def net(self) -> nn.Module:
        with seeded(self.seed):
            return NETWORKS[self.network]()

    @contextlib.contextmanager
    def model(self, simulate: bool) -> Iterator[RemoteModel]:
        file, serving = self.path("onnx"), {"tunable": "*", "share_weights": True, **self.engine}
        if not file.exists():
            export(self.net(), torch.zeros(2, 3, 32, 32), file, batch_statistics=True)
        if simulate:
            yield simulated(file, **serving)
            return
        with serve(file, **serving) as server, connect(server.address) as model:
            yield model

    def path(self, ending: str) -> Path:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BadFile(f"cannot use {self.folder} as a folder: {error.strerror}") from None
        return self.folder / f"{self.network}-{self.seed}.{ending}"
