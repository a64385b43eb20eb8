"""A client written from oracle.proto and docs/protocol.md alone. It imports nothing of zoracle's, nor torch.

    pip install grpcio-tools grpcio-status numpy
    python examples/wire_client.py 127.0.0.1:50051 protos/oracle.proto batch.npz gradient.npz

batch.npz holds `x` as the model takes it, and targets `y`. The result has the differences along seeded directions, and
the gradient that they estimate for each tunable tensor. A key is read from ZORACLE_KEY. There is no TLS here, so use it
on loopback only.
"""

import argparse
import importlib
import math
import os
import sys
import tempfile
from hashlib import sha256
from pathlib import Path

import grpc
import numpy as np
from google.rpc import error_details_pb2
from grpc_status import rpc_status

FRAGMENT_BYTES = 1 << 20


def generated(proto):
    """The modules of messages and of stubs, compiled now."""
    from grpc_tools import protoc

    with tempfile.TemporaryDirectory() as out:
        if protoc.main(["protoc", f"-I{proto.parent}", f"--python_out={out}", f"--grpc_python_out={out}", proto.name]):
            sys.exit(f"cannot compile {proto}")
        sys.path.insert(0, out)
        return importlib.import_module("oracle_pb2"), importlib.import_module("oracle_pb2_grpc")


def tensor(values):
    """The fields of a Tensor."""
    values = np.asarray(values)
    data = values.astype(values.dtype.newbyteorder("<")).tobytes()
    return {"dtype": values.dtype.name, "shape": values.shape, "data": data}


def array(message):
    return np.frombuffer(message.data, np.dtype(message.dtype).newbyteorder("<")).reshape(message.shape)


def reason(error):
    """The stable reason of a failed call; or its gRPC code, if the oracle gave none."""
    status, info = rpc_status.from_call(error), error_details_pb2.ErrorInfo()
    return info.reason if status and status.details[0].Unpack(info) else error.code().name


def signs(seed, name, shape):
    key = int.from_bytes(sha256(seed.to_bytes(8, "little") + name.encode()).digest()[:8], "little")
    size = math.prod(shape)
    z = np.arange(1, size // 64 + 2, dtype=np.uint64) * 0x9E3779B97F4A7C15 + key
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9
    z = (z ^ z >> 27) * 0x94D049BB133111EB
    bits = np.unpackbits((z ^ z >> 31).astype("<u8").view(np.uint8), bitorder="little")
    return 1.0 - 2.0 * bits[:size].reshape(shape)


def direction(seed, name, shape, rank, factor_seed):
    """At a scale of 1."""
    m, n = math.prod(shape[:1]), math.prod(shape[1:])
    if not 0 < rank < min(m, n):
        return signs(seed, name, shape)
    return (signs(seed, name, (m, rank)) @ signs(factor_seed, f"{name}/right", (rank, n))).reshape(shape) / rank**0.5


def default_scales(description):
    smallest = min((tunable.rms for tunable in description.tunable if tunable.rms), default=1.0)
    return {tunable.name: tunable.rms or smallest for tunable in description.tunable}


def revision(description):
    digests = (sha256(name).digest() for name in sorted(tunable.name.encode() for tunable in description.tunable))
    return f"{description.version}/{sha256(b''.join(digests)).hexdigest()[:16]}"


def messages(request):
    data = request.SerializeToString()
    if len(data) <= FRAGMENT_BYTES:
        return [request]
    return [type(request)(fragment=data[at : at + FRAGMENT_BYTES]) for at in range(0, len(data), FRAGMENT_BYTES)]


def mean_differences(replies, probes, sides):
    """[probes, sides] from the blocks of an answer, and its charge."""
    differences, charged = np.full((probes, sides), np.nan), 0
    for reply in replies:
        charged += reply.charged
        if reply.HasField("differences"):
            block = array(reply.differences)
            differences[reply.first_probe : reply.first_probe + len(block)] = block[:, :, 0]
    return differences, charged


def main(given):
    pb, stubs = generated(given.proto)
    batch, seeds, factor_seed = np.load(given.batch), range(given.directions), given.directions
    metadata = [("authorization", f"Bearer {key}")] if (key := os.environ.get("ZORACLE_KEY")) else []
    with grpc.insecure_channel(given.address, [("grpc.enable_http_proxy", 0)]) as channel:
        oracle = stubs.OracleStub(channel)
        description = oracle.Describe(pb.ModelRequest(), metadata=metadata)
        request = pb.QueryRequest(
            version=f"{revision(description)}@{description.pin}",
            inputs=[{"name": description.inputs[0].name, "tensor": tensor(batch["x"])}],
            targets=tensor(batch["y"]),
            weight_directions={"seeds": seeds, "rank": given.rank, "factor_seed": factor_seed},
            mu=given.mu,
            central=True,
        )
        replies = oracle.Query(iter(messages(request)), metadata=metadata)
        differences, charged = mean_differences(replies, len(seeds), sides=2)

    # Each slope is the gradient's product with a direction, whose values have a variance of scale².
    slopes, scales, gradient = (differences[:, 0] - differences[:, 1]) / (2 * given.mu), default_scales(description), {}
    for tunable in description.tunable:
        name, shape = tunable.name, tuple(tunable.shape)
        terms = (slopes[seed] * direction(seed, name, shape, given.rank, factor_seed) for seed in seeds)
        gradient[f"gradient/{name}"] = sum(terms) / len(seeds) / scales[name]
    np.savez(given.out, differences=differences, **gradient)
    print(f"{len(seeds)} directions, for {charged:,} evaluations")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("address")
    for path in ("proto", "batch", "out"):
        parser.add_argument(path, type=Path)
    parser.add_argument("--directions", type=int, default=64)
    parser.add_argument("--mu", type=float, default=1e-3)
    parser.add_argument("--rank", type=int, default=0, help="of the directions of matrices; 0 for plain signs")
    try:
        main(parser.parse_args())
    except grpc.RpcError as error:
        sys.exit(f"{reason(error)}: {error.details()}")
