"""How soon an oracle answers, and how its time and memory grow. Each oracle is a process of its own."""

import functools
import json
import os
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

import torch

from ...client import RemoteModel, connect
from .. import processes
from ..networks import ResNet
from .mix import standard_mix, thinned
from .models import MODELS
from .timing import least_seconds
from .work import ByCoordinates, ByInputs, Losses, Votes, Work

_ZORACLE = Path(sysconfig.get_path("scripts"), "zoracle")
_FIRST_PROBES, _CALLERS = 16, 16


@dataclass(frozen=True)
class Start:
    """Seconds from the command's start: to its help, to listening, and to 16 probes of 128 rows of ResNet-20."""

    help: float
    listening: float
    first_probes: float


@dataclass(frozen=True)
class Growth:
    """`tenfold` gives how many times as long ten times the work takes. The rest is in megabytes.

    `idle` is the oracle's size after one small query. `growth` is the most that it rose above that, under a `memory`
    setting, while 16 callers each had a query in progress whose pass alone takes half of it. Their `requests`
    come on top of that setting.
    """

    tenfold: dict[str, float]
    memory: float
    requests: float
    idle: float
    growth: float


def start(device: str) -> Start:
    subject = MODELS["resnet20-batch"]
    (helped,) = least_seconds(lambda: subprocess.run([_ZORACLE, "--help"], check=True, capture_output=True))
    with tempfile.TemporaryDirectory() as folder:
        file = subject.file(subject.network(), Path(folder, "model.onnx"))
        cold = os.environ | {"TORCHINDUCTOR_CACHE_DIR": folder, "TRITON_CACHE_DIR": folder, "CUDA_CACHE_PATH": folder}
        command = [str(_ZORACLE), "serve", str(file), "--tunable", "*", "--device", device, "--json"]
        work, batch, began = _mix(_FIRST_PROBES), subject.batch(128, 0), time.perf_counter()
        with subprocess.Popen(command, env=cold, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
            try:
                assert server.stdout is not None
                address, listening = json.loads(server.stdout.readline())["address"], time.perf_counter() - began
                with connect(address) as model:
                    work.asked(model, *batch)
                return Start(helped, listening, time.perf_counter() - began)
            finally:
                server.terminate()


def growth(memory: int) -> Growth:
    with tempfile.TemporaryDirectory() as folder:
        frozen, batched = (
            MODELS[name].file(MODELS[name].network(), Path(folder, f"{name}.onnx"))
            for name in ("resnet20", "resnet20-batch")
        )
        with processes.oracle(frozen, tunable="*", device="cpu") as (address, _), connect(address) as model:
            tenfold = _tenfold(model)
        with processes.oracle(batched, tunable="*", device="cpu", memory=memory) as (address, process):
            idle, peak = _sizes(address, lambda: process.memory_info().rss, rows := memory >> 22)
    requests = _CALLERS * MODELS["resnet20-batch"].batch(rows, 0)[0].nbytes
    return Growth(tenfold, memory / 1e6, requests / 1e6, idle / 1e6, (peak - idle) / 1e6)


def _mix(probes: int) -> Work:
    return ByCoordinates(thinned(standard_mix(ResNet(), torch.Generator().manual_seed(0)), probes))


def _tenfold(model: RemoteModel) -> dict[str, float]:
    def ratio(*sizes: tuple[Work, int]) -> float:
        asking = (functools.partial(work.asked, model, *MODELS["resnet20"].batch(rows, 0)) for work, rows in sizes)
        fewer, more = least_seconds(*asking)
        return more / fewer

    name = model.description.inputs[0].name
    pairs: dict[str, tuple[tuple[Work, int], tuple[Work, int]]] = {
        "weight probes": ((_mix(100), 16), (_mix(1000), 16)),
        "rows under weight probes": ((_mix(100), 16), (_mix(100), 160)),
        "input probes": ((ByInputs(32, name), 16), (ByInputs(320, name), 16)),
        "rows of losses": ((Losses(1), 512), (Losses(1), 5120)),
        "noisy draws": ((Votes(500), 1), (Votes(5000), 1)),
    }
    return {what: ratio(*sizes) for what, sizes in pairs.items()}


def _sizes(address: str, size: Callable[[], int], rows: int) -> tuple[int, int]:
    def ask(rows: int) -> None:
        with connect(address) as model:
            _mix(8).asked(model, *MODELS["resnet20-batch"].batch(rows, 0))

    ask(2)
    idle = peak = size()
    with ThreadPoolExecutor(_CALLERS) as threads:
        calls = [threads.submit(ask, rows) for _ in range(_CALLERS)]
        while wait(calls, 0.005).not_done:
            peak = max(peak, size())
    for call in calls:
        call.result()
    return idle, peak
