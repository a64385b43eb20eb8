"""Servers as processes of their own, on loopback, for as long as a benchmark needs them."""

import contextlib
import json
import multiprocessing
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import torch

from ..client import Unreachable, ZoracleError, connect
from ..oracle import serve
from ..oracle.hardware import Hardware
from ..oracle.ledger import PERMISSIONS, Database, Keys
from ..oracle.server.scheduler import freeze_imports
from ..protos.errors import InvalidArgument

_START_SECONDS = 60


def keyed(model: Path) -> tuple[dict[str, Any], str]:
    """Settings for a model with keys and a durable ledger beside it, and a key with a budget."""
    ledger = str(model.with_suffix(".ledger"))
    with Database(ledger) as database:
        return {"keys": True, "ledger": ledger}, Keys(database).create("bench", [model.stem], PERMISSIONS, 1 << 60)


@contextlib.contextmanager
def oracle(
    model: Path, core: int | None = None, busy: Any = None, **options: Any
) -> Iterator[tuple[str, psutil.Process]]:
    """Its address and its process, which is pinned to `core` if that is given.

    To a shared `busy` value, it adds the seconds for which its engine computes.
    """
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(model, core, busy, options, theirs))
    process.start()
    theirs.close()
    try:
        if isinstance(address := ours.recv(), ZoracleError):
            raise address
        yield address, psutil.Process(process.pid)
    finally:
        ours.close()
        process.join()


@contextlib.contextmanager
def mlserver(program: Path, runtime: Path, model: Path, row: Mapping[str, Sequence[int]]) -> Iterator[str]:
    """The address of MLServer, serving `model` by the class OnnxModel in the file `runtime`."""
    folder, ports = model.parent, {"grpc_port": _free_port(), "http_port": _free_port()}
    settings = {"host": "127.0.0.1", "metrics_endpoint": None, "parallel_workers": 0, "debug": False}
    served = {"name": model.stem, "implementation": "runtime.OnnxModel", "parameters": {"uri": model.name}}
    (folder / "settings.json").write_text(json.dumps(settings | ports))
    (folder / "model-settings.json").write_text(json.dumps(served))
    try:
        shutil.copy(runtime, folder / "runtime.py")
        quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = subprocess.Popen([program.absolute(), "start", "."], cwd=folder, **quiet)
    except OSError as error:
        raise InvalidArgument(f"cannot start MLServer: {error}") from None
    address, deadline = f"127.0.0.1:{ports['grpc_port']}", time.monotonic() + _START_SECONDS
    try:
        while not _answers(address, model.stem, row):
            if process.poll() is not None or time.monotonic() > deadline:
                raise Unreachable(f"{program} did not come to serve the model; it needs onnxruntime installed")
            time.sleep(0.2)
        yield address
    finally:
        process.terminate()
        process.wait()


def _serve(model: Path, core: int | None, busy: Any, options: dict[str, Any], pipe: Connection) -> None:
    if core is not None:
        psutil.Process().cpu_affinity([core])
        torch.set_num_threads(1)
    if busy is not None:
        _time_the_engine(busy)
    freeze_imports()
    try:
        with serve(model, **options) as server, contextlib.suppress(EOFError):
            pipe.send(server.address)
            pipe.recv()
    except ZoracleError as error:
        pipe.send(error)


def _time_the_engine(busy: Any) -> None:
    """On the thread that computes, so that waiting for it does not count. The process is the benchmark's own."""
    compute = Hardware.compute

    def timed(work: Callable[[], Any]) -> Any:
        began = time.perf_counter()
        try:
            return work()
        finally:
            busy.value += time.perf_counter() - began

    mock.patch.object(Hardware, "compute", lambda hardware, work: compute(hardware, lambda: timed(work))).start()


def _answers(address: str, model: str, row: Mapping[str, Sequence[int]]) -> bool:
    try:
        connect(address, model=model, key="", input_shape=row, output_kind="logits").close()
    except ZoracleError:
        return False
    return True


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listening:
        return int(listening.getsockname()[1])
