"""Tensors as messages, and large requests as fragments."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from google.protobuf.message import DecodeError, Message

from . import oracle_pb2 as pb
from .errors import InvalidArgument, TooLarge, WrongDtype, WrongShape

M = TypeVar("M", bound=Message)

DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
# For each, its type in memory and on the wire. Any byte but 0 is true.
_NUMPY = {name: (np.dtype(name), np.dtype("uint8" if name == "bool" else name).newbyteorder("<")) for name in DTYPES}
MAX_RANK = 8
# Well under the 4 MiB that gRPC peers and proxies accept by default.
MESSAGE_BYTES = 1 << 20
# An offset and coordinates take about fifteen fields for each tunable tensor.
_MOST_FIELDS = 1 << 18
# Protobuf's wire types.
_VARINT, _LENGTH, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}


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
    """A message that a stranger may have sent."""
    try:
        if len(data) > _MOST_FIELDS:
            _count_fields(memoryview(data), kind.DESCRIPTOR, _MOST_FIELDS)
        return kind.FromString(memoryview(data))  # type: ignore[arg-type]
    except (DecodeError, IndexError):
        raise InvalidArgument(f"the bytes sent are not a {kind.__name__}") from None


def _count_fields(data: memoryview, kind: Any, room: int) -> int:
    """The `room` that is left after a message's fields. Once parsed, one of two bytes can take fifty."""
    place = 0

    def number() -> int:
        nonlocal place
        value = 0
        for shift in range(0, 70, 7):
            value |= (data[place] & 0x7F) << shift
            place += 1
            if data[place - 1] < 0x80:
                return value
        raise DecodeError

    while place < len(data):
        tag, wire_type = divmod(number(), 8)
        room -= 1
        if wire_type == _VARINT:
            number()
        elif wire_type == _LENGTH:
            size, field = number(), kind.fields_by_number.get(tag) if tag < 1 << 29 else None
            if field is not None and field.message_type is not None:
                room = _count_fields(data[place : place + size], field.message_type, room)
            elif field is not None and field.type == field.TYPE_INT64:
                room -= size  # a list of them, which may take a byte each
            place += size
        elif wire_type in _FIXED_BYTES:
            place += _FIXED_BYTES[wire_type]
        else:
            raise DecodeError
        if room < 0:
            raise TooLarge(f"the request has more than {_MOST_FIELDS:,} tensors, names and sizes")
    return room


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
