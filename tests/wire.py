"""Calling an oracle as a client in another language would: through the generated stubs, with no checks first."""

import contextlib

import grpc
import wire_client
from grpc_health.v1 import health_pb2, health_pb2_grpc

from zoracle.protos import oracle_pb2 as pb
from zoracle.protos import oracle_pb2_grpc


@contextlib.contextmanager
def raw(address):
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        stub = oracle_pb2_grpc.OracleStub(channel)
        stub.channel = channel
        yield stub


def bearer(key):
    return [("authorization", f"Bearer {key}")]


def tensor(values):
    return pb.Tensor(**wire_client.tensor(values))


def named(tensors):
    return [pb.NamedTensor(name=name, tensor=tensor(values)) for name, values in tensors.items()]


def request(stub, x, y=None, *, coordinates=None, metadata=None, **fields):
    name = stub.Describe(pb.ModelRequest(model=fields.get("model")), metadata=metadata).inputs[0].name
    if coordinates is not None:
        fields = {"mu": 0.01, "weight_coordinates": pb.WeightCoordinates(indices=named(coordinates))} | fields
    return pb.QueryRequest(inputs=named({name: x}), targets=None if y is None else tensor(y), **fields)


def outcome(call):
    """What came of a call: its replies, and its reason and message, or None for both."""
    replies = []
    try:
        answer = call()
        for reply in answer if hasattr(answer, "__next__") else getattr(answer, "replies", [answer]):
            replies.append(reply)
    except grpc.RpcError as error:
        return replies, wire_client.reason(error), error.details()
    return replies, None, None


def ask(stub, message, **options):
    return outcome(lambda: stub.Query(iter([message]), timeout=60, **options))


def serving(address, service):
    with raw(address) as stub:
        reply = health_pb2_grpc.HealthStub(stub.channel).Check(health_pb2.HealthCheckRequest(service=service))
    return reply.status == reply.SERVING
