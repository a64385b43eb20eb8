"""The protocol's calls, in tensors and typed errors."""

from collections.abc import Mapping, Sequence
from typing import Any

import grpc
import numpy as np
import torch

from ....protos import codec, errors
from ....protos import open_inference_pb2 as pb
from ....protos.oracle_pb2 import Tensor
from ..backend import Meter
from ..waiting import has_work, use_the_wait

# The protocol's name for a dtype, and the field of its typed contents; float16 travels raw only.
_TYPES = {
    "bool": ("BOOL", "bool_contents"),
    "uint8": ("UINT8", "uint_contents"),
    "int8": ("INT8", "int_contents"),
    "int16": ("INT16", "int_contents"),
    "int32": ("INT32", "int_contents"),
    "int64": ("INT64", "int64_contents"),
    "float16": ("FP16", "fp32_contents"),
    "float32": ("FP32", "fp32_contents"),
    "float64": ("FP64", "fp64_contents"),
}
DTYPES = {datatype: dtype for dtype, (datatype, _) in _TYPES.items()}

_METADATA_SECONDS = 10
_Code = grpc.StatusCode
# Servers do not agree on the code for a batch or a message that is too large.
_REFUSALS = (_Code.RESOURCE_EXHAUSTED, _Code.INVALID_ARGUMENT, _Code.FAILED_PRECONDITION, _Code.INTERNAL, _Code.UNKNOWN)


class Refused(errors.ModelFailed):
    """The server would not run a batch: for its size, perhaps, or for what it holds."""


class _Unimplemented(errors.Unreachable):
    """The server lacks a call."""


class Endpoint:
    """One model of a server. The first answer pins its version, so that a run never mixes two."""

    def __init__(self, channel: grpc.Channel, address: str, model: str, meter: Meter, deadline: float) -> None:
        self._channel, self._address, self._meter = channel, address, meter
        self._deadline = deadline
        self.name, self.version = model or self._only_model(), ""

    def metadata(self) -> pb.ModelMetadataResponse:
        request = pb.ModelMetadataRequest(name=self.name)
        return pb.ModelMetadataResponse.FromString(self._call("ModelMetadata", request, _METADATA_SECONDS))

    def infer(self, inputs: Mapping[str, torch.Tensor], outputs: Sequence[str], rows: int) -> dict[str, torch.Tensor]:
        """The named outputs, or with no names the model's usual ones. Those that are not numbers are left out."""
        request = pb.ModelInferRequest(model_name=self.name, model_version=self.version)
        for name, x in inputs.items():
            tensor = codec.encode(x)
            request.inputs.add(name=name, datatype=_TYPES[tensor.dtype][0], shape=tensor.shape)
            request.raw_input_contents.append(tensor.data)
        for name in outputs:
            request.outputs.add(name=name)
        self._meter.count(bytes_sent=request.ByteSize())
        reply = pb.ModelInferResponse.FromString(self._call("ModelInfer", request, self._deadline, rows))
        self.version = self.version or reply.model_version
        raw: Sequence[bytes | None] = reply.raw_output_contents or [None] * len(reply.outputs)
        try:
            pairs = zip(reply.outputs, raw, strict=True)
            return {tensor.name: _decoded(tensor, data) for tensor, data in pairs if tensor.datatype in DTYPES}
        except ValueError as error:
            raise errors.ModelFailed(f"the server at {self._address} gave a malformed answer: {error}") from None

    def close(self) -> None:
        self._channel.close()

    def _only_model(self) -> str:
        try:
            reply = self._call("RepositoryIndex", pb.RepositoryIndexRequest(ready=True), _METADATA_SECONDS)
        except (_Unimplemented, errors.NotPermitted, Refused):
            self._call("ServerLive", pb.ModelMetadataRequest(), _METADATA_SECONDS)  # an empty message
            raise errors.UnknownModel(f"the server at {self._address} lists no models; set model (--model)") from None
        names = sorted({model.name for model in pb.RepositoryIndexResponse.FromString(reply).models})
        if len(names) != 1:
            ready = ", ".join(names) or "none ready"
            raise errors.UnknownModel(f"set model (--model): the server at {self._address} has {ready}")
        return names[0]

    def _call(self, method: str, request: Any, timeout: float, rows: int = 0) -> bytes:
        call: grpc.UnaryUnaryMultiCallable[bytes, bytes]
        call = self._channel.unary_unary(f"/inference.GRPCInferenceService/{method}")
        try:
            if not (rows and has_work(rows)):
                return call(request.SerializeToString(), timeout=timeout)
            answer = call.future(request.SerializeToString(), timeout=timeout)
            use_the_wait(rows)
            return answer.result()
        except grpc.RpcError as error:
            raise self._translated(error) from None

    def _translated(self, error: grpc.RpcError) -> errors.ZoracleError:
        code, said = error.code(), f"the server at {self._address} says: {error.details()}"
        if code == _Code.UNIMPLEMENTED:
            return _Unimplemented(
                f"the gRPC server at {self._address} is not an oracle, and does not speak the Open Inference Protocol"
            )
        if code == _Code.DEADLINE_EXCEEDED:
            return errors.TimedOut(f"the server at {self._address} did not answer before the call's deadline")
        if code == _Code.NOT_FOUND:
            return errors.UnknownModel(f"check model (--model); {said}")
        if code in (_Code.UNAUTHENTICATED, _Code.PERMISSION_DENIED):
            return errors.NotPermitted(said)
        return Refused(said) if code in _REFUSALS else errors.from_rpc_error(error, self._address)


def _decoded(tensor: pb.InferTensor, raw: bytes | None) -> torch.Tensor:
    dtype = DTYPES[tensor.datatype]
    if raw is None:
        raw = np.array(getattr(tensor.contents, _TYPES[dtype][1]), np.dtype(dtype).newbyteorder("<")).tobytes()
    return codec.decode(Tensor(dtype=dtype, shape=tensor.shape, data=raw), f"output {tensor.name!r}")
