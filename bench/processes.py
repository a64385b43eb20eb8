"""Servers as processes of their own, on loopback, for as long as a benchmark needs them."""

import contextlib
import json
import multiprocessing
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
import torch

from ..client import Unreachable, ZoracleError, connect
from ..oracle import serve
from ..oracle.ledger import PERMISSIONS, Database, Keys
from ..protos.errors import InvalidArgument

_START_SECONDS = 60


def keyed(model: Path) -> tuple[dict[str, Any], str]:
    """Settings for a model with keys and a durable ledger beside it, and a key with a budget."""
    ledger = str(model.with_suffix(".ledger"))
    with Database(ledger) as database:
        return {"keys": True, "ledger": ledger}, Keys(database).create("bench", [model.stem], PERMISSIONS, 1 << 60)


@contextlib.contextmanager
def oracle(model: Path, core: int | None = None, **options: Any) -> Iterator[tuple[str, psutil.Process]]:
    """Its address and its process, which is pinned to `core` if that is given."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(model, core, options, theirs))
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


def _serve(model: Path, core: int | None, options: dict[str, Any], pipe: Connection) -> None:
    if core is not None:
        psutil.Process().cpu_affinity([core])
        torch.set_num_threads(1)
    try:
        with serve(model, **options) as server, contextlib.suppress(EOFError):
            pipe.send(server.address)
            pipe.recv()
    except ZoracleError as error:
        pipe.send(error)


def _answers(address: str, model: str, row: Mapping[str, Sequence[int]]) -> bool:
    try:
        connect(address, model=model, key="", input_shape=row, output_kind="logits").close()
    except ZoracleError:
        return False
    return True


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listening:
        return int(listening.getsockname()[1])
