"""What every call passes through: its key, its place in the queue, its record, and errors that tell no secrets."""

import contextlib
import logging
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import grpc

from ...protos import errors
from ..ledger import Caller, Keys
from ..ledger.tables import ANYONE
from ..settings import OracleSettings
from .monitoring import Metrics, log, note
from .scheduler import Queue


@dataclass
class Call:
    """`who` is what has one share of the queue and of the turns: the key or, where there are none, the connection."""

    context: grpc.ServicerContext
    caller: Caller | None = None
    who: str = ""
    receiving: Callable[[int], None] = lambda _: None
    model: str = ""
    request_id: str = ""
    charged: int = 0


class Guard:
    """`keys` is None for an oracle that has none."""

    def __init__(self, settings: OracleSettings, keys: Keys | None) -> None:
        self._keys = keys
        self._queue = Queue(settings.queue, settings.queue_per_caller, settings.queue_bytes)
        self.metrics = Metrics(self._queue.__len__)

    @contextlib.contextmanager
    def call(self, method: str, context: grpc.ServicerContext) -> Iterator[tuple[Call, Caller]]:
        """Enter this before reading the request, so that a stranger's is never held."""
        call, began, outcome = Call(context), time.monotonic(), "CANCELLED"
        try:
            call.caller = self.identify(context)
            call.who = call.caller.key or context.peer()
            with self._queue.place(call.who) as call.receiving:
                yield call, call.caller
            outcome = "OK" if context.is_active() else outcome
        except grpc.RpcError:
            raise  # the caller has gone
        except Exception as error:
            told = _told(error)
            outcome = errors.reason(type(told))
            context.abort_with_status(errors.to_status(told))
        finally:
            self._record(method, call, outcome, time.monotonic() - began)

    def identify(self, context: grpc.ServicerContext) -> Caller:
        if self._keys is None:
            return Caller(ANYONE)
        given = [value for name, value in context.invocation_metadata() if name == "authorization"]
        scheme, _, secret = str(given[0]).partition(" ") if len(given) == 1 else ("", "", "")
        if scheme.lower() != "bearer" or not secret:
            raise errors.BadKey("the oracle needs a key; give it as key=, in ZORACLE_KEY or with --key-file")
        return self._keys.identify(secret)

    def _record(self, method: str, call: Call, outcome: str, seconds: float) -> None:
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
        "the model failed on this query, and what it did not answer is not charged. Check the sizes of free "
        f"dimensions and the range of integer inputs; the owner's log has the cause, under incident {incident}"
    )
