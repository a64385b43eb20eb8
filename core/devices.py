"""Which device to compute on, copying to it, seeding it, and keeping its float32 exact."""

import contextlib
import functools
import re
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..protos.errors import BadModel
from .choices import DEVICES
from .messages import first_line

_CPU = torch.device("cpu")
# The kernel's driver makes this, so it shows a GPU even where CUDA's libraries cannot be found.
_DRIVER_FILE = Path("/dev/nvidiactl")


def chosen_device(asked: str) -> torch.device:
    """`asked` is auto, cpu, cuda or cuda:N. Only auto may settle for the CPU, and it warns if a GPU does not work."""
    device, fall_back = tried_device(asked)
    if fall_back:
        warnings.warn(fall_back, stacklevel=2)
    return device


def tried_device(asked: str) -> tuple[torch.device, str | None]:
    """The device, on which torch has run a convolution; and the cause, if auto left a GPU for the CPU."""
    if not re.fullmatch(DEVICES, asked):
        raise BadModel(f"device is {asked!r}; use auto, cpu, cuda or cuda:N")
    if asked == "cpu":
        return _CPU, None
    device = torch.device("cuda", int(asked.partition(":")[2] or 0))
    count = torch.cuda.device_count()
    if device.index >= count and (count or not _DRIVER_FILE.exists()):
        if asked == "auto":
            return _CPU, None
        raise BadModel(f"device {asked} was asked for, but torch finds {count} GPUs; use auto")
    try:
        _try_torch(device)
    except (RuntimeError, AssertionError, OSError) as error:  # a build without CUDA asserts
        cause = f"torch cannot use {device}: {first_line(error)}"
        if asked == "auto":
            return _CPU, f"it runs on the CPU, because {cause}"
        raise BadModel(f"device {asked} was asked for, but {cause}") from None
    return device, None


@functools.cache
def _try_torch(device: torch.device) -> None:
    """A GPU can be listed and still not work. This needs the driver, torch's own kernels, cuDNN and cuBLAS."""
    x = torch.ones(2, 8, 4, 4, dtype=torch.float32, device=device)
    features = torch.conv2d(x, x).relu().flatten(1)
    if not torch.allclose((features @ features).cpu().float(), torch.tensor(2.0 * 128**2).float(), rtol=1e-2):
        raise RuntimeError("a small convolution gave a wrong result")


def to_device(x: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    """`x.to(device)`, without waiting for a GPU's earlier work. A copy to the host waits, to be safe to read."""
    return x.to(device, non_blocking=torch.device(device).type == "cuda")


@contextlib.contextmanager
def seeded(seed: int, device: torch.device = _CPU) -> Iterator[None]:
    """Seeds torch's own generators, of the CPU and of `device`, and then puts them back as they were."""
    seed %= 1 << 64
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index or 0].manual_seed(seed)
        yield


class _Tf32Switches:
    """They belong to the process, so the first thread in turns them off, and the last one out puts them back."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._restore = contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._restore.enter_context(self._off())
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._restore.close()

    @staticmethod
    @contextlib.contextmanager
    def _off() -> Iterator[None]:
        # torch has an old and a new set of switches, and reading an old one fails if the two disagree.
        cudnn: Any = torch.backends.cudnn
        matmul = torch.backends.cuda.matmul
        kinds = cudnn.conv, cudnn.rnn
        before = [kind.fp32_precision for kind in kinds]
        products = matmul.fp32_precision == "tf32"
        cudnn.allow_tf32 = matmul.allow_tf32 = False
        for kind in kinds:
            kind.fp32_precision = "ieee"
        try:
            yield
        finally:
            cudnn.allow_tf32 = before[0] == "tf32"
            matmul.allow_tf32 = products
            for kind, precision in zip(kinds, before, strict=True):
                kind.fp32_precision = precision


_TF32 = _Tf32Switches()


def without_tf32(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """For whatever takes differences on `device`: TF32 rounds far more than a probe moves."""
    return _TF32 if device.type == "cuda" else contextlib.nullcontext()
