"""An oracle on a port of its own, with health, reflection and metrics."""

import contextlib
import logging
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import grpc
import prometheus_client
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from ...core.storage import PathLike
from ...protos.addresses import host_and_port
from ...protos.errors import BadModel, InvalidArgument, LedgerDown, ModelFailed
from ..model import Model
from ..settings import read_settings
from . import network, private_service, service
from .monitoring import note
from .oracle import Oracle

_HEALTH_THREADS = 4
_WATCH_SECONDS = 1.0


class Server:
    """A running oracle. Leaving its `with` block stops it."""

    def __init__(self, source: PathLike, options: Mapping[str, Any]) -> None:
        settings = read_settings(source, options)
        if problems := network.network_problems(settings):
            raise BadModel(*problems)
        self._stopped, self._spent = threading.Event(), 0
        with contextlib.ExitStack() as stack:
            self.oracle = stack.enter_context(Oracle(source, options, settings))
            threads = stack.enter_context(ThreadPoolExecutor(_HEALTH_THREADS, "zoracle-health"))
            self._server, self._health = grpc.server(threads, options=network.SERVER_OPTIONS), health.HealthServicer()
            self.oracle.add_to(self._server)
            health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
            self._add_reflection()
            self.metrics_address = settings.metrics and self._serve_metrics(settings.metrics, stack)
            self.address = self._listen(settings.listen, network.credentials(settings.tls))
            self._report_health(ledger_up=True, marks_kept=True, device_works=True)
            self._server.start()
            self._watcher = threading.Thread(target=self._watch, name="zoracle-watch", daemon=True)
            self._watcher.start()
            self._resources = stack.pop_all()

    @property
    def models(self) -> Mapping[str, Model]:
        return self.oracle.models

    @property
    def spent(self) -> int:
        """Evaluations charged to all callers, by every replica that shares the ledger, until this one stopped."""
        return self._spent if self._stopped.is_set() else self.oracle.spent

    def reload(self) -> None:
        """Serve what the files now hold, without dropping a call. After an error, nothing has changed."""
        self.oracle.reload()

    def wait(self) -> None:
        """Until another thread stops it, for a script that does nothing but serve. It raises if a GPU fails."""
        while not self._stopped.wait(_WATCH_SECONDS):
            if failure := self.oracle.failure:
                raise ModelFailed(failure)

    def stop(self, grace: float = 0.0) -> None:
        """Refuse new calls, and cancel those still running after `grace` seconds."""
        if self._stopped.is_set():
            return
        self._health.enter_graceful_shutdown()
        self._server.stop(grace).wait()
        self.oracle.threads.shutdown()
        with contextlib.suppress(LedgerDown):
            self._spent = self.oracle.spent
        self._stopped.set()
        self._watcher.join()
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _listen(self, address: str, credentials: grpc.ServerCredentials | None) -> str:
        server = self._server
        try:
            port = server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
        except RuntimeError:
            raise InvalidArgument(f"cannot listen on {address}; is the port in use?") from None
        return f"{host_and_port(address, 'listen')[0]}:{port}"

    def _serve_metrics(self, address: str, stack: contextlib.ExitStack) -> str:
        host, port = host_and_port(address, "metrics")
        try:
            http, _ = prometheus_client.start_http_server(port, host.strip("[]"), self.oracle.registry)
        except OSError as error:
            raise InvalidArgument(f"cannot serve metrics on {address}: {error.strerror}") from None
        stack.callback(http.server_close)
        stack.callback(http.shutdown)
        return f"{host}:{http.server_port}"

    def _add_reflection(self) -> None:
        stock = reflection.ReflectionServicer(
            [service.NAME, private_service.NAME, health.SERVICE_NAME, reflection.SERVICE_NAME]
        )

        def guarded(requests: Iterator[Any], context: grpc.ServicerContext) -> Iterator[Any]:
            with self.oracle.guard.call("Reflection", context) as (call, _):
                yield from call.sent(stock.ServerReflectionInfo(call.received(requests), context))

        method: grpc.RpcMethodHandler[Any, Any] = grpc.stream_stream_rpc_method_handler(
            service.on(self.oracle.threads, guarded),
            reflection_pb2.ServerReflectionRequest.FromString,
            reflection_pb2.ServerReflectionResponse.SerializeToString,
        )
        handler = grpc.method_handlers_generic_handler(reflection.SERVICE_NAME, {"ServerReflectionInfo": method})
        self._server.add_generic_rpc_handlers([handler])

    def _watch(self) -> None:
        was_up = were_kept = worked = True
        while not self._stopped.wait(_WATCH_SECONDS):
            up = kept = False
            try:
                self.oracle.probe()
                up = True
                self.oracle.probe(private=True)
                kept, cause = True, None
            except LedgerDown as error:
                cause = str(error)
            works = self.oracle.failure is None
            if (up, kept) != (was_up, were_kept):
                note(logging.WARNING, "ledger up" if kept else "ledger down", cause=cause)
            if worked and not works:
                note(logging.CRITICAL, "device failed", cause=self.oracle.failure)
            if (up, kept, works) != (was_up, were_kept, worked):
                self._report_health(ledger_up=up, marks_kept=kept, device_works=works)
            was_up, were_kept, worked = up, kept, works

    def _report_health(self, *, ledger_up: bool, marks_kept: bool, device_works: bool) -> None:
        """The empty service name is for liveness: a restart mends a failed GPU, but not a ledger that is down."""
        statuses = health_pb2.HealthCheckResponse
        ready = ledger_up and device_works
        for name, healthy in (("", device_works), (service.NAME, ready), (private_service.NAME, ready and marks_kept)):
            self._health.set(name, statuses.SERVING if healthy else statuses.NOT_SERVING)
        self.oracle.guard.metrics.ledger_up.set(ledger_up and marks_kept)


def serve(source: PathLike, **options: Any) -> Server:
    """Serve an ONNX file or an `oracle.toml`, and return once ready; by default on a free loopback port.

    `options` are the settings in docs/reference/settings.md, such as `tunable="head.*"` and `budget=10**7`.
    """
    return Server(source, options)
