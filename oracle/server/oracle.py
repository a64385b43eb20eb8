"""The oracle as a service of any gRPC server."""

import contextlib
import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import grpc
from prometheus_client import CollectorRegistry

from ...core.storage import PathLike
from ...protos.errors import BadModel, InvalidArgument, LedgerDown, Unreachable, to_status
from ..hardware import DEVICE_FAILED, failure_of
from ..ledger import Charge, Database, DataSets, Keys, Ledger
from ..model import Model
from ..private.ensemble import Ensemble
from ..settings import OracleSettings, read_settings
from . import private_service, service
from .catalog import load_all
from .guard import Guard
from .monitoring import note
from .private_service import PrivateService
from .service import Service

# For the calls that are being refused while the queue is full.
_SPARE_THREADS = 8
_RELOADED = ("models", "private", "budget", "free_repeats")


class Oracle:
    """Models, keys, the ledger and the queue, with no socket. `close` it once its server has stopped."""

    def __init__(self, source: PathLike, options: Mapping[str, Any], settings: OracleSettings) -> None:
        self._source, self._options, self.settings = Path(source).absolute(), options, settings
        self._reloading, self._closed = threading.Lock(), False
        models, private = _loaded(settings)
        self.database = Database(settings.ledger)
        self._follow(private)
        self._owed: dict[Charge, int] = {}
        self.guard = Guard(settings, Keys(self.database) if settings.keys else None)
        self._service = Service(models, settings, self._ledger(settings), self.guard)
        self._private = PrivateService(private, self._service.ledger, self.guard, settings.keys)
        self.threads = ThreadPoolExecutor(self.guard.places + _SPARE_THREADS, "zoracle-call")

    @property
    def models(self) -> Mapping[str, Model]:
        return self._service.models

    @property
    def private(self) -> Mapping[str, Ensemble]:
        return self._private.models

    @property
    def spent(self) -> int:
        """Evaluations charged to all callers, by every replica that shares the ledger."""
        return self._service.ledger.spent

    @property
    def registry(self) -> CollectorRegistry:
        return self.guard.metrics.registry

    @property
    def failure(self) -> str | None:
        """The fatal error of a GPU that it uses, if there was one. It then refuses every call: start a new process."""
        served = [one.description for one in self.models.values()]
        served += [one.description.model for one in self.private.values()]
        return next(filter(None, (failure_of(about.device) for about in served)), None)

    def probe(self, *, private: bool = False) -> None:
        """Raise LedgerDown unless a query could be charged now. With `private`, test the data sets' marks instead."""
        if private:
            self._follow(self.private)
        else:
            self._service.ledger.probe()

    def add_to(self, server: grpc.Server) -> None:
        handlers = self._service.handler(self.threads), self._private.handler(self.threads)
        server.add_generic_rpc_handlers([_AfterFailure(lambda: self.failure), *handlers])

    def reload(self) -> None:
        """Read the settings and the models again, while the old ones go on answering. After an error they stay."""
        with self._reloading:
            if self._closed:
                raise InvalidArgument("the oracle has stopped, and cannot reload")
            try:
                settings = read_settings(self._source, self._options)
                changed = [name for name, value in settings if value != getattr(self.settings, name)]
                if fixed := [name for name in changed if name not in _RELOADED]:
                    raise BadModel(f"a change of {', '.join(fixed)} needs a restart; nothing was reloaded")
                loaded, private = _loaded(settings)
                models = {name: self._kept(model, settings) for name, model in loaded.items()}
                ledger = self._ledger(settings)
                self._follow(private)
            except Exception:
                self.guard.metrics.reloads.labels("failed").inc()
                raise
            self.settings, self._service.ledger, self._service.models = settings, ledger, models
            self._private.ledger, self._private.models, self._service.private = ledger, private, tuple(private)
            self.guard.metrics.reloads.labels("ok").inc()
            note(logging.INFO, "reloaded", versions={name: m.description.version for name, m in models.items()})

    def close(self) -> None:
        """This waits for a reload to end: a thread that is still inside torch when Python ends aborts the process."""
        with self._reloading:
            self._closed = True
        self.threads.shutdown()
        self._service.close()
        self.guard.close()
        with contextlib.suppress(LedgerDown):
            self._service.ledger.settle()
        for charge, evaluations in self._owed.items():
            note(logging.ERROR, "refund lost", key=charge.key, model=charge.model, evaluations=evaluations)
        self.database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ledger(self, settings: OracleSettings) -> Ledger:
        ledger = Ledger(self.database, settings.budget, settings.free_repeats, owed=self._owed)
        for name in () if settings.keys else settings.names:
            ledger.admit_anyone(name)
        return ledger

    def _follow(self, private: Mapping[str, Ensemble]) -> None:
        """The marks also take in what other replicas have spent, and teachers that had no mark get one."""
        for marks in {ensemble.marks for ensemble in private.values()}:
            DataSets(self.database).follow(marks)

    def _kept(self, new: Model, settings: OracleSettings) -> Model:
        """A model that has not changed keeps its compiled kernels and its cached offsets."""
        name = new.description.name
        old, same = self.models.get(name), settings.models[name] == self.settings.models.get(name)
        if old is None or not same or _versions(old) != _versions(new):
            return new
        return replace(old, losses=new.losses, description=new.description)


class _AfterFailure(grpc.GenericRpcHandler):
    """Takes the oracle's calls once its GPU has failed, so that none is read or charged, and clients go elsewhere."""

    def __init__(self, failure: Callable[[], str | None]) -> None:
        self._failure = failure

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any] | None":
        ours = handler_call_details.method.startswith((f"/{service.NAME}/", f"/{private_service.NAME}/"))
        if not ours or self._failure() is None:
            return None
        status = to_status(Unreachable(DEVICE_FAILED))
        return grpc.stream_unary_rpc_method_handler(lambda _, context: context.abort_with_status(status))


def add_oracle(server: grpc.Server, source: PathLike, **options: Any) -> Oracle:
    """Add an oracle to a server that has not started, with the keys, budgets, limits and errors of `serve`.

    The server's ports and TLS are the owner's, so an oracle cannot tell who can reach it: it needs `keys`, unless
    `proxy_provides="keys"` says that something else keeps strangers out. Make the server with `SERVER_OPTIONS`.
    """
    settings = read_settings(source, options)
    if not settings.keys and "keys" not in settings.proxy_provides:
        raise BadModel('set keys = true or, if the server keeps strangers out by itself, proxy_provides = "keys"')
    if given := [name for name in ("listen", "tls", "metrics") if name in settings.model_fields_set]:
        raise BadModel(f"{', '.join(given)} would have no effect in a server of your own; leave that out")
    oracle = Oracle(source, options, settings)
    oracle.add_to(server)
    return oracle


def _loaded(settings: OracleSettings) -> tuple[dict[str, Model], dict[str, Ensemble]]:
    models, private, problems = load_all(settings)
    if problems:
        raise BadModel(*problems)
    return models, private


def _versions(model: Model) -> dict[str, str]:
    return {key: mount.version for key, mount in model.mounts.items()}
