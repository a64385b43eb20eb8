"""A model's inputs: what the server's metadata lists, completed by what the caller declares."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from ....core.choices import OutputKind
from ....core.description import FREE, Input, fits, shape_text
from ....protos import open_inference_pb2 as pb
from ....protos.errors import InvalidArgument
from .wire import DTYPES

Shape = Sequence[int] | str
# What MLServer calls an input that nobody has named.
_UNNAMED = "input-0"


class Declared(TypedDict, total=False):
    """What a stock server may not say. docs/reference/other-servers.md explains each."""

    input_shape: Shape | Mapping[str, Shape] | None
    input_dtype: str | Mapping[str, str] | None
    output: str | None
    output_kind: OutputKind | None


def inputs_of(metadata: pb.ModelMetadataResponse, declared: Declared) -> tuple[tuple[Input, ...], int | None, bool]:
    """The inputs, the batch size if the metadata fixes one, and whether the tensors have an axis for rows at all."""
    listed = {tensor.name: tensor for tensor in metadata.inputs}
    shapes, dtypes = (_by_input(declared.get(option)) for option in ("input_shape", "input_dtype"))
    names = list(listed) or [name for name in shapes | dtypes if name] or [_UNNAMED]
    if unknown := [name for name in shapes | dtypes if name and name not in names]:
        raise InvalidArgument(f"the model has no input {unknown[0]!r}; the server lists {', '.join(names)}")
    given = {name: _sizes(shapes.get(name, shapes.get(""))) for name in names}
    batched, inputs = _batched(metadata, given), []
    for name in names:
        tensor = listed.get(name, pb.ModelMetadataResponse.TensorMetadata())
        dtype = _dtype(name, dtypes.get(name, dtypes.get("")), tensor.datatype)
        inputs.append(Input(name, dtype, _shape(name, given[name], tensor.shape, batched)))
    rows = [tensor.shape[0] for tensor in listed.values() if tensor.shape and tensor.shape[0] > 0]
    return tuple(inputs), 1 if not batched else rows[0] if rows else None, batched


def _batched(metadata: pb.ModelMetadataResponse, given: Mapping[str, tuple[int, ...] | None]) -> bool:
    """Tell whether the first axis of the listed shapes is that of rows.

    Triton lists the shapes of a model with `max_batch_size: 0` as its owner wrote them, with such an axis or without.
    """
    shapes = {tensor.name: tuple(tensor.shape) for tensor in metadata.inputs if tensor.shape}
    for name, shape in shapes.items():
        if (row := given[name]) is not None and len(shape) > 1:
            return len(row) != len(shape)
    firsts = {shape[0] for shape in shapes.values() if shape[0] > 0}
    if firsts <= {1}:
        return True
    outputs = {max(tensor.shape[0], 0) for tensor in metadata.outputs if tensor.shape}
    if len(firsts) > 1 or (outputs and not outputs & {0, *firsts}) or all(len(s) == 1 for s in shapes.values()):
        return False
    for name, shape in shapes.items():
        if len(shape) == 3 and 3 in (shape[0], shape[2]):
            raise InvalidArgument(
                f"the server lists {name!r} as {list(shape)}, which may be one image or {shape[0]} rows; "
                "set input_shape (--input-shape) to the shape of one row"
            )
    return True


def _by_input(given: Any) -> dict[str, Any]:
    """From a mapping or "name=value,name=value"; any other value is for every input, under the empty name."""
    if isinstance(given, str) and "=" in given:
        return {name.strip(): value for name, value in re.findall(r",?([^=]+)=(.*?)(?=,[^,=]+=|$)", given)}
    return dict(given) if isinstance(given, Mapping) else {} if given is None else {"": given}


def _sizes(given: Shape | int | None) -> tuple[int, ...] | None:
    if given is None:
        return None
    parts = re.split("[x×,]", given) if isinstance(given, str) else [given] if isinstance(given, int) else given
    if not all(str(part).strip().isdecimal() and int(part) > 0 for part in parts):
        raise InvalidArgument(f"input_shape is {given!r}; give the sizes of one row, such as 3x224x224")
    return tuple(int(part) for part in parts)


def _shape(name: str, shape: tuple[int, ...] | None, listed: Sequence[int], batched: bool) -> tuple[int, ...]:
    own = tuple(size if size > 0 else FREE for size in listed[batched:])
    if shape is None:
        if not listed:
            raise InvalidArgument(
                "the server does not give the shape of the model's input; set input_shape (--input-shape) to that of "
                "one row, such as 3x224x224, or NAME=3x224x224 if the input's name matters"
            )
        return own
    # A lone -1 is how some servers write a shape that they do not know.
    if own and not fits(shape, own):
        raise InvalidArgument(f"input_shape gives {name!r} {shape_text(shape)}, but the server lists {shape_text(own)}")
    return shape


def _dtype(name: str, given: object, listed: str) -> str:
    if listed and listed not in DTYPES:
        raise InvalidArgument(f"input {name!r} has type {listed}; only {', '.join(DTYPES)} can be sent")
    if given is None:
        return DTYPES.get(listed, "float32")
    text = str(given).strip().removeprefix("torch.")
    dtype = DTYPES.get(text.upper(), text)
    if dtype not in DTYPES.values():
        raise InvalidArgument(f"input_dtype is {given!r}; use one of {', '.join(DTYPES.values())}")
    if listed and DTYPES[listed] != dtype:
        raise InvalidArgument(f"input_dtype makes {name!r} {dtype}, but the server lists it as {DTYPES[listed]}")
    return dtype
