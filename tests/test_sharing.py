"""No key holds up another, or gets much more work than it pays for. Work is counted, never timed."""

import contextlib
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from services import wait_until
from support import coordinate_moves, exact_differences, relative_error, seeded, served, stock_outputs, write_graph
from wire import ask, bearer, outcome, raw, request

from zoracle.client import connect
from zoracle.core.noise import Noise
from zoracle.core.offset import Offset
from zoracle.core.probes import InputBasis, InputDirections, WeightCoordinates, WeightDirections
from zoracle.core.query import Query
from zoracle.oracle import serve
from zoracle.oracle.hardware import Hardware
from zoracle.oracle.ledger import PERMISSIONS, Keys
from zoracle.oracle.queries.chooser import Choice
from zoracle.oracle.queries.plan import plan
from zoracle.oracle.server import guard, scheduler, streaming
from zoracle.oracle.server.admission import Queue
from zoracle.protos import codec, errors, parsing
from zoracle.protos import oracle_pb2 as pb
from zoracle.protos.parsing import parsed


@contextlib.contextmanager
def keyed(file, folder, *names, **options):
    """A server, a bare stub, and a key for each name."""
    with serve(file, keys=True, ledger=folder / "ledger", **options) as server, raw(server.address) as stub:
        yield server, stub, *(Keys(server.oracle.database).create(name, [file.stem], PERMISSIONS) for name in names)


@pytest.fixture
def silence():
    """Makes streams of requests that send nothing until the test ends."""
    ended = threading.Event()
    yield lambda: (message for message in iter(ended.wait, True))
    ended.set()


def calls(server, method, ending):
    labels = {"method": method, "outcome": ending}
    samples = (sample for metric in server.oracle.registry.collect() for sample in metric.samples)
    return sum(s.value for s in samples if s.name == "zoracle_calls_total" and labels.items() <= s.labels.items())


def in_progress(server):
    return server.oracle.registry.get_sample_value("zoracle_calls_in_progress")


def test_keys_that_fill_the_queue_shut_out_no_other_and_lose_it_when_revoked(
    net_file, tmp_path, batch, silence, monkeypatch
):
    monkeypatch.setattr(guard, "_RECHECK_SECONDS", 0)
    with keyed(net_file, tmp_path, "ann", "bob", "cy") as (server, stub, ann, bob, cy):
        idle = [stub.Query(silence(), metadata=bearer(key)) for key in (ann, bob) for _ in range(32)]
        wait_until(lambda: in_progress(server) == 64)
        with connect(server.address, key=cy, patience=0) as model:
            assert len(model.loss(*batch)) == 12
        Keys(server.oracle.database).revoke("ann")
        wait_until(lambda: calls(server, "Query", "BAD_KEY") == 32)
        assert in_progress(server) == 32 and {call.code() for call in idle[:32]} == {grpc.StatusCode.CANCELLED}


@pytest.mark.parametrize(
    ("path", "method"),
    [
        *((f"zoracle.v1.Oracle/{name}", name) for name in pb.DESCRIPTOR.services_by_name["Oracle"].methods_by_name),
        *((f"zoracle.v1.PrivateOracle/{name}", f"Private{name}") for name in ("Describe", "GetBudget", "Ask")),
        ("grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", "Reflection"),
    ],
)
def test_a_call_that_sends_nothing_is_ended(net_file, silence, path, method):
    with serve(net_file, idle_seconds=0.05, path="general") as server, raw(server.address) as stub:
        assert stub.channel.stream_stream(f"/{path}")(silence()).code() == grpc.StatusCode.CANCELLED
        wait_until(lambda: calls(server, method, "IDLE") == 1 and in_progress(server) == 0)


def test_a_call_that_reads_nothing_is_ended_but_one_that_waits_for_the_oracle_is_not(tmp_path, monkeypatch):
    text = "g (float[N, 1] x) => (float[N, 100000] y) { y = MatMul(x, w) }"
    file = write_graph(tmp_path / "m.onnx", text, {"w": torch.ones(1, 100_000)})
    with serve(file, share_outputs=True, idle_seconds=1) as server, raw(server.address) as stub:
        ended, real = threading.Event(), Choice.differences
        monkeypatch.setattr(Choice, "differences", lambda *given: ended.wait() and real(*given))
        probes = {"input": "x", "directions": {"seeds": [0]}}
        waiting = stub.Query(iter([request(stub, torch.ones(1, 1), [0], mu=0.1, input_probes=probes)]))
        monkeypatch.setattr(Hardware, "is_light", lambda *_: True)
        assert next(waiting).charged == 1
        unread = stub.Query(iter([request(stub, torch.ones(200, 1), want_outputs=True)]))
        wait_until(lambda: calls(server, "Query", "IDLE") == 1)
        ended.set()
        assert outcome(lambda: waiting)[1] is None and unread.cancel() is not None


