from zoracle.protos import oracle_pb2 as _oracle_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Part(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class PrivateDescription(_message.Message):
    __slots__ = ("model", "data_set", "delta", "teachers", "class_names", "hint_shape", "training_mu")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    DATA_SET_FIELD_NUMBER: _ClassVar[int]
    DELTA_FIELD_NUMBER: _ClassVar[int]
    TEACHERS_FIELD_NUMBER: _ClassVar[int]
    CLASS_NAMES_FIELD_NUMBER: _ClassVar[int]
    HINT_SHAPE_FIELD_NUMBER: _ClassVar[int]
    TRAINING_MU_FIELD_NUMBER: _ClassVar[int]
    model: _oracle_pb2.Description
    data_set: str
    delta: float
    teachers: int
    class_names: _containers.RepeatedScalarFieldContainer[str]
    hint_shape: _containers.RepeatedScalarFieldContainer[int]
    training_mu: float
    def __init__(self, model: _Optional[_Union[_oracle_pb2.Description, _Mapping]] = ..., data_set: _Optional[str] = ..., delta: _Optional[float] = ..., teachers: _Optional[int] = ..., class_names: _Optional[_Iterable[str]] = ..., hint_shape: _Optional[_Iterable[int]] = ..., training_mu: _Optional[float] = ...) -> None: ...

class PrivateBudget(_message.Message):
    __slots__ = ("limit", "spent", "remaining", "evaluations")
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    SPENT_FIELD_NUMBER: _ClassVar[int]
    REMAINING_FIELD_NUMBER: _ClassVar[int]
    EVALUATIONS_FIELD_NUMBER: _ClassVar[int]
    limit: int
    spent: int
    remaining: int
    evaluations: int
    def __init__(self, limit: _Optional[int] = ..., spent: _Optional[int] = ..., remaining: _Optional[int] = ..., evaluations: _Optional[int] = ...) -> None: ...

class PrivateRequest(_message.Message):
    __slots__ = ("model", "version", "request_id", "inputs", "kind", "mu", "radius", "centre")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    MU_FIELD_NUMBER: _ClassVar[int]
    RADIUS_FIELD_NUMBER: _ClassVar[int]
    CENTRE_FIELD_NUMBER: _ClassVar[int]
    model: str
    version: str
    request_id: str
    inputs: _containers.RepeatedCompositeFieldContainer[_oracle_pb2.NamedTensor]
    kind: str
    mu: float
    radius: float
    centre: _oracle_pb2.Tensor
    def __init__(self, model: _Optional[str] = ..., version: _Optional[str] = ..., request_id: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[_oracle_pb2.NamedTensor, _Mapping]]] = ..., kind: _Optional[str] = ..., mu: _Optional[float] = ..., radius: _Optional[float] = ..., centre: _Optional[_Union[_oracle_pb2.Tensor, _Mapping]] = ...) -> None: ...

class PrivateReply(_message.Message):
    __slots__ = ("values", "sd")
    VALUES_FIELD_NUMBER: _ClassVar[int]
    SD_FIELD_NUMBER: _ClassVar[int]
    values: _oracle_pb2.Tensor
    sd: float
    def __init__(self, values: _Optional[_Union[_oracle_pb2.Tensor, _Mapping]] = ..., sd: _Optional[float] = ...) -> None: ...
