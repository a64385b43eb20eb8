"""The device that a model runs on, and how much to give it at once."""

import contextlib
import ctypes
import functools
import platform
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import psutil
import torch

from ..core.devices import chosen_device

T = TypeVar("T")

# On a CPU, smaller tensors do not pay for their calls from Python, and larger ones leave the cache.
_CPU_VALUES = 4 << 20
_DEFAULT_MEMORY = 6 << 30
_AMPLE_STACK, _LARGEST_STACK = 8, 1024
# Unfused rules keep about this many float32 tensors alive beside the largest one.
_TEMPORARIES = 7


@dataclass(frozen=True)
class Hardware:
    """`memory` is for all the work on one model, in bytes, beyond its weights.

    An eighth is for cached offsets, a quarter for the unprobed passes of queries in progress, and the rest for the one
    stack that is running. A single pass may take more than its quarter, from the stack's share.
    """

    device: torch.device
    memory: int

    @staticmethod
    def choose(asked: str, memory: int | None) -> "Hardware":
        device = chosen_device(asked)
        if device.type == "cpu":
            return Hardware(device, memory or min(_DEFAULT_MEMORY, psutil.virtual_memory().available // 2))
        return Hardware(device, memory or min(_DEFAULT_MEMORY, torch.cuda.mem_get_info(device)[0] // 2))

    @property
    def for_offsets(self) -> int:
        return self.memory // 8

    @property
    def for_passes(self) -> int:
        return self.memory // 4

    @property
    def fast_dtype(self) -> torch.dtype:
        """The narrowest type in which this device's convolutions are faster than in float32."""
        if self.device.type == "cuda":
            return torch.float16
        return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32

    def stack(self, largest: int, besides: int = 0, *, kept: int = 0, rounds: int = 1) -> int:
        """How many probes to run at once, when each has tensors of up to `largest` values, and keeps `besides` more.

        Together they must fit the memory, beside the values that their pass has `kept`; and a CPU's cache, in so many
        `rounds`.
        """
        room = self.memory - self.for_offsets - max(self.for_passes, 4 * kept)
        fitting = room // (4 * (largest * (1 + _TEMPORARIES) + besides))
        if self.device.type == "cpu":
            fitting = min(fitting, rounds * max(1, _CPU_VALUES // max(largest, besides // 4)))
        return max(1, min(fitting, _LARGEST_STACK))

    def rows_that_fit(self, largest: int, kept: int) -> int:
        """The most rows in one pass, when each has tensors of up to `largest` values and keeps `kept` for probes."""
        return (self.memory - self.for_offsets) // (4 * (largest * (1 + _TEMPORARIES) + kept))

    def rows(self, largest: int, kept: int, probes: int, besides: int) -> int:
        """How many independent rows to run at once, leaving room for a stack.

        So many `probes` can share their products, and each makes `besides` more values anew for every chunk of rows.
        """
        fitting = self.for_passes // (4 * (largest * (1 + _TEMPORARIES) + kept))
        if self.device.type == "cpu":
            # A stack reads the base values once, so few rows under many probes beat many rows under one.
            stack = 1 << min(max(1, probes), _AMPLE_STACK).bit_length() - 1
            fitting = min(fitting, max(_CPU_VALUES, besides) // (largest * stack))
        return max(1, fitting)

    def compute(self, work: Callable[[], T]) -> T:
        """Run `work` on the one thread that computes, in turn with other callers."""

        def exactly() -> T:
            with _without_tf32() if self.device.type == "cuda" else contextlib.nullcontext():
                return work()

        return _worker().submit(exactly).result()


@functools.cache
def _worker() -> ThreadPoolExecutor:
    # Every thread that calls torch gets a team of OpenMP threads of its own, and the teams slow each other.
    return ThreadPoolExecutor(1, "zoracle-compute", _keep_freed_memory)


def _keep_freed_memory() -> None:
    """By default glibc hands each large tensor back to the system, and faulting the next one in can double a pass."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold, arena_max = -1, -2, -3, -8  # from malloc.h
        # With an arena for each thread, every call's thread would keep the largest request that it had seen.
        settings = {trim_threshold: 512 << 20, top_pad: 64 << 20, mmap_threshold: 32 << 20, arena_max: 2}
        for parameter, size in settings.items():
            ctypes.CDLL(None).mallopt(parameter, size)


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    """TF32 rounds far more than a probe moves. The switches belong to the process, so they are put back."""
    # torch has an old and a new set of switches, and reading an old one fails if the two disagree.
    cudnn: Any = torch.backends.cudnn
    matmul, kinds = torch.backends.cuda.matmul, (cudnn.conv, cudnn.rnn)
    before, products = [kind.fp32_precision for kind in kinds], matmul.fp32_precision == "tf32"
    cudnn.allow_tf32 = matmul.allow_tf32 = False
    for kind in kinds:
        kind.fp32_precision = "ieee"
    try:
        yield
    finally:
        cudnn.allow_tf32, matmul.allow_tf32 = before[0] == "tf32", products
        for kind, precision in zip(kinds, before, strict=True):
            kind.fp32_precision = precision
