"""An oracle as a process: its log, and the signals that reload and drain it."""

import logging
import queue
import signal
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from ...oracle import Server
    from ...oracle.private.catalog import PrivateReport
    from ...oracle.server.check import ModelReport

Level = Literal["debug", "info", "warning", "error"]
RELOAD: int | None = getattr(signal, "SIGHUP", None)  # Windows has none
# A signal may reach another thread, and then its handler runs only when this one wakes.
WAKE_SECONDS = 0.2


@dataclass(frozen=True)
class Started:
    address: str
    metrics: str | None
    models: list["ModelReport"]
    private: list["PrivateReport"]


def run(
    source: Path,
    settings: dict[str, Any],
    level: Level,
    ready: Callable[[Started], None],
    wanted: Callable[[], bool] = lambda: True,
) -> None:
    """Serve until a signal says to stop, or until it is no longer `wanted`. If a GPU fails, exit with 1."""
    signals = caught(RELOAD)  # else one that came during loading would end the process

    from ... import oracle
    from ...oracle.private.catalog import private_report
    from ...oracle.server.check import model_report
    from ...oracle.server.monitoring import note
    from ...oracle.server.scheduler import freeze_imports

    freeze_imports()
    start_log(level)
    with ThreadPoolExecutor(1, "zoracle-reload") as reloads, oracle.serve(source, **settings) as server:
        caught(signal.SIGTERM, signal.SIGINT, into=signals)
        private = [private_report(one, server.oracle.database) for one in server.oracle.private.values()]
        started = Started(server.address, server.metrics_address, [*map(model_report, server.models.values())], private)
        served = [(one.description, one.notes) for one in started.models]
        for about, notes in served + [(one.description.model, one.notes) for one in private]:
            fields = {"model": about.name, "version": about.version, "device": about.device, "path": about.path}
            note(logging.INFO, "serving", exc_info=False, address=server.address, **fields, notes=notes)
        ready(started)
        reload: Future[None] = Future()
        while wanted() and not server.oracle.failure and (number := next_signal(signals)) in (None, RELOAD):
            if number is not None:
                reload.cancel()  # one that has not begun would read the same files as this
                reload = reloads.submit(_reload, server)
        reload.cancel()
        note(logging.INFO, "draining", address=server.address)
        server.stop(server.oracle.settings.drain_seconds)
        if failure := server.oracle.failure:
            note(logging.CRITICAL, "stopped", address=server.address, cause=failure)
            raise SystemExit(1)
        note(logging.INFO, "stopped", address=server.address)


def start_log(level: Level) -> None:
    from ...oracle.server.monitoring import JsonLines, log

    handler = logging.StreamHandler()
    handler.setFormatter(JsonLines())
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    log.setLevel(level.upper())


def caught(*numbers: int | None, into: "queue.SimpleQueue[int] | None" = None) -> "queue.SimpleQueue[int]":
    """A queue that these signals go to."""
    signals = queue.SimpleQueue() if into is None else into
    for number in filter(None, numbers):
        signal.signal(number, lambda number, _: signals.put(number))
    return signals


def next_signal(signals: "queue.SimpleQueue[int]") -> int | None:
    try:
        return signals.get(timeout=WAKE_SECONDS)
    except queue.Empty:
        return None


def _reload(server: "Server") -> None:
    from ...oracle.server.monitoring import note
    from ...protos.errors import ZoracleError

    try:
        server.reload()
    except Exception as error:
        note(logging.ERROR, "reload failed", exc_info=not isinstance(error, ZoracleError), cause=str(error))
