"""Opening an ONNX Runtime session on the device that was asked for, and on no other."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .messages import first_line

# The operators whose second input holds indices, which only the CPU's kernels check.
UNCHECKED_ON_CUDA = ("Gather", "GatherElements", "GatherND", "Scatter", "ScatterElements", "ScatterND")

_CUDA = "CUDAExecutionProvider"
_SOFT_PAUSE = 1  # from omp.h
# It needs cuDNN, cuBLAS and the runtime's own kernels, which are built for some architectures only.
_TRIAL = """<ir_version: 8, opset_import: ["" : 17]>
trial (float[2, 8, 4, 4] x) => (float[2, 2] y) { c = Conv(x, x) a = Abs(c) f = Flatten(a) y = MatMul(f, f) }"""


class NoCuda(Exception):
    """ONNX Runtime cannot use the GPU that was asked for."""


@functools.cache
def openmp_release() -> Callable[[], object] | None:
    """The function that ends the OpenMP threads which torch has started for the calling thread, if there is one."""
    pause = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None) if sys.platform == "linux" else None
    return functools.partial(pause, _SOFT_PAUSE) if pause else None


@functools.cache
def _session_type() -> Any:
    import onnxruntime

    # After their work, torch's threads spin for some milliseconds, on the cores that the runtime is about to need.
    rest = openmp_release() or (lambda: None)

    class Session(onnxruntime.InferenceSession):  # type: ignore[misc]
        def run(self, *arguments: Any) -> Any:
            rest()
            return super().run(*arguments)

        def run_with_iobinding(self, *arguments: Any) -> None:
            rest()
            super().run_with_iobinding(*arguments)

    return Session


def runtime_session(source: bytes | Path, options: Any, device: torch.device, *, queued: bool = False) -> Any:
    """It takes turns with torch: neither keeps threads spinning while the other works.

    On a GPU, `queued` sessions share one stream and one arena, and must run within `in_turn`, one at a time.
    """
    if device.type == "cuda":
        _trial_session(device)
    return _opened(source, options, device, queued)


def _opened(source: bytes | Path, options: Any, device: torch.device, queued: bool) -> Any:
    options.add_session_config_entry("session.force_spinning_stop", "1")
    providers: list[Any] = ["CPUExecutionProvider"]
    if device.type == "cuda":
        # TF32 would round far more than a probe moves.
        cuda = {"device_id": device.index, "use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"}
        if queued:
            cuda["user_compute_stream"] = str(_stream(device).cuda_stream)
            # A graph may be cut into hundreds of sessions. Their weights stay out of the arena, so that it can shrink.
            options.add_session_config_entry("session.use_env_allocators", "1")
            options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
        providers.insert(0, (_CUDA, cuda))
    # With its fallback on, the runtime prints a failure and tries again on the CPU.
    session = _session_type()(source, options, providers, enable_fallback=False)
    if device.type == "cuda" and _CUDA not in session.get_providers():
        raise NoCuda("its CUDA provider did not start")
    return session


@functools.cache
def _trial_session(device: torch.device) -> Any:
    """A session that has run a convolution on the GPU."""
    import onnx.parser
    import onnxruntime as ort  # only now: a client without a front-end never needs it

    if _CUDA not in ort.get_available_providers():
        raise NoCuda("this build of ONNX Runtime has no CUDA provider; install onnxruntime-gpu in its place")
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    try:
        _register_arena(device)
        session = _opened(onnx.parser.parse_model(_TRIAL).SerializeToString(), options, device, queued=True)
        _run_trial(session, device, ort.RunOptions())
    except Exception as error:
        raise NoCuda(
            f"ONNX Runtime cannot use {device}; it needs the CUDA and cuDNN that it was built for, and kernels for "
            f"this GPU: {first_line(error)}"
        ) from error
    return session


@functools.cache
def _register_arena(device: torch.device) -> None:
    """Make the arena that queued sessions share. The runtime refuses a second one, as after a trial that failed."""
    import onnxruntime as ort

    memory = ort.OrtMemoryInfo("Cuda", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, device.index, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator_v2(_CUDA, memory, {}, ort.OrtArenaCfg(0, -1, -1, -1))  # all defaults


def _run_trial(session: Any, device: torch.device, options: Any) -> None:
    with in_turn(device):
        (found,) = session.run(None, {"x": np.ones((2, 8, 4, 4), np.float32)}, options)
    if not np.allclose(found, 2 * 128**2, rtol=1e-3):
        raise NoCuda("a small convolution gave a wrong result")


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    # torch's default stream has the handle 0, which the runtime takes to mean that it was given none.
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def in_turn(device: torch.device) -> Iterator[None]:
    """On the GPU, queued runs follow torch's earlier work and precede its later work. The host waits for neither."""
    torchs = torch.cuda.current_stream(device)
    _stream(device).wait_stream(torchs)
    try:
        yield
    finally:
        torchs.wait_stream(_stream(device))


def shrink_arena(device: torch.device) -> None:
    """Give back the GPU memory that queued sessions have finished with. The runtime does that only after a run."""
    import onnxruntime as ort

    options = ort.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", f"gpu:{device.index}")
    _run_trial(_trial_session(device), device, options)


def callers_session(source: bytes | Path, device: torch.device, threads: int | None = None) -> Any:
    """For a whole network beside torch: it is quiet, and has as many threads."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, threads or torch.get_num_threads()
    return runtime_session(source, options, device)
