"""Typed errors, and how they cross the wire: a gRPC code, and the class's name as a stable reason."""

import re
from typing import ClassVar

import grpc
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

DOMAIN = "zoracle"
# gRPC drops a status above 8 KiB, and an error may quote what the caller sent.
_MESSAGE_BYTES = 800
# What gRPC reports, under the codes of a fault in the server, when a proxy loses the server in mid-call.
_BROKEN_STREAM = re.compile("RST_STREAM|Stream removed")


class ZoracleError(Exception):
    """The base of every error that zoracle raises on purpose."""

    code: ClassVar[grpc.StatusCode] = grpc.StatusCode.INTERNAL


class InvalidArgument(ZoracleError, ValueError):
    """A request, an option or a setting is wrong. Nothing was charged."""

    code = grpc.StatusCode.INVALID_ARGUMENT


class WrongShape(InvalidArgument):
    """A tensor's shape does not fit the model."""


class WrongDtype(InvalidArgument):
    """A tensor's element type does not fit the model."""


class WrongLabel(InvalidArgument):
    """A target lies outside what the loss accepts."""


class UnknownTensor(InvalidArgument):
    """A name is not one of the model's inputs or tunable tensors."""


class WrongIndex(InvalidArgument):
    """A coordinate lies outside its tensor."""


class NotFinite(InvalidArgument):
    """A tensor holds a NaN or an infinity."""


class EmptyBatch(InvalidArgument):
    """There are no rows."""


class BadFile(InvalidArgument):
    """A data file, plugin or checkpoint cannot be used."""


class BadModel(InvalidArgument):
    """A model cannot be served as asked. `problems` lists every cause that was found."""

    def __init__(self, *problems: str) -> None:
        super().__init__("; ".join(problems))
        self.problems = problems


class TooLarge(ZoracleError):
    """A request is past one of the oracle's stated limits."""

    code = grpc.StatusCode.RESOURCE_EXHAUSTED


class BudgetExhausted(ZoracleError):
    """A query costs more evaluations, or more privacy, than is left."""

    code = grpc.StatusCode.RESOURCE_EXHAUSTED


class UnknownModel(ZoracleError):
    """The oracle serves no model of that name."""

    code = grpc.StatusCode.NOT_FOUND


class VersionMismatch(ZoracleError):
    """A query, plugin or checkpoint was made for another version of the model."""

    code = grpc.StatusCode.FAILED_PRECONDITION


class NotCached(ZoracleError):
    """The oracle no longer holds an offset that a query refers to. The client sends it again by itself."""

    code = grpc.StatusCode.FAILED_PRECONDITION


class NoSignal(ZoracleError):
    """No probe moves the loss, so there is nothing to learn from."""


class NotPermitted(ZoracleError):
    """The owner does not offer this."""

    code = grpc.StatusCode.PERMISSION_DENIED


class PrivateModel(NotPermitted):
    """The model is private: it answers only the noisy queries of private.proto."""


class BadKey(NotPermitted):
    """The oracle needs a key, and the caller's is missing, unknown, replaced or revoked."""

    code = grpc.StatusCode.UNAUTHENTICATED


class ModelFailed(ZoracleError):
    """The model could not be run. The cause is in the oracle's log, since it may describe the model."""


class Unreachable(ZoracleError, ConnectionError):
    """No oracle answers at the address."""

    code = grpc.StatusCode.UNAVAILABLE


class NotAnOracle(Unreachable):
    """A gRPC server answers at the address, but it has no oracle service."""


class Busy(Unreachable):
    """The oracle's queue is full. The client tries again by itself."""

    code = grpc.StatusCode.RESOURCE_EXHAUSTED


class LedgerDown(Unreachable):
    """The oracle cannot reach its ledger, so it answers nothing. The client tries again by itself."""


class TimedOut(Unreachable):
    """A call passed its deadline."""

    code = grpc.StatusCode.DEADLINE_EXCEEDED


def reason(kind: type[ZoracleError]) -> str:
    """The name of an error on the wire: WRONG_SHAPE for WrongShape."""
    return re.sub(r"(?<!^)(?=[A-Z])", "_", kind.__name__).upper()


_BY_REASON = {
    reason(kind): kind for kind in list(globals().values()) if isinstance(kind, type) and issubclass(kind, ZoracleError)
}


def to_status(error: ZoracleError, charged: int = 0) -> grpc.Status:
    """The rich status that carries an error to the caller, with what the call was `charged` all the same."""
    message = str(error).encode(errors="replace")[:_MESSAGE_BYTES].decode(errors="ignore")
    status = status_pb2.Status(code=error.code.value[0], message=message)
    metadata = {"charged": str(charged)} if charged else {}
    status.details.add().Pack(error_details_pb2.ErrorInfo(reason=reason(type(error)), domain=DOMAIN, metadata=metadata))
    rich: grpc.Status = rpc_status.to_status(status)
    return rich


def charge_of(error: grpc.RpcError) -> int:
    """What a failed call cost, if the oracle said so in its status."""
    return int(info.metadata.get("charged", "0")) if (info := _info(error)) else 0


def _info(error: grpc.RpcError) -> error_details_pb2.ErrorInfo | None:
    status, info = rpc_status.from_call(error), error_details_pb2.ErrorInfo()
    found = status is not None and any(detail.Unpack(info) for detail in status.details)
    return info if found and info.domain == DOMAIN else None


def from_rpc_error(error: grpc.RpcError, address: str) -> ZoracleError:
    """The typed error for a failed call, whether the oracle or the network failed it."""
    if info := _info(error):
        return _BY_REASON.get(info.reason, ZoracleError)(error.details())
    if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
        return TimedOut(f"cannot reach an oracle at {address}: it did not answer before the call's deadline")
    broken = _BROKEN_STREAM.search(error.details() or "")
    if "Connection refused" in (error.details() or ""):
        return Unreachable(f"cannot reach an oracle at {address}: nothing listens there; start it, or mend the address")
    if broken or error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
        return Unreachable(f"cannot reach an oracle at {address}: {error.details()}")
    if error.code() == grpc.StatusCode.UNIMPLEMENTED:
        return NotAnOracle(f"the gRPC server at {address} is not an oracle")
    if error.code() == grpc.StatusCode.UNAUTHENTICATED:
        return BadKey(f"the server or proxy at {address} refused the key: {error.details()}")
    return ZoracleError(f"the call to {address} failed with {error.code().name}: {error.details()}")
