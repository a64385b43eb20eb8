"""Opening a connection."""

from typing import Unpack

import grpc

from ..protos.errors import InvalidArgument, NotAnOracle
from .backend import Backend, Meter
from .model import RemoteModel
from .open_inference import Declared, OpenInferenceBackend
from .transport import OracleBackend, open_channel


def connect(address: str, *, model: str = "", budget: int | None = None, **declared: Unpack[Declared]) -> RemoteModel:
    """Reach the model named `model`, or the only one, at HOST:PORT: an oracle, or an Open Inference Protocol server.

    `budget` is the caller's own cap on spending, in evaluations. Use the result in a `with` block, or `close` it.
    `input_shape`, `input_dtype`, `output` and `output_kind` declare what an Open Inference server does not say.
    """
    if unknown := declared.keys() - Declared.__optional_keys__:
        raise TypeError(f"connect() got an unexpected keyword argument {min(unknown)!r}")
    meter, channel = Meter(budget), open_channel(address)
    try:
        return RemoteModel(_backend(channel, address, model, meter, declared))
    except BaseException:
        channel.close()
        raise


def _backend(channel: grpc.Channel, address: str, model: str, meter: Meter, declared: Declared) -> Backend:
    try:
        oracle = OracleBackend(channel, address, model, meter)
    except NotAnOracle:
        oracle = None
    if oracle is None:
        return OpenInferenceBackend(channel, address, model, meter, declared)
    if given := [option for option, value in declared.items() if value is not None]:
        raise InvalidArgument(f"the oracle at {address} describes its own model; leave out {', '.join(given)}")
    return oracle
