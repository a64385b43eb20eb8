"""What every call passes through: its key, its place in the queue, its record, and errors that tell no secrets."""

import contextlib
import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import grpc

from ...protos import errors
from ..ledger import Caller, Keys
from ..ledger.tables import ANYONE
from ..settings import OracleSettings
from .admission import Queue
from .monitoring import Metrics, log, note

T = TypeVar("T")

_WATCH_SECONDS = 1.0
# A call that has waited so long for its caller ends if its key is no longer good.
_RECHECK_SECONDS = 5.0


@dataclass(eq=False)
class Call:
    """`who` is what has one share of the queue and of the turns: the key or, where there are none, the connection.

    `idle_since` is set while the oracle waits for the caller to send a message, or to read one.
    """

    context: grpc.ServicerContext
    caller: Caller | None = None
    who: str = ""
    receiving: Callable[[int], None] = lambda _: None
    model: str = ""
    request_id: str = ""
    charged: int = 0
    idle_since: float | None = None
    outcome: str = ""

    def received(self, messages: Iterator[T]) -> Iterator[T]:
        """The caller's messages. Read them only through this."""
        self.idle_since = time.monotonic()
        for message in messages:
            self.idle_since = None
            yield message
            self.idle_since = time.monotonic()
        self.idle_since = None
        # gRPC may end the messages of a cancelled call as if they were all there.
        if self.outcome or not self.context.is_active():
            raise grpc.RpcError

    def sent(self, replies: Iterator[T]) -> Iterator[T]:
        """Replies for gRPC, which asks for the next one only once the last has found room."""
        for reply in replies:
            self.idle_since = time.monotonic()
            yield reply
            self.idle_since = None


class Guard:
    """`keys` is None for an oracle that has none. `close` it when its calls have ended."""

    def __init__(self, settings: OracleSettings, keys: Keys | None) -> None:
        self._keys, self._idle_seconds = keys, settings.idle_seconds
        # Anyone can open another connection, so only keys have places kept for them.
        spare = 0 if keys is None else settings.queue
        self._queue = Queue(settings.queue, settings.queue_per_caller, settings.queue_bytes, spare)
        self.places = self._queue.places
        self.metrics = Metrics(self._queue.__len__)
        self._calls: set[Call] = set()
        self._closed = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="zoracle-idle", daemon=True)
        self._watcher.start()

    @contextlib.contextmanager
    def call(self, method: str, context: grpc.ServicerContext) -> Iterator[tuple[Call, Caller]]:
        """Enter this before reading the request, so that a stranger's is never held."""
        call, began = Call(context), time.monotonic()
        try:
            call.caller = self.identify(context)
            call.who = call.caller.key or context.peer()
            with self._queue.place(call.who) as call.receiving:
                self._calls.add(call)
                yield call, call.caller
            call.outcome = "OK" if context.is_active() else call.outcome
        except grpc.RpcError:
            raise  # the caller has gone
        except Exception as error:
            # A variable that held the error would keep the request in a cycle, until Python's collector next runs.
            context.abort_with_status(_status(_told(error), call))
        finally:
            self._calls.discard(call)
            self._record(method, call, time.monotonic() - began)

    def close(self) -> None:
        self._closed.set()
        self._watcher.join()

    def identify(self, context: grpc.ServicerContext) -> Caller:
        if self._keys is None:
            return Caller(ANYONE)
        given = [value for name, value in context.invocation_metadata() if name == "authorization"]
        scheme, _, secret = str(given[0]).partition(" ") if len(given) == 1 else ("", "", "")
        if scheme.lower() != "bearer" or not secret:
            raise errors.BadKey("the oracle needs a key; give it as key=, in ZORACLE_KEY or with --key-file")
        return self._keys.identify(secret)

    def _watch(self) -> None:
        while not self._closed.wait(min(_WATCH_SECONDS, self._idle_seconds)):
            now = time.monotonic()
            idle = {call: now - since for call in self._calls.copy() if (since := call.idle_since) is not None}
            for call in [call for call, seconds in idle.items() if seconds > self._idle_seconds]:
                _end(call, "IDLE")
            with contextlib.suppress(errors.LedgerDown):
                for call in [call for call, seconds in idle.items() if seconds > _RECHECK_SECONDS]:
                    try:
                        self.identify(call.context)
                    except errors.BadKey:
                        _end(call, errors.reason(errors.BadKey))

    def _record(self, method: str, call: Call, seconds: float) -> None:
        outcome = call.outcome or "CANCELLED"
        self.metrics.calls.labels(method, call.model, outcome).inc()
        self.metrics.seconds.labels(method).observe(seconds)
        if call.charged:
            self.metrics.charged.labels(call.model).inc(call.charged)
        level = logging.DEBUG if outcome in ("OK", "NOT_CACHED", "PRIVATE_MODEL") else logging.INFO
        if not log.isEnabledFor(level):
            return
        fields = {"key": call.caller and call.caller.key, "model": call.model, "request_id": call.request_id}
        fields |= {"method": method, "outcome": outcome, "peer": call.context.peer()}
        note(level, "call", exc_info=False, **fields, charged=call.charged, seconds=round(seconds, 6))


def _status(error: errors.ZoracleError, call: Call) -> grpc.Status:
    call.outcome = errors.reason(type(error))
    return errors.to_status(error, call.charged)


def _end(call: Call, outcome: str) -> None:
    """Its thread is blocked in gRPC, so it cannot be sent an error of its own."""
    call.outcome = outcome
    call.context.cancel()


def _told(error: Exception) -> errors.ZoracleError:
    """gRPC would send the text of any exception: ONNX Runtime's name nodes, and a database's name hosts."""
    if isinstance(error, errors.LedgerDown):
        note(logging.ERROR, "ledger down", cause=str(error))
        return errors.LedgerDown("the oracle cannot reach its ledger, and answers nothing until it can")
    if isinstance(error, errors.ZoracleError) and not isinstance(error, errors.BadFile | errors.BadModel):
        return error
    incident = secrets.token_hex(4)
    note(logging.ERROR, "model failed", exc_info=True, incident=incident)
    return errors.ModelFailed(
        "the model failed on this query, and what it did not compute is not charged. Check the sizes of free "
        f"dimensions and the range of integer inputs; the owner's log has the cause, under incident {incident}"
    )