@given(st.lists(st.integers(1, 1 << 28), max_size=64))
def test_callers_with_many_requests_leave_bytes_for_another(sizes):
    queue = Queue(64, 32, 4 << 30, 64)
    with contextlib.ExitStack() as places:
        for number, size in enumerate([*sizes, *[1 << 28] * 24]):
            with contextlib.suppress(errors.Busy):
                places.enter_context(queue.place(f"key {number % 4}"))(size)
        places.enter_context(queue.place("another"))(1 << 24)
        assert queue._bytes["another"] == 1 << 24


@pytest.fixture
def stuck(monkeypatch):
    """A stack of the main lane lasts until the event is set, or the test ends."""
    began, freed, real = threading.Event(), threading.Event(), Choice.differences

    def differences(choice, stack):
        if not choice._plan.express:
            began.set()
            freed.wait(60)
        return real(choice, stack)

    monkeypatch.setattr(Choice, "differences", differences)
    yield began, freed
    freed.set()


def test_light_queries_pass_a_turn_that_does_not_end_and_others_get_heartbeats(
    net, net_file, tmp_path, batch, stuck, monkeypatch
):
    monkeypatch.setattr(scheduler, "_SIGN_OF_LIFE_SECONDS", 0.01)
    monkeypatch.setattr(streaming, "_HEARTBEAT_SECONDS", 0)
    (began, freed), (x, y), coordinates = stuck, batch, {"0.weight": range(8)}
    with keyed(net_file, tmp_path, "ann", "bob", tunable="*", device="cpu") as (server, stub, ann, bob):
        message = request(stub, x, y, mu=0.1, weight_directions={"seeds": range(5000)}, metadata=bearer(ann))
        first = stub.Query(iter([message]), metadata=bearer(ann))
        assert began.wait(60)
        second = stub.Query(iter([message]), metadata=bearer(bob))
        with connect(server.address, key=bob) as model:
            labels, found = model.predict(x), model.differences(x, y, coordinates=coordinates, mu=0.1, per_row=True)
        for call in (first, second):
            assert next(call).charged and [next(call).ByteSize() for _ in range(3)] == [0, 0, 0]
            call.cancel()
        freed.set()
    assert torch.equal(labels, net(x).argmax(1))
    assert (
        relative_error(found["0.weight"], exact_differences(net, x, y, coordinate_moves(net, coordinates, 0.1))) < 2e-2
    )


def test_both_lanes_answer_probes_of_one_model_at_once(net, net_file, tmp_path, batch):
    coordinates, (x, y) = {"0.weight": range(12), "6.weight": range(12)}, batch
    exact = exact_differences(net, x, y, coordinate_moves(net, coordinates, 0.1))
    with keyed(net_file, tmp_path, "ann", "bob", "cy", tunable="*") as (server, _, *keys):

        def worst(key):
            with connect(server.address, key=key) as model:
                asked = (
                    model.differences(x[:n], y[:n], coordinates=coordinates, mu=0.1, per_row=True) for n in range(1, 13)
                )
                found = [torch.cat(list(answer.values())) for answer in asked]
            return max(relative_error(one, exact[:, : one.shape[1]]) for one in found)

        with ThreadPoolExecutor(3) as threads:
            assert max(threads.map(worst, keys)) < 2e-2


@pytest.mark.parametrize("deterministic", [False, True])
def test_turns_are_shorter_while_short_queries_come(net_file, tmp_path, batch, deterministic, monkeypatch):
    sizes, real = [], Choice.differences
    monkeypatch.setattr(
        Choice, "differences", lambda choice, stack: sizes.append(stack[0].count) or real(choice, stack)
    )
    monkeypatch.setattr(Hardware, "stack", lambda *_, **__: 32)
    monkeypatch.setattr(Hardware, "is_light", lambda *_: False)
    for name in ("_SHORT_SECONDS", "_HURRY_SECONDS"):
        monkeypatch.setattr(scheduler, name, 1e9)
    with (
        keyed(net_file, tmp_path, "ann", "bob", tunable="*", deterministic=deterministic) as (server, _, *keys),
        connect(server.address, key=keys[0]) as ann,
        connect(server.address, key=keys[1]) as bob,
    ):
        alone = [ann.differences(*batch, seeds=range(32), mu=0.1) for _ in range(2)]
        bob.loss(*batch)
        assert relative_error(ann.differences(*batch, seeds=range(32), mu=0.1), alone[0]) < 4e-2
    assert sizes == [32, 32, *([32] if deterministic else [4] * 8)]


