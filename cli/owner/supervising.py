"""One oracle process for each device, on consecutive ports, sharing one ledger."""

import contextlib
import logging
import multiprocessing
import os
import signal
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import typer

from .. import failures
from . import running
from .running import Level, Started


def run(source: Path, settings: dict[str, Any], level: Level, ready: Callable[[Started], None], devices: str) -> None:
    """If one process dies, all stop, with an error: restarting is for systemd or Kubernetes."""
    signals = running.caught(running.RELOAD)

    from ...oracle.server.monitoring import note
    from ...oracle.settings import read_settings

    running.start_log(level)
    read, chosen = read_settings(source, settings), _devices(devices, settings)
    with contextlib.ExitStack() as stack:
        ledger = read.ledger or Path(stack.enter_context(tempfile.TemporaryDirectory()), "ledger")
        processes: list[BaseProcess] = []
        stack.callback(_stop, processes)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        pipes = []
        for number, device in enumerate(chosen):
            own = {"listen": _later(read.listen, number), "metrics": _later(read.metrics, number), "device": device}
            # A forked process could use neither CUDA nor gRPC.
            context = multiprocessing.get_context("spawn")
            receiving, sending = context.Pipe(duplex=False)
            arguments = source, settings | own | {"ledger": ledger}, level, sending, chosen.count("cpu")
            (child := context.Process(target=_replica, args=arguments)).start()
            sending.close()
            processes.append(child)
            pipes.append(receiving)
        started = [*map(_started, pipes, chosen)]
        running.caught(signal.SIGTERM, signal.SIGINT, into=signals)
        metrics = ",".join(one.metrics for one in started if one.metrics) or None
        ready(Started(",".join(one.address for one in started), metrics, started[0].models, started[0].private))
        while (received := running.next_signal(signals)) in (None, running.RELOAD):
            for process, device in zip(processes, chosen, strict=True):
                if not process.is_alive() or process.pid is None:
                    note(logging.ERROR, "replica ended", device=device, exit_code=process.exitcode)
                    raise typer.Exit(1)
                if received is not None:
                    os.kill(process.pid, received)


def _devices(asked: str, settings: dict[str, Any]) -> list[str]:
    import torch

    from ...protos.errors import InvalidArgument

    if "device" in settings:
        raise InvalidArgument("give --device or --devices, not both")
    if asked != "all":
        return [device.strip() for device in asked.split(",")]
    if not torch.cuda.device_count():
        raise InvalidArgument("--devices all runs a process for each GPU, and torch finds none")
    return [f"cuda:{number}" for number in range(torch.cuda.device_count())]


def _later(address: str | None, number: int) -> str | None:
    """Port 0 stays: each process finds a free one."""
    from ...protos.addresses import host_and_port

    if address is None:
        return None
    host, port = host_and_port(address, "an address to listen on")
    return f"{host}:{port and port + number}"


def _replica(source: Path, settings: dict[str, Any], level: Level, pipe: Connection, on_cpu: int) -> None:
    running.caught(running.RELOAD)

    import torch

    parent, device = multiprocessing.parent_process(), settings["device"]
    assert parent is not None
    if device == "cpu":
        torch.set_num_threads(max(1, torch.get_num_threads() // on_cpu))
    try:
        running.run(source, settings, level, pipe.send, parent.is_alive)
    except Exception as error:
        if not (problems := failures.problems(error)):
            raise
        pipe.send(problems)


def _started(pipe: Connection, device: str) -> Started:
    from ...protos.errors import BadModel

    try:
        report = pipe.recv()
    except EOFError:
        report = [f"the process for {device} ended before it was ready"]
    if not isinstance(report, Started):
        raise BadModel(*report)
    return report


def _stop(processes: list[BaseProcess]) -> None:
    for process in processes:
        process.terminate()
    for process in processes:
        process.join()
