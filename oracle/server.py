"""Starting and stopping an oracle."""

import ipaddress
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import grpc

from ..core.storage import PathLike
from ..protos import oracle_pb2_grpc
from ..protos.errors import BadModel, InvalidArgument
from .ledger import Ledger
from .model import Model, load
from .service import Service
from .settings import OracleSettings, read_settings

_HANDLERS = 16
_OPTIONS = (
    ("grpc.so_reuseport", 0),  # else a second oracle would silently share the port
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),  # clients ping during long queries
)


class Server:
    """A running oracle. Leaving its `with` block stops it."""

    def __init__(self, settings: OracleSettings) -> None:
        host = listening_host(settings)
        self.models: dict[str, Model] = {name: load(name, model) for name, model in settings.models.items()}
        self._ledger = Ledger(settings.budget)
        self._handlers = ThreadPoolExecutor(_HANDLERS, "zoracle-call")
        self._server = grpc.server(self._handlers, options=_OPTIONS)
        oracle_pb2_grpc.add_OracleServicer_to_server(Service(self.models, self._ledger), self._server)
        try:
            self.address = f"{host}:{self._server.add_insecure_port(settings.listen)}"
        except RuntimeError:
            raise InvalidArgument(f"cannot listen on {settings.listen}; is the port in use?") from None
        self._server.start()

    @property
    def spent(self) -> int:
        """Evaluations charged to all callers."""
        return self._ledger.spent

    def wait(self) -> None:
        self._server.wait_for_termination()

    def stop(self, grace: float = 0.0) -> None:
        """Refuse new calls, and cancel those still running after `grace` seconds."""
        self._server.stop(grace).wait()
        self._handlers.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def serve(source: PathLike, **options: Any) -> Server:
    """Serve an ONNX file or an `oracle.toml`, and return once ready; by default on a free loopback port.

    `options` are the settings in docs/hosting.md, such as `tunable="head.*"` and `budget=10**7`.
    """
    return Server(read_settings(source, options))


def listening_host(settings: OracleSettings) -> str:
    """The host of `listen`. The oracle checks no caller's identity, so by default only its own machine may call."""
    host, _, port = settings.listen.rpartition(":")
    if not host or not port.isascii() or not port.isdigit() or int(port) > 65535:
        raise BadModel(f"listen is {settings.listen!r}; write HOST:PORT, such as 127.0.0.1:50051")
    try:
        local = host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        local = False
    if not local and not settings.behind_proxy:
        raise BadModel(
            f"listening on {host} would let anyone on the network query the model, unencrypted; "
            "use 127.0.0.1, or set behind_proxy if a proxy in front provides TLS and access control"
        )
    return host
