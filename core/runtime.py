"""Opening an ONNX Runtime session on the device that was asked for, and on no other."""

import ctypes
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

_CUDA = "CUDAExecutionProvider"
_SOFT_PAUSE = 1  # from omp.h


class NoCuda(Exception):
    """ONNX Runtime gave a CPU session where a CUDA one was asked for."""


@functools.cache
def _session_type() -> Any:
    import onnxruntime

    # After their work, torch's threads spin for some milliseconds, on the cores that the runtime is about to need.
    pause = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None) if sys.platform == "linux" else None
    rest: Callable[[], object] = functools.partial(pause, _SOFT_PAUSE) if pause else lambda: None

    class Session(onnxruntime.InferenceSession):  # type: ignore[misc]
        def run(self, *arguments: Any) -> Any:
            rest()
            return super().run(*arguments)

        def run_with_iobinding(self, *arguments: Any) -> None:
            rest()
            super().run_with_iobinding(*arguments)

    return Session


def runtime_session(source: bytes | Path, options: Any, device: torch.device) -> Any:
    """It takes turns with torch: neither keeps threads spinning while the other works."""
    import onnxruntime  # only now: a client without a front-end never needs it

    options.add_session_config_entry("session.force_spinning_stop", "1")
    providers: list[Any] = ["CPUExecutionProvider"]
    if device.type == "cuda":
        if _CUDA not in onnxruntime.get_available_providers():
            raise NoCuda("this build of ONNX Runtime has no CUDA provider; install onnxruntime-gpu in its place")
        # TF32 would round far more than a probe moves.
        cuda = {"use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC", "arena_extend_strategy": "kSameAsRequested"}
        providers.insert(0, (_CUDA, {"device_id": device.index, **cuda}))
    # With its fallback on, the runtime prints a failure and tries again on the CPU.
    session = _session_type()(source, options, providers, enable_fallback=False)
    if device.type == "cuda" and _CUDA not in session.get_providers():
        raise NoCuda(
            "ONNX Runtime could not start its CUDA provider; it needs the CUDA and cuDNN that it was built for"
        )
    return session


def callers_session(source: bytes | Path, device: torch.device, threads: int | None = None) -> Any:
    """For a whole network beside torch: it is quiet, and has as many threads."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, threads or torch.get_num_threads()
    return runtime_session(source, options, device)