def test_failures_that_waste_work_are_free_only_a_few_times_a_day(tmp_path, monkeypatch):
    text = "g (int64[N] i, float[N, 3] x) => (float[N, 3] y) { e = Gather(w, i) y = Add(e, x) }"
    file = write_graph(tmp_path / "m.onnx", text, {"w": seeded(lambda: torch.randn(2, 3))})
    monkeypatch.setattr(Hardware, "rows", lambda *_: 2)
    with serve(file, output_kind="logits") as server, connect(server.address) as model:

        def charged(bad_row):
            rows, before = {"i": 9 * (torch.arange(10) == bad_row), "x": torch.ones(10, 3)}, server.spent
            with pytest.raises(errors.ModelFailed):
                model.differences(rows, [0] * 10, probes=InputDirections("x", range(5)))
            return server.spent - before

        assert [charged(0) for _ in range(12)] == [0] * 12
        assert [charged(9) for _ in range(12)] == [0] * 10 + [8 * 5] * 2
        assert charged(0) == 0 and model.spent == server.spent


def test_a_row_of_free_size_has_a_limit(tmp_path):
    text = "g (float[N, C, H, W] x) => (float[N, 3] y) { c = Conv(x, k) p = GlobalAveragePool(c) y = Flatten(p) }"
    file = write_graph(tmp_path / "m.onnx", text, {"k": torch.eye(3).view(3, 3, 1, 1)})
    with served(file, output_kind="logits") as model:
        assert len(model.predict(torch.zeros(1, 3, 1080, 1920))) == 1
        with pytest.raises(errors.TooLarge, match="4,000,000 pixels or positions in a row; the limit is 2,097,152"):
            model.predict(torch.zeros(1, 3, 2000, 2000))
        assert model.spent == 1


def test_a_long_history_of_steps_is_refused_raw_and_the_client_pays_once_for_it_anywhere(net_file, tmp_path, batch):
    sizes = seeded(lambda: (torch.randn(2500) / 1000).tolist())
    offset = Offset(steps=WeightDirections(range(2500), {}), sizes=sizes)
    options = {"tunable": "*", "ledger": tmp_path / "ledger"}
    with serve(net_file, **options) as one, serve(net_file, **options) as other, raw(one.address) as stub:
        message = request(stub, *batch, want_losses=True, offset=offset.to_proto())
        assert ask(stub, message)[1] == "TOO_LARGE"
        with connect(one.address) as first, connect(other.address) as second:
            name = first.description.inputs[0].name
            for steps in (1000, 2000, 2400):
                first.at(Offset(steps=WeightDirections(range(steps), {}), sizes=sizes[:steps])).loss(*batch)
            query, before = Query({name: batch[0]}, batch[1], "cross_entropy", offset, want_losses=True), one.spent
            found = [model.backend.ask(query, "the same id").losses for model in (first, second)]
            assert one.spent - before == 12
            dense = first.at(offset.expanded(first.description)).loss(*batch)
    for losses in found:
        torch.testing.assert_close(losses.float(), dense)


def attention(folder):
    text = """g (float[N, L, 4] x) => (float[N, 4] y) {
        q = MatMul(x, w) k = Transpose<perm = [0, 2, 1]>(x) s = MatMul(q, k) p = Softmax(s) v = MatMul(p, x)
        y = ReduceMean<keepdims = 0>(v, axes) }"""
    return write_graph(folder / "m.onnx", text, {"w": torch.eye(4), "axes": torch.tensor([1])})


def test_attention_is_known_to_grow_with_the_square_of_the_length(tmp_path):
    file, x = attention(tmp_path), seeded(lambda: torch.randn(1, 18_000, 4))
    with serve(file, memory="256MB", output_kind="logits") as server, connect(server.address) as model:
        assert server.models["m"].prepared.survey.row_sizes({"x": x}).largest == 18_000**2
        with pytest.raises(errors.TooLarge, match="do not fit in the oracle's memory"):
            model.predict(x)
        assert model.predict(x[:, :1000]) == stock_outputs(file, x[:, :1000])[0].argmax() and server.spent == 1


