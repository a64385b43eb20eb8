"""Parsing a message that a stranger may have sent, in bounded memory and without holding Python's lock for long.

Protobuf does neither: a field of two bytes can take fifty once parsed, and it copies bytes with the lock held. So a
large message is first walked here, on the wire format.
"""

import hashlib
from dataclasses import dataclass, field
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from . import oracle_pb2 as pb
from .errors import InvalidArgument, TooLarge

M = TypeVar("M", bound=Message)

# An offset and coordinates take about fifteen fields for each tunable tensor.
_MOST_FIELDS = 1 << 18
# A message up to this size is copied in some hundredths of a second. In a larger one, only tiny tensors stay.
_LARGE_MESSAGE, _TINY_TENSOR = 32 << 20, 64
_VARINT, _LENGTH, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # protobuf's wire types
_TENSOR_DATA = pb.Tensor.DESCRIPTOR.fields_by_name["data"]


@dataclass
class Lifted:
    """The data of a large message's tensors. The message has a key in place of each, which holds its digest.

    What else the message holds may take `most_bytes`.
    """

    most_bytes: int
    data: dict[bytes, memoryview] = field(default_factory=dict)

    def key(self, data: memoryview) -> bytes:
        key = hashlib.sha256(data).digest() + _varint(len(self.data))
        self.data[key] = data
        return key


def parsed(kind: type[M], data: bytes | bytearray, lifted: Lifted | None = None) -> M:
    """With `lifted`, the tensors of a large message are left in `data`, for `codec.decode` to take from there."""
    try:
        whole = memoryview(data)
        if len(data) > _MOST_FIELDS:
            lifted = lifted if len(data) > _LARGE_MESSAGE else None
            parts = _Walk(lifted).parts(whole, kind.DESCRIPTOR)
            if lifted is not None:
                if sum(map(len, parts)) > lifted.most_bytes:
                    raise TooLarge(f"the request's seeds and names are over the limit of {lifted.most_bytes:,} bytes")
                whole = memoryview(b"".join(parts))
        return kind.FromString(whole)  # type: ignore[arg-type]
    except (DecodeError, IndexError):
        raise InvalidArgument(f"the bytes sent are not a {kind.__name__}") from None


class _Walk:
    def __init__(self, lifted: Lifted | None) -> None:
        self._lifted, self._fields = lifted, 0

    def parts(self, data: memoryview, kind: Any) -> list[bytes | memoryview]:
        """Joined, they are the message, without what is lifted out of it."""
        parts: list[bytes | memoryview] = []
        kept = place = 0
        while place < len(data):
            tag, after_tag = _read_varint(data, place)
            number, wire_type = divmod(tag, 8)
            self._count(1)
            if wire_type in _FIXED_BYTES:
                place = after_tag + _FIXED_BYTES[wire_type]
                continue
            size, place = _read_varint(data, after_tag)
            if wire_type == _VARINT:
                continue
            if wire_type != _LENGTH or place + size > len(data) or number >> 29:
                raise DecodeError
            inner = self._content(data[place : place + size], kind.fields_by_number.get(number))
            place += size
            if inner is not None and self._lifted is not None:
                parts += [data[kept:after_tag], _varint(sum(map(len, inner))), *inner]
                kept = place
        return [*parts, data[kept:]]

    def _content(self, data: memoryview, spec: Any) -> list[bytes | memoryview] | None:
        """What takes the place of a field's content, if anything may."""
        if spec is None:
            return None
        if spec.message_type is not None:
            return self.parts(data, spec.message_type)
        if spec.type == spec.TYPE_INT64:
            self._count(len(data))  # a list of numbers, which may take a byte each
        is_lifted = spec == _TENSOR_DATA and len(data) > _TINY_TENSOR
        return [self._lifted.key(data)] if is_lifted and self._lifted is not None else None

    def _count(self, fields: int) -> None:
        self._fields += fields
        if self._fields > _MOST_FIELDS:
            raise TooLarge(f"the request has more than {_MOST_FIELDS:,} tensors, names and sizes")


def _read_varint(data: memoryview, start: int) -> tuple[int, int]:
    """The number, and the place after it."""
    value = 0
    for place in range(start, start + 10):
        value |= (data[place] & 0x7F) << 7 * (place - start)
        if data[place] < 0x80:
            return value, place + 1
    raise DecodeError


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
