"""The device that a model runs on, and how much to give it at once."""

import contextlib
import functools
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import psutil
import torch

from ..core.devices import tried_device, without_tf32
from ..core.messages import first_line
from ..core.runtime import NoCuda, openmp_release, shrink_arena
from ..protos.errors import Unreachable
from .allocator import keep_freed_memory

T = TypeVar("T")

DEVICE_FAILED = "the oracle's GPU has failed, and it answers nothing until it is restarted"

# On a CPU, smaller tensors do not pay for their calls from Python, and larger ones leave the cache.
_CPU_VALUES = 4 << 20
_DEFAULT_MEMORY = 6 << 30
_AMPLE_STACK, _LARGEST_STACK = 8, 1024
# Unfused rules keep about this many float32 tensors alive beside the largest one.
_TEMPORARIES = 7
# A plain pass frees each tensor once it has been read.
_PLAIN_TEMPORARIES = 3
# A pass over so many values, weights included, takes some hundredths of a second on a CPU.
_LIGHT_VALUES = 4 << 20

# As the C++ and CUDA runtimes, torch, ONNX Runtime, cuBLAS and cuDNN put it.
_OUT_OF_MEMORY = re.compile(
    "out of memory|not enough memory|(can't|cannot|failed to) allocate memory|bad.alloc|alloc(ation)?.failed"
    "|MemoryAllocation|is smaller than requested bytes",
    re.IGNORECASE,
)
# The GPUs that this process can never use again, and why.
_failures: dict[torch.device, str] = {}


@dataclass(frozen=True)
class Hardware:
    """`memory` is for all the work on one model, in bytes, beyond its weights.

    An eighth is for cached offsets, a quarter for the unprobed passes of queries in progress, and the rest for the one
    stack that is running. A single pass may take more than its quarter, from the stack's share.

    `notes` give the cause, if auto left a GPU for the CPU.
    """

    device: torch.device
    memory: int
    notes: tuple[str, ...] = ()

    @staticmethod
    def choose(asked: str, memory: int | None) -> "Hardware":
        device, fall_back = tried_device(asked)
        free = psutil.virtual_memory().available if device.type == "cpu" else torch.cuda.mem_get_info(device)[0]
        return Hardware(device, memory or min(_DEFAULT_MEMORY, free // 2), (fall_back,) if fall_back else ())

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

    def rows_that_fit(self, largest: int, kept: int, *, probed: bool) -> int:
        """The most rows in one pass, when each has tensors of up to `largest` values and keeps `kept` for probes."""
        temporaries = _TEMPORARIES if probed else _PLAIN_TEMPORARIES
        return (self.memory - self.for_offsets) // (4 * (largest * (1 + temporaries) + kept))

    def is_light(self, values: int) -> bool:
        """Whether work over so many values may run beside other work: it ends soon, and takes little of the memory."""
        return self.device.type == "cpu" and values <= min(_LIGHT_VALUES, self.memory // 32)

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

    def compute_here(self, work: Callable[[], T]) -> T:
        """Run light work on this thread if the device is a CPU, so that it waits for no other."""
        release = openmp_release()
        if self.device.type != "cpu" or release is None:
            return self.compute(work)
        keep_freed_memory()
        try:
            return work()
        finally:
            release()

    def compute(self, work: Callable[[], T]) -> T:
        """Run `work` on the one thread that computes, in turn with other callers."""
        return _worker().submit(work if self.device.type == "cpu" else lambda: self._on_gpu(work)).result()

    def release_memory(self) -> None:
        """After running out: torch and ONNX Runtime each keep freed GPU memory that the other cannot use."""
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
            with contextlib.suppress(NoCuda):  # then the runtime is on the CPU, and holds none
                shrink_arena(self.device)

    def _on_gpu(self, work: Callable[[], T]) -> T:
        if self.device in _failures:
            raise Unreachable(DEVICE_FAILED)
        try:
            with torch.cuda.device(self.device), without_tf32(self.device):
                return work()
        except Exception:
            # A fatal error comes in many words, from either library. What marks it is that every later call fails too.
            try:
                torch.cuda.synchronize(self.device)
            except RuntimeError as fatal:
                _failures[self.device] = f"{self.device} has failed: {first_line(fatal)}"
            # This query may be the cause, so it keeps its own error, which no client takes to another replica.
            raise


def failure_of(device: torch.device | str) -> str | None:
    """The error, if there was one, after which only a new process can use the device."""
    return _failures.get(torch.device(device))


def is_out_of_memory(error: BaseException) -> bool:
    """Only Python and torch's GPU allocator have an exception of their own for it."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


@functools.cache
def _worker() -> ThreadPoolExecutor:
    # Every thread that calls torch gets a team of OpenMP threads of its own, and the teams slow each other.
    return ThreadPoolExecutor(1, "zoracle-compute", keep_freed_memory)