_GROWING = {
    "unpadded convolutions": (
        """g (float[N, 1, H, W] x) => (float[N, 64] y) {
        a = MaxPool<kernel_shape = [29, 29], strides = [4, 4]>(x) big = Conv(a, k) p = GlobalAveragePool(big)
        y = Flatten(p) }""",
        {"k": torch.ones(64, 1, 1, 1)},
        {"x": (1, 1000, 1000)},
        64 * 243**2,
    ),
    "attention among patches": (
        """g (float[N, 1, H, W] x) => (float[N, 2] y) {
        a = Conv<strides = [16, 16]>(x, k) t = Reshape(a, flat) u = Transpose<perm = [0, 2, 1]>(t) big = MatMul(u, t)
        v = MatMul(t, big) y = ReduceMean<keepdims = 0>(v, last) }""",
        {"k": torch.ones(2, 1, 16, 16), "flat": torch.tensor([0, 2, -1]), "last": torch.tensor([2])},
        {"x": (1, 1024, 1024)},
        4096**2,
    ),
    "an image beside a sequence": (
        """g (float[N, 1, H, W] x, float[N, L, 2] s) => (float[N, 2] y) {
        u = Transpose<perm = [0, 2, 1]>(s) big = MatMul(s, u) v = MatMul(u, big) m = ReduceMean<keepdims = 0>(v, last)
        p = GlobalAveragePool(x) f = Flatten(p) y = Add(m, f) }""",
        {"last": torch.tensor([2])},
        {"x": (1, 32, 32), "s": (14_000, 2)},
        14_000**2,
    ),
    "a sequence padded to whole windows": (
        """g (float[N, 1, L] x) => (float[N, 64] y) {
        l = Shape<start = 2>(x) n = Neg(l) more = Mod(n, window) pads = Concat<axis = 0>(zeros, more) a = Pad(x, pads)
        big = Conv(a, k) p = GlobalAveragePool(big) y = Flatten(p) }""",
        {"k": torch.ones(64, 1, 1), "window": torch.tensor([128]), "zeros": torch.zeros(5, dtype=torch.int64)},
        {"x": (1, 128_000)},
        64 * 128_000,
    ),
}


@pytest.mark.parametrize("name", _GROWING)
def test_the_largest_tensor_of_a_large_row_is_foreseen(name, tmp_path):
    text, weights, shapes, largest = _GROWING[name]
    with serve(write_graph(tmp_path / "m.onnx", text, weights), output_kind="logits", path="general") as server:
        rows = {name: torch.zeros(1, *shape) for name, shape in shapes.items()}
        assert 0.6 * largest <= server.models["m"].prepared.survey.row_sizes(rows).largest <= 4 * largest


def test_a_long_recurrent_row_is_not_light(tmp_path):
    text = """g (float[N, L, 1] x) => (float[N, 64] y) {
        t = Transpose<perm = [1, 0, 2]>(x) "", h = RNN<hidden_size = 64>(t, w, r) y = Squeeze(h, first) }"""
    weights = {"w": torch.ones(1, 64, 1), "r": torch.eye(64)[None], "first": torch.tensor([0])}
    with serve(write_graph(tmp_path / "m.onnx", text, weights), output_kind="logits") as server:
        queries = (Query({"x": torch.zeros(1, length, 1)}, want_labels=True) for length in (20, 20_000))
        assert [plan(server.models["m"], query).light for query in queries] == [True, False]


def test_a_repeat_is_free_whether_its_large_offset_travels_whole_or_is_cached(net_file, batch, monkeypatch):
    monkeypatch.setattr(parsing, "_MOST_FIELDS", 1000)
    monkeypatch.setattr(parsing, "_LARGE_MESSAGE", 4000)
    with served(net_file, tunable="*") as model:
        offset = Offset({name: torch.ones(tensor.shape) / 99 for name, tensor in model.description.tunable.items()})
        query = Query({model.description.inputs[0].name: batch[0]}, batch[1], "cross_entropy", offset, want_losses=True)
        assert replace(query, offset=Offset()).to_proto().ByteSize() < 3500 < 4000 < query.to_proto().ByteSize()
        first, second = (model.backend.ask(query, "one id").losses for _ in range(2))
        assert model.spent == 12 and torch.equal(first, second)


