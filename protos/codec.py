"""Tensors as messages, and large requests as fragments."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

import numpy as np
import torch
from google.protobuf.message import DecodeError, Message

from . import oracle_pb2 as pb
from .errors import InvalidArgument, WrongDtype, WrongShape

M = TypeVar("M", bound=Message)

DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
# For each, its type in memory and on the wire. Any byte but 0 is true.
_NUMPY = {name: (np.dtype(name), np.dtype("uint8" if name == "bool" else name).newbyteorder("<")) for name in DTYPES}
MAX_RANK = 8
# Well under the 4 MiB that gRPC peers and proxies accept by default.
MESSAGE_BYTES = 1 << 20


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def encode(tensor: torch.Tensor) -> pb.Tensor:
    # To force the conversion takes four more operators, which most tensors do not need.
    array = tensor.numpy(force=tensor.requires_grad or not tensor.is_cpu or tensor.is_neg() or tensor.is_conj())
    data = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
    return pb.Tensor(dtype=dtype_name(tensor), shape=array.shape, data=data)


def decode(message: pb.Tensor, what: str) -> torch.Tensor:
    """Read a tensor that a stranger may have sent; `what` names it in errors."""
    name, sizes = message.dtype, message.shape
    if name not in _NUMPY:
        raise WrongDtype(f"{what} has dtype {name[:50]!r}; use one of {', '.join(DTYPES)}")
    if len(sizes) > MAX_RANK:
        raise WrongShape(f"{what} has {len(sizes)} dimensions; the limit is {MAX_RANK}")
    dtype, stored = _NUMPY[name]
    shape, data = sizes[:], message.data
    # An empty tensor could otherwise claim dimensions whose product overflows.
    plausible = min(shape, default=0) >= 0 and math.prod(filter(None, shape)) < 1 << 40
    if not plausible or math.prod(shape) * dtype.itemsize != len(data):
        raise WrongShape(f"{what} has shape {shape} and dtype {name}, but {len(data)} bytes")
    return torch.from_numpy(np.ndarray(shape, stored, data).astype(dtype))


def encode_named(tensors: Mapping[str, torch.Tensor]) -> list[pb.NamedTensor]:
    return [pb.NamedTensor(name=name, tensor=encode(tensor)) for name, tensor in tensors.items()]


def decode_named(messages: Iterable[pb.NamedTensor], what: str) -> dict[str, torch.Tensor]:
    tensors = {}
    for message in messages:
        if message.name in tensors:
            raise InvalidArgument(f"{what} {message.name[:200]!r} is given twice")
        tensors[message.name] = decode(message.tensor, f"{what} {message.name[:200]!r}")
    return tensors


def fragments(request: pb.QueryRequest) -> Iterator[pb.QueryRequest]:
    """The messages of one call: the request itself if it is small."""
    data = request.SerializeToString()
    if len(data) <= MESSAGE_BYTES:
        yield request
        return
    for start in range(0, len(data), MESSAGE_BYTES):
        yield pb.QueryRequest(fragment=data[start : start + MESSAGE_BYTES])


def parsed(kind: type[M], data: bytes | bytearray) -> M:
    try:
        return kind.FromString(memoryview(data))  # type: ignore[arg-type]
    except DecodeError:
        raise InvalidArgument(f"the bytes sent are not a {kind.__name__}") from None


def joined(messages: Iterable[bytes], receiving: Callable[[int], None]) -> tuple[pb.QueryRequest, int]:
    """Undo `fragments`: the request, and its size. `receiving` is told the size so far, and raises to stop reading."""
    data = bytearray()
    for serialised in messages:
        message = parsed(pb.QueryRequest, serialised)
        fragment = message.fragment
        if not fragment:
            if data:
                raise InvalidArgument("a call holds either one whole request or fragments, not both")
            receiving(len(serialised))
            return message, len(serialised)
        receiving(len(data) + len(fragment))
        data += fragment
    return parsed(pb.QueryRequest, data), len(data)
