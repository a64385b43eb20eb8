"""Running an ONNX classifier on this machine's CPU."""

import time
from collections.abc import Callable
from pathlib import Path

import torch

from ...core.chunks import rows_to_run
from ...core.runtime import callers_session
from ...core.storage import PathLike
from ...protos.errors import BadFile


class OnnxFile:
    """Its outputs are scores, and then any hints."""

    def __init__(self, source: PathLike | bytes, threads: int | None = None) -> None:
        self._name = "the model" if isinstance(source, bytes) else str(source)
        if not isinstance(source, bytes) and not Path(source).is_file():
            raise BadFile(f"cannot load {source}: there is no such file")
        try:
            found = source if isinstance(source, bytes) else Path(source)
            self._session = callers_session(found, torch.device("cpu"), threads)
        except Exception as error:
            raise BadFile(f"cannot load {self._name}: {error}") from None

    def __call__(self, x: torch.Tensor) -> list[torch.Tensor]:
        name, parts = self._session.get_inputs()[0].name, x.split(rows_to_run(x))
        try:
            results = [self._session.run(None, {name: part.numpy(force=True)}) for part in parts]
            return [torch.cat([*map(torch.from_numpy, output)]) for output in zip(*results, strict=True)]
        except Exception as error:
            raise BadFile(f"{self._name} fails on rows of shape {list(x.shape[1:])}: {error}") from None


def seconds_a_row(run: Callable[[torch.Tensor], object], x: torch.Tensor, seconds: float = 0.2) -> float:
    """The median over batches of `x`, after one to warm up."""
    run(x)
    times: list[float] = []
    until = time.perf_counter() + seconds
    while (began := time.perf_counter()) < until or len(times) < 3:
        run(x)
        times.append(time.perf_counter() - began)
    return sorted(times)[len(times) // 2] / len(x)
