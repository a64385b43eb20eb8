"""Tensors as messages, and large requests as fragments."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np
import torch

from . import oracle_pb2 as pb
from .errors import InvalidArgument, WrongDtype, WrongShape
from .parsing import Lifted, parsed

T = TypeVar("T")

DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
# For each, its type in memory and on the wire. Any byte but 0 is true.
_NUMPY = {name: (np.dtype(name), np.dtype("uint8" if name == "bool" else name).newbyteorder("<")) for name in DTYPES}
MAX_RANK = 8
# Well under the 4 MiB that gRPC peers and proxies accept by default.
MESSAGE_BYTES = 1 << 20
_AT_ONCE = 1 << 14


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def encode(tensor: torch.Tensor) -> pb.Tensor:
    # To force the conversion takes four more operators, which most tensors do not need.
    array = tensor.numpy(force=tensor.requires_grad or not tensor.is_cpu or tensor.is_neg() or tensor.is_conj())
    data = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
    return pb.Tensor(dtype=dtype_name(tensor), shape=array.shape, data=data)


def decode(message: pb.Tensor, what: str, lifted: Lifted | None = None) -> torch.Tensor:
    """Read a tensor that a stranger may have sent; `what` names it in errors."""
    name, sizes = message.dtype, message.shape
    if name not in _NUMPY:
        raise WrongDtype(f"{what} has dtype {name[:50]!r}; use one of {', '.join(DTYPES)}")
    if len(sizes) > MAX_RANK:
        raise WrongShape(f"{what} has {len(sizes)} dimensions; the limit is {MAX_RANK}")
    dtype, stored = _NUMPY[name]
    shape, data = sizes[:], lifted.take(message.data) if lifted else message.data
    # An empty tensor could otherwise claim dimensions whose product overflows.
    plausible = min(shape, default=0) >= 0 and math.prod(filter(None, shape)) < 1 << 40
    if not plausible or math.prod(shape) * dtype.itemsize != len(data):
        raise WrongShape(f"{what} has shape {shape} and dtype {name}, but {len(data)} bytes")
    return torch.from_numpy(np.ndarray(shape, stored, data).astype(dtype))


def encode_named(tensors: Mapping[str, torch.Tensor]) -> list[pb.NamedTensor]:
    return [pb.NamedTensor(name=name, tensor=encode(tensor)) for name, tensor in tensors.items()]


def decode_named(
    messages: Iterable[pb.NamedTensor], what: str, lifted: Lifted | None = None
) -> dict[str, torch.Tensor]:
    tensors = {}
    for message in messages:
        if message.name in tensors:
            raise InvalidArgument(f"{what} {message.name[:200]!r} is given twice")
        tensors[message.name] = decode(message.tensor, f"{what} {message.name[:200]!r}", lifted)
    return tensors


def listed(numbers: Sequence[T]) -> list[T]:
    """A repeated field, a slice at a time, so that other threads can run in between."""
    return [number for start in range(0, len(numbers), _AT_ONCE) for number in numbers[start : start + _AT_ONCE]]


def fragments(request: pb.QueryRequest) -> Iterator[pb.QueryRequest]:
    """The messages of one call: the request itself if it is small."""
    data = request.SerializeToString()
    if len(data) <= MESSAGE_BYTES:
        yield request
        return
    for start in range(0, len(data), MESSAGE_BYTES):
        yield pb.QueryRequest(fragment=data[start : start + MESSAGE_BYTES])


def joined(
    messages: Iterable[bytes], receiving: Callable[[int], None], lifted: Lifted | None = None
) -> tuple[pb.QueryRequest, int]:
    """Undo `fragments`: the request, and its size. `receiving` is told the size so far, and raises to stop reading."""
    parts, last, size = list[bytes](), bytearray(), 0
    for serialised in messages:
        message = parsed(pb.QueryRequest, serialised)
        fragment = message.fragment
        if not fragment:
            if size:
                raise InvalidArgument("a call holds either one whole request or fragments, not both")
            receiving(len(serialised))
            return message, len(serialised)
        receiving(size := size + len(fragment))
        # One growing buffer would be copied with Python's lock held, which a join is not.
        last += fragment
        if len(last) >= MESSAGE_BYTES:
            parts.append(bytes(last))
            last.clear()
    data = b"".join([*parts, bytes(last)])
    del parts
    return parsed(pb.QueryRequest, data, lifted), size
