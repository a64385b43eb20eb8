"""Mistakes get a typed error that names the cause, cost nothing, and tell nothing of the model."""

import random
import struct
import sys
import time

import grpc
import numpy as np
import psutil
import pytest
import torch
from services import OracleProcess, free_port
from support import DETERMINISTIC, served, write_graph
from wire import ask, named, outcome, raw, request, tensor

from zoracle.client import connect
from zoracle.oracle import serve
from zoracle.oracle.ledger import Database, Ledger
from zoracle.protos import errors
from zoracle.protos import oracle_pb2 as pb

X, Y = np.zeros((3, 1, 8, 8), np.float32), np.array([0, 1, 2])
NAN = np.where(np.arange(X.size).reshape(X.shape) == 70, np.nan, X).astype(np.float32)
MISTAKES = {
    "shape": ({"x": X[:, :, :7]}, errors.WrongShape, r"\[3, 1, 7, 8\]; the model takes \[rows, 1, 8, 8\]"),
    "no batch axis": ({"x": X[0]}, errors.WrongShape, r"\[1, 8, 8\]"),
    "fewer targets": ({"y": Y[:2]}, errors.WrongShape, "x has 3 rows"),
    "dtype": ({"x": X.astype(np.uint8)}, errors.WrongDtype, "uint8.*divide by 255"),
    "float labels": ({"y": Y + 0.5}, errors.WrongDtype, "labels must be integers"),
    "large label": ({"y": Y + 8}, errors.WrongLabel, "row 2 has label 10"),
    "negative label": ({"y": Y - 100}, errors.WrongLabel, "row 0 has label -100"),
    "tensor name": ({"coordinates": {"0.wieght": [0]}}, errors.UnknownTensor, "'0.wieght'; the nearest are 0.weight"),
    "large index": ({"coordinates": {"0.bias": [0, 4]}}, errors.WrongIndex, "index 4 is outside '0.bias'"),
    "negative index": ({"coordinates": {"0.bias": [-1]}}, errors.WrongIndex, "index -1"),
    "NaN": ({"x": NAN}, errors.NotFinite, r"nan at \[1, 0, 0, 6\]"),
    "beyond float32": ({"x": X.astype(np.float64) + 1e300}, errors.NotFinite, "inf"),
    "NaN mu": ({"mu": float("nan")}, errors.NotFinite, "mu is nan"),
    "zero mu": ({"mu": 0.0}, errors.InvalidArgument, "mu is 0"),
    "empty batch": ({"x": X[:0], "y": Y[:0]}, errors.EmptyBatch, "no rows"),
    "loss": ({"loss": "hinge"}, errors.InvalidArgument, "no loss 'hinge'"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_named_and_free(server, model, mistake):
    wrong, kind, cause = MISTAKES[mistake]
    arguments, spent = {"x": X, "y": Y, "coordinates": {"0.bias": [0]}, "mu": 0.01} | wrong, server.spent
    with pytest.raises(kind, match=cause) as early:
        model.differences(**arguments)
    assert type(early.value) is kind
    with raw(server.address) as stub:
        message = request(stub, **arguments)
        told = [], errors.reason(kind), str(early.value)
        assert ask(stub, message) == outcome(lambda: stub.QuickQuery(message)) == told
    assert (model.spent, server.spent) == (0, spent)


def test_an_unreachable_server_is_named_and_free(net_file):
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(errors.Unreachable, match=f"cannot reach an oracle at {address}"):
        connect(address)
    with serve(net_file) as server, connect(server.address, patience=0.2, budget=3) as model:
        server.stop()
        for _ in range(2):  # the first must not keep its hold on the caller's own budget
            with pytest.raises(errors.Unreachable, match=server.address):
                model.loss(X, Y)
        assert model.spent == server.spent == 0
    with pytest.raises(errors.InvalidArgument, match="connection is closed"):
        model.loss(X, Y)


@pytest.mark.parametrize("address", ["", "localhost", "http://127.0.0.1:1", "127.0.0.1:99999", "127.0.0.1:1,"])
def test_a_malformed_address_is_named(address):
    with pytest.raises(errors.InvalidArgument, match="HOST:PORT"):
        connect(address)


SECRETS = np.random.default_rng(0).normal(size=(2, 5, 5)).astype(np.float32)


@pytest.fixture(scope="module")
def secret_file(tmp_path_factory):
    """An id past 4 fails inside ONNX Runtime, whose error names the node."""
    text = """secret_graph (int64[N] ids, float[N, 5] x) => (float[N, 5] secret_output) {
        [secret_node] secret_rows = Gather(secret_table, ids)
        secret_sum = Add(secret_rows, x)
        secret_hidden = Tanh(secret_sum)
        secret_output = MatMul(secret_hidden, secret_head)
    }"""
    weights = {"secret_table": SECRETS[0], "secret_head": SECRETS[1]}
    return write_graph(tmp_path_factory.mktemp("secret_folder") / "m.onnx", text, weights)


HIDDEN = {"tunable": "secret_head", "aliases": {"secret_head": "w"}, "output_kind": "logits"}


def assert_tells_nothing(replies, message):
    told = b"".join(reply.SerializeToString() for reply in replies) + (message or "").encode()
    for word in (b"secret", b"Gather", b"MatMul", b"Tanh", b"Traceback", b"onnxruntime", b"torch"):
        assert word not in told
    for value in SECRETS.flat:
        assert not any(form in told for form in (value.tobytes(), struct.pack("<d", value), f"{value:.6f}".encode()))


def valid_requests():
    inputs = named({"ids": np.array([0, 1, 4]), "x": np.ones((3, 5), np.float32)})
    seeds, common = {"seeds": [1, 2]}, {"inputs": inputs, "targets": tensor(Y), "mu": 0.01, "want_losses": True}
    kinds = [
        {"want_labels": True, "request_id": "a", "offset": {"dense": named({"w": np.ones((5, 5), np.float32)})}},
        {"weight_coordinates": {"indices": named({"w": [0, 24]})}, "central": True},
        {"weight_directions": seeds | {"scales": {"w": 1}, "rank": 2}, "offset": {"steps": seeds, "sizes": [1, 2]}},
        {"input_probes": {"input": "x", "coordinates": tensor([4])}, "per_row": True},
        {"input_probes": {"input": "x", "directions": seeds | {"first_row": 3}}},
        {"input_probes": {"input": "x", "cosines": {"frequencies": [2]}}, "loss": "margin"},
        {"input_probes": {"input": "x", "basis": tensor(np.ones((2, 5), np.float32))}},
    ]
    return [pb.QueryRequest(**common, **kind) for kind in kinds]


@pytest.mark.parametrize("path", ["difference", "general"])
def test_no_reply_or_error_holds_the_graph_or_a_hidden_value(secret_file, path, caplog):
    with serve(secret_file, path=path, **HIDDEN) as server, raw(server.address) as stub:
        free = [outcome(lambda m=m: m(pb.ModelRequest())) for m in (stub.Describe, stub.GetBudget, stub.GetWeights)]
        answers = [ask(stub, message) for message in valid_requests()]
        assert [reason for _, reason, _ in free + answers] == [None, None, "NOT_PERMITTED", *[None] * len(answers)]
        spent, failures = server.spent, []
        for message in valid_requests():
            message.inputs[0].tensor.CopyFrom(tensor([0, 1, 5]))
            failures += [ask(stub, message), outcome(lambda m=message: stub.QuickQuery(m))]
        assert {(sum(r.charged for r in replies), reason) for replies, reason, _ in failures} == {(0, "MODEL_FAILED")}
        assert server.spent == spent
    for replies, _, message in free + answers + failures:
        assert_tells_nothing(replies, message)
    assert failures[0][2].split()[-1] in caplog.text and "secret_node" in caplog.text


def test_a_failure_halfway_is_charged_for_what_was_answered(secret_file):
    ids = np.zeros(40_000, np.int64)
    ids[-1] = 5
    inputs = named({"ids": ids, "x": np.ones((len(ids), 5), np.float32)})
    with serve(secret_file, **HIDDEN) as server, raw(server.address) as stub:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("zoracle.oracle.server.scheduler._TURN_SECONDS", 0)
            replies, reason, _ = ask(stub, pb.QueryRequest(inputs=inputs, want_labels=True))
        answered = sum(reply.labels.shape[0] for reply in replies if reply.HasField("labels"))
        assert reason == "MODEL_FAILED" and 0 < answered == sum(reply.charged for reply in replies) == server.spent


_NUMBERS = [0, 1, -1, 2, 5, 255, 1 << 20, (1 << 31) - 1, 1 << 32, 1 << 40, (1 << 63) - 1, -(1 << 63), (1 << 64) - 1]
_FLOATS = [0.0, -1.0, 1e-320, 1e38, 1e308, float("nan"), float("inf"), -float("inf")]
_TEXTS = ["", "w", "x", "ids", "\0", "%s{0}\n", "' OR 1=1 --", "😀" * 3000, "float16", "bool", "int8", "object", "kl"]


def mutate(message, generator):
    """Change one field, anywhere in the message, to a value of its type."""
    fields = [field for field, _ in message.ListFields()] if generator.random() < 0.7 else []
    field = generator.choice(fields or message.DESCRIPTOR.fields)
    value = getattr(message, field.name)
    if generator.random() < 0.1:
        message.ClearField(field.name)
    elif field.name == "scales":
        value[generator.choice(_TEXTS)] = generator.choice(_FLOATS)
    elif field.message_type and field.is_repeated:
        mutate(generator.choice(value) if value and generator.random() < 0.8 else value.add(), generator)
    elif field.message_type:
        mutate(value, generator)
    else:
        noise = [b"", generator.randbytes(len(value)), value[1:], b"\xff" * len(value)] if type(value) is bytes else []
        choices = {field.TYPE_STRING: _TEXTS, field.TYPE_DOUBLE: _FLOATS, field.TYPE_BOOL: [True, False]}
        new = generator.choice([*noise, b"\x01"] if noise else choices.get(field.type, _NUMBERS))
        try:
            if not field.is_repeated:
                setattr(message, field.name, new)
            elif value and generator.random() < 0.6:
                value[generator.randrange(len(value))] = new
            else:
                value.extend([new] * generator.choice([1, 1, 9]))
        except ValueError:  # the number does not fit the field's type
            mutate(message, generator)


def malformed(generator, valid):
    """The serialised messages of one call."""
    message = pb.QueryRequest.FromString(generator.choice(valid).SerializeToString())
    for _ in range(generator.randint(1, 4)):
        mutate(message, generator)
    data, kind = message.SerializeToString(), generator.random()
    cut = generator.randrange(len(data) + 1)
    if kind < 0.15:
        return [data[:cut] + generator.randbytes(generator.randint(0, 3)) + data[cut + generator.choice([1, 9999]) :]]
    halves = [pb.QueryRequest(fragment=half).SerializeToString() for half in (data[:cut], data[cut:])]
    return generator.choice([halves, halves[::-1], halves[:1], [halves[0], data], []]) if kind < 0.3 else [data]


def test_generated_malformed_requests_cause_no_crash_hang_charge_or_leak(secret_file, sized):
    generator, valid, refused, paid, reasons = random.Random(0), valid_requests(), 0, 0, set()
    with serve(secret_file, **HIDDEN, **DETERMINISTIC) as server, raw(server.address) as stub:
        streamed = stub.channel.stream_stream("/zoracle.v1.Oracle/Query", None, pb.QueryReply.FromString)
        quick = stub.channel.stream_unary("/zoracle.v1.Oracle/QuickQuery", None, pb.QueryReplies.FromString)
        before = [ask(stub, message) for message in valid[1:]]
        paid = server.spent
        while refused < sized(1000, 10_000):
            method, messages = generator.choice([streamed, quick]), malformed(generator, valid)
            replies, reason, message = outcome(lambda: method(iter(messages), timeout=30))  # noqa: B023
            assert_tells_nothing(replies, message)
            # Some changes leave a request valid, and it is then paid for as any other.
            paid += 0 if reason else sum(reply.charged for reply in replies)
            assert server.spent == paid
            refused += reason is not None
            reasons.add(reason)
            if reason == "MODEL_FAILED":
                sent = b"".join(pb.QueryRequest.FromString(one).fragment or one for one in messages)
                assert pb.QueryRequest.FromString(sent).inputs[0] != valid[0].inputs[0], "only an id can fail the model"
        assert [ask(stub, message) for message in valid[1:]] == before
    own = {errors.reason(kind) for kind in vars(errors).values() if isinstance(kind, type) and hasattr(kind, "code")}
    assert len(reasons) > 10 and reasons - {None} <= own - {"ZORACLE_ERROR", "UNREACHABLE"}


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")
def test_what_is_tiny_on_the_wire_but_huge_to_expand_is_refused_at_once(tmp_path):
    text = """g (float[N, 1, H, W] x) => (float[N, C] y) {
        wide = Conv(x, kernel)
        pooled = GlobalAveragePool(wide)
        flat = Flatten(pooled)
        y = MatMul(flat, head)
    }"""
    weights = {"kernel": np.ones((4096, 1, 1, 1), np.float32), "head": np.eye(4096, 256, dtype=np.float32)}
    file, ledger = write_graph(tmp_path / "m.onnx", text, weights), str(tmp_path / "ledger")
    small, many = np.ones((1, 1, 2, 2), np.float16), range(50_000)
    options = {"tunable": "*", "ledger": ledger, "memory": "256MB"}
    with OracleProcess(file, **options) as oracle, raw(oracle.address) as stub:
        assert ask(stub, request(stub, small, [0], coordinates={"head": [0]}))[1] is None
        process = psutil.Process(oracle.process.pid)
        process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + (256 << 20),) * 2)
        resident = process.memory_info().rss
        claimed = request(stub, small, want_labels=True)
        claimed.inputs[0].tensor.shape[0] = 1 << 36
        probing = {"mu": 0.1, "input_probes": {"input": "x", "cosines": {"frequencies": [1, 1 << 30, 1 << 30]}}}
        rows = np.ones((20_000, 1, 1, 1), np.float16), np.zeros(20_000, np.uint8)
        steps = {"steps": {"seeds": many}, "sizes": many}
        for message, reason in [
            (claimed, "WRONG_SHAPE"),
            (request(stub, small, [0], **probing), "WRONG_SHAPE"),
            (request(stub, np.ones((1, 1, 600, 600), np.float16), want_labels=True), "TOO_LARGE"),
            (request(stub, *rows, mu=0.1, per_row=True, weight_directions={"seeds": many}), "TOO_LARGE"),
            (request(stub, small, want_labels=True, offset=steps), "TOO_LARGE"),
            (request(stub, small, [0], mu=0.1, weight_directions={"seeds": [1], "rank": 1 << 40}), "INVALID_ARGUMENT"),
        ]:
            assert message.ByteSize() < 1 << 20 and ask(stub, message)[:2] == ([], reason)
        zeros = request(stub, np.zeros((1 << 24, 1, 2, 2), np.float32), want_labels=True)
        for compression in (grpc.Compression.Gzip, grpc.Compression.Deflate):
            assert ask(stub, zeros, compression=compression)[1] in ("UNIMPLEMENTED", "RESOURCE_EXHAUSTED")
        time.sleep(0.1)
        assert process.memory_info().rss - resident < 64 << 20
        assert ask(stub, request(stub, small, want_labels=True))[1] is None
    with Database(ledger) as database:
        assert Ledger(database).spent == 2


