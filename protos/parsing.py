"""Parsing a message that a stranger may have sent, in bounded memory and without holding Python's lock for long.

Protobuf does neither: a field of two bytes can take fifty once parsed, and it copies bytes with the lock held. So a
large message is first walked here, on the wire format.
"""

import hashlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from . import oracle_pb2 as pb
from .errors import InvalidArgument, TooLarge

M = TypeVar("M", bound=Message)

# An offset and coordinates take about fifteen fields for each tunable tensor.
_MOST_FIELDS = 1 << 18
# A message up to this size is copied in some hundredths of a second. Tensors are lifted out of a larger one.
_LARGE_MESSAGE, _TINY_TENSOR = 32 << 20, 64
_VARINT, _LENGTH, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # protobuf's wire types
_TENSOR_DATA = pb.Tensor.DESCRIPTOR.fields_by_name["data"]


@dataclass
class Lifted:
    """The data of a large message's tensors, by the digests that the message has in their place.

    Seeds and names may take `most_bytes` of that message.
    """

    most_bytes: int
    data: dict[bytes, list[memoryview]] = field(default_factory=dict)

    def put(self, data: memoryview) -> bytes:
        digest = hashlib.sha256(data).digest()
        self.data.setdefault(digest, []).append(data)
        return digest

    def take(self, sent: bytes) -> bytes | memoryview:
        """What a tensor's data stands for. Each is given out once, so that a few bytes cannot stand for many copies."""
        return found.pop() if len(sent) <= _TINY_TENSOR and (found := self.data.get(sent)) else sent


def parsed(kind: type[M], data: bytes | bytearray, lifted: Lifted | None = None) -> M:
    """With `lifted`, the tensors of a large message are left in `data`, for `codec.decode` to take from there."""
    try:
        whole = memoryview(data)
        if len(data) > _MOST_FIELDS:
            (survey := _Walk()).parts(whole, kind.DESCRIPTOR)
            if lifted is not None and len(data) > _LARGE_MESSAGE:
                if len(data) - survey.tensor_bytes.total() > lifted.most_bytes:
                    raise TooLarge(f"the request's seeds and names are over the limit of {lifted.most_bytes:,} bytes")
                # A repeat may send its offset in another form, and must be known all the same by what else it holds.
                lifting = _Walk(lifted, only_offset=survey.tensor_bytes["others"] <= _LARGE_MESSAGE)
                whole = memoryview(b"".join(lifting.parts(whole, kind.DESCRIPTOR)))
        return kind.FromString(whole)  # type: ignore[arg-type]
    except (DecodeError, IndexError):
        raise InvalidArgument(f"the bytes sent are not a {kind.__name__}") from None


class _Walk:
    """It counts the `tensor_bytes` of a message's "offset" and of its "others", and moves tensors to any `lifted`."""

    def __init__(self, lifted: Lifted | None = None, *, only_offset: bool = False) -> None:
        self._lifted, self._only_offset = lifted, only_offset
        self._fields = 0
        self.tensor_bytes: Counter[str] = Counter()

    def parts(self, data: memoryview, kind: Any, in_offset: bool = False) -> list[bytes | memoryview]:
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
            inner = self._content(data[place : place + size], kind.fields_by_number.get(number), in_offset)
            place += size
            if inner is not None and self._lifted is not None:
                parts += [data[kept:after_tag], _varint(sum(map(len, inner))), *inner]
                kept = place
        return [*parts, data[kept:]]

    def _content(self, data: memoryview, spec: Any, in_offset: bool) -> list[bytes | memoryview] | None:
        """What takes the place of a field's content, if anything may."""
        if spec is None:
            return None
        if spec.message_type is not None:
            return self.parts(data, spec.message_type, in_offset or spec.message_type == pb.Offset.DESCRIPTOR)
        if spec.type == spec.TYPE_INT64:
            self._count(len(data))  # a list of numbers, which may take a byte each
        if spec != _TENSOR_DATA or len(data) <= _TINY_TENSOR:
            return None
        self.tensor_bytes["offset" if in_offset else "others"] += len(data)
        return [self._lifted.put(data)] if self._lifted and (in_offset or not self._only_offset) else None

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
