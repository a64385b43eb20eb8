"""Which device to compute on, and seeding it."""

import contextlib
import re
from collections.abc import Iterator

import torch

from ..protos.errors import BadModel

DEVICES = r"^(auto|cpu|cuda(:\d{1,2})?)$"
_CPU = torch.device("cpu")


def chosen_device(asked: str) -> torch.device:
    """`asked` is auto, cpu, cuda or cuda:N. Only auto may settle for the CPU."""
    if not re.fullmatch(DEVICES, asked):
        raise BadModel(f"device is {asked!r}; use auto, cpu, cuda or cuda:N")
    if asked == "cpu" or (asked == "auto" and not torch.cuda.is_available()):
        return _CPU
    device = torch.device("cuda", int(asked.partition(":")[2] or 0))
    if device.index >= torch.cuda.device_count():
        raise BadModel(f"device {asked} was asked for, but torch finds {torch.cuda.device_count()} GPUs; use auto")
    return device


@contextlib.contextmanager
def seeded(seed: int, device: torch.device = _CPU) -> Iterator[None]:
    """Seeds torch's own generators, of the CPU and of `device`, and then puts them back as they were."""
    seed %= 1 << 64
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index or 0].manual_seed(seed)
        yield
