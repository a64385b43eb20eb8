"""A small Open Inference Protocol server.

Its messages are built here from the protocol's field numbers, in the protocol's own package and the default pool, as
tritonclient, kserve and mlserver do; so it shares no code with the client, and shows that the two do not collide.
"""

import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import grpc
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_FIELDS = {
    "Empty": "",
    "Named": "string name 1",
    "Index": "*Named models 1",
    "Spec": "string name 1, string datatype 2, *int64 shape 3",
    "Metadata": "string name 1, *string versions 2, string platform 3, *Spec inputs 4, *Spec outputs 5",
    "Contents": "*int32 INT32 2, *int64 INT64 3, *float FP32 6, *double FP64 7, *bytes BYTES 8",
    "Tensor": "string name 1, string datatype 2, *int64 shape 3, Contents contents 5",
    "Request": "string model 1, string version 2, *Tensor inputs 5, *Named outputs 6, *bytes raw 7",
    "Response": "string model 1, string version 2, *Tensor outputs 5, *bytes raw 6",
}
_TYPES = {"INT32": np.int32, "INT64": np.int64, "FP16": np.float16, "FP32": np.float32, "FP64": np.float64}


def _messages():
    file, kinds = (
        descriptor_pb2.FileDescriptorProto(name="oip.proto", package="inference", syntax="proto3"),
        descriptor_pb2.FieldDescriptorProto,
    )
    for name, fields in _FIELDS.items():
        message = file.message_type.add(name=name)
        for kind, key, number in (text.split() for text in fields.split(",") if text):
            label, kind = kinds.LABEL_REPEATED if kind[0] == "*" else kinds.LABEL_OPTIONAL, kind.lstrip("*")
            typed = {"type_name": f".inference.{kind}"} if kind in _FIELDS else {"type": f"TYPE_{kind.upper()}"}
            message.field.add(name=key, number=int(number), label=label, **typed)
    added = descriptor_pool.Default().AddSerializedFile(file.SerializeToString())
    return {name: message_factory.GetMessageClass(added.message_types_by_name[name]) for name in _FIELDS}


MESSAGES = _messages()


@dataclass
class InferenceServer:
    """`predict` maps arrays by name to arrays by name. `inputs` and `outputs` are (name, datatype, shape)."""

    predict: Callable
    inputs: tuple = ()
    outputs: tuple = ()
    raw: bool = True
    most_rows: int | None = None
    message_bytes: int = 4 << 20
    models: tuple | None = ("m",)
    version: str = "1"
    answered: list = field(default_factory=list)

    @contextlib.contextmanager
    def running(self):
        calls = {"ServerLive": "Empty", "ModelMetadata": "Named", "ModelInfer": "Request"}
        calls |= {} if self.models is None else {"RepositoryIndex": "Empty"}
        handlers = {
            name: grpc.unary_unary_rpc_method_handler(
                getattr(self, name), MESSAGES[request].FromString, lambda reply: reply.SerializeToString()
            )
            for name, request in calls.items()
        }
        service = grpc.method_handlers_generic_handler("inference.GRPCInferenceService", handlers)
        with ThreadPoolExecutor(2) as pool:
            server = grpc.server(pool, [service], options=[("grpc.max_receive_message_length", self.message_bytes)])
            port = server.add_insecure_port("127.0.0.1:0")
            server.start()
            try:
                yield f"127.0.0.1:{port}"
            finally:
                server.stop(0).wait()

    def ServerLive(self, request, context):
        return MESSAGES["Empty"]()

    def RepositoryIndex(self, request, context):
        return MESSAGES["Index"](models=[{"name": name} for name in self.models])

    def ModelMetadata(self, request, context):
        if request.name not in (self.models or ("m",)):
            context.abort(grpc.StatusCode.NOT_FOUND, f"Model {request.name} not found")
        inputs, outputs = (
            [dict(zip(("name", "datatype", "shape"), spec, strict=True)) for spec in specs]
            for specs in (self.inputs, self.outputs)
        )
        return MESSAGES["Metadata"](name=request.name, inputs=inputs, outputs=outputs)

    def ModelInfer(self, request, context):
        if request.version not in ("", self.version):
            context.abort(grpc.StatusCode.NOT_FOUND, f"version {request.version} is not loaded")
        rows = request.inputs[0].shape[0]
        if rows > (self.most_rows or rows):
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"batch-size must be <= {self.most_rows}")
        pairs = zip(request.inputs, request.raw, strict=True)
        results = self.predict({t.name: np.frombuffer(raw, _TYPES[t.datatype]).reshape(t.shape) for t, raw in pairs})
        reply = MESSAGES["Response"](model=request.model, version=self.version)
        for name in [output.name for output in request.outputs] or results:
            datatype = next(key for key, dtype in _TYPES.items() if dtype == results[name].dtype)
            tensor = reply.outputs.add(name=name, datatype=datatype, shape=results[name].shape)
            if self.raw:
                reply.raw.append(results[name].tobytes())
            else:
                getattr(tensor.contents, datatype).extend(results[name].ravel().tolist())
        self.answered.append(rows)
        return reply