def test_steps_that_overflow_or_pass_the_owners_caps_cost_nothing(net_file):
    limits = {"weight_probe": 0.01, "offset": 0.5}
    with serve(net_file, tunable="0.bias", limits=limits) as server, raw(server.address) as stub:
        for fields, reason in [
            ({"coordinates": {"0.bias": [0]}, "mu": 0.011}, "TOO_LARGE"),
            ({"mu": 1e-3, "weight_directions": {"seeds": [1], "scales": {"0.bias": -20}}}, "TOO_LARGE"),
            ({"offset": {"dense": named({"0.bias": np.float32([0, 0, -0.6, 0])})}}, "TOO_LARGE"),
            ({"offset": {"steps": {"seeds": [1, 1], "scales": {"0.bias": 1}}, "sizes": [0.3, 0.3]}}, "TOO_LARGE"),
            ({"offset": {"steps": {"seeds": [1], "scales": {"0.bias": 1e30}}, "sizes": [1e30]}}, "NOT_FINITE"),
        ]:
            assert ask(stub, request(stub, X, Y, want_losses=True, **fields))[1] == reason
        assert server.spent == 0
    with served(net_file, tunable="0.bias", limits=limits) as model:
        model.at({"0.bias": torch.full((4,), 0.5)}).differences(X, Y, coordinates={"0.bias": [0]}, mu=0.01)
        assert model.spent == 3