def test_the_size_of_a_request_follows_the_memory(net_file):
    with served(net_file, memory="256MB") as small, served(net_file, memory="4GB") as large:
        assert (small.description.limits.request_bytes, large.description.limits.request_bytes) == (32e6, 1 << 28)


@pytest.mark.parametrize(
    "fields",
    [
        lambda many: {"weight_directions": {"seeds": many}},
        lambda many: {"input_probes": {"directions": {"seeds": many}}},
        lambda many: {"offset": {"steps": {"seeds": many}}},
        lambda many: {"input_probes": {"cosines": {"frequencies": many}}},
        lambda many: {"offset": {"dense": [{"tensor": {"shape": many}}]}},
        lambda many: {"offset": {"dense": [{}] * 300_000}},
    ],
)
def test_a_request_of_too_many_parts_is_refused_before_it_is_decoded(server, batch, fields, monkeypatch):
    monkeypatch.setattr(Query, "from_proto", None)
    with raw(server.address) as stub:
        message = request(stub, *batch, want_losses=True, **fields(range((1 << 20) + 1)))
        assert outcome(lambda: stub.Query(codec.fragments(message)))[1] == "TOO_LARGE"


@given(st.binary(max_size=40))
def test_counting_a_large_message_refuses_only_what_protobuf_refuses(ending):
    data = pb.QueryRequest(targets={"data": bytes(1 << 19)}).SerializeToString() + ending
    try:
        expected = pb.QueryRequest.FromString(data)
    except Exception:
        with pytest.raises((errors.InvalidArgument, errors.TooLarge)):
            parsed(pb.QueryRequest, data)
    else:
        assert parsed(pb.QueryRequest, data) == expected


@pytest.mark.parametrize("probes", ["coordinates", "basis", "votes"])
def test_a_request_whose_tensors_are_lifted_out_gets_the_same_answer_and_is_paid_once(
    exact_server, exact_model, probes, monkeypatch
):
    x, y, name = (
        seeded(lambda: torch.rand(4200, 1, 8, 8)),
        torch.arange(4200) % 10,
        exact_model.description.inputs[0].name,
    )
    asked = {
        "coordinates": {"probes": WeightCoordinates({"6.bias": torch.arange(10)}), "mu": 0.1},
        "basis": {"probes": InputBasis(name, x[:1]), "mu": 0.1},
        "votes": {"noise": Noise.of(name, 0.5, range(4200), 1)},
    }[probes]
    query = Query({name: x}, y, offset=Offset({"6.weight": torch.ones(10, 24) / 99}), **asked)
    with raw(exact_server.address) as stub:

        def answer(query):
            message = query.to_proto()
            message.request_id = f"lifted {probes}"
            first, *blocks = stub.Query(codec.fragments(message))
            return first.charged, [block for block in blocks if block.ByteSize()]

        _, expected = answer(query)
        monkeypatch.setattr(parsing, "_LARGE_MESSAGE", 0)
        assert [answer(query) for _ in range(2)] == [(query.evaluations, expected), (0, expected)]
        assert answer(replace(query, inputs={name: x.flip(0)}))[0] == query.evaluations


@pytest.mark.parametrize("method", ["Query", "QuickQuery"])
@pytest.mark.parametrize(("token", "label", "reason"), [(0, 9, "WRONG_LABEL"), (9, 0, "MODEL_FAILED")])
def test_a_request_that_ends_in_an_error_is_freed_without_the_collector(
    method, token, label, reason, tmp_path, monkeypatch
):
    file = write_graph(
        tmp_path / "m.onnx", "g (int64[N] i) => (float[N, 3] y) { y = Gather(w, i) }", {"w": torch.eye(3)}
    )
    read, real = [], Query.from_proto

    def noted(*given):
        read.append(weakref.ref((query := real(*given)).inputs["i"]))
        return query

    monkeypatch.setattr(Query, "from_proto", noted)
    monkeypatch.setattr(guard, "note", lambda *_, **__: None)  # pytest would keep the record, and its traceback
    with serve(file, output_kind="logits", path="general") as server, raw(server.address) as stub:
        message = request(stub, torch.tensor([token]), [label], want_losses=True)
        gc.disable()
        try:
            assert (
                outcome(lambda: getattr(stub, method)(iter([message]) if method == "Query" else message))[1] == reason
            )
            wait_until(lambda: read[0]() is None, 10)
        finally:
            gc.enable()
