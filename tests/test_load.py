"""Fairness, the queue, cancelling, and running out of memory. Work is counted, never timed."""

import contextlib
import itertools
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from services import wait_until
from support import coordinate_moves, exact_differences, relative_error, served, write_graph
from wire import ask, bearer, raw, request

from zoracle.client import connect
from zoracle.core.offset import Offset
from zoracle.core.probes import WeightCoordinates, WeightDirections
from zoracle.core.query import Query
from zoracle.core.runtime import openmp_release
from zoracle.oracle import serve
from zoracle.oracle.difference import running
from zoracle.oracle.difference.compiler import Compiler
from zoracle.oracle.hardware import Hardware
from zoracle.oracle.ledger import PERMISSIONS, Keys
from zoracle.oracle.queries import votes as voting
from zoracle.oracle.queries.chooser import Choice
from zoracle.oracle.queries.chunk import Chunk
from zoracle.oracle.server.admission import Queue
from zoracle.protos import errors


@pytest.fixture
def stacks(monkeypatch):
    """A list that grows with every stack of probes, each of which is one probe and outlasts a turn."""
    done, real = [], Choice.differences

    def slowly(*arguments):
        time.sleep(0.025)
        done.append(None)
        return real(*arguments)

    monkeypatch.setattr(Choice, "differences", slowly)
    monkeypatch.setattr(Hardware, "stack", lambda *_, **__: 1)
    monkeypatch.setattr(Hardware, "is_light", lambda *_: False)
    return done


@contextlib.contextmanager
def endless(stub, batch, count, metadata=None):
    """Calls that have been charged, and would run for many minutes."""
    message = request(stub, *batch, mu=0.1, weight_directions={"seeds": range(50_000)}, metadata=metadata)
    calls = [stub.Query(iter([message]), metadata=metadata) for _ in range(count)]
    assert [next(call).charged for call in calls] == [600_000] * count
    yield calls
    for call in calls:
        call.cancel()


def in_progress(server):
    return server.oracle.registry.get_sample_value("zoracle_calls_in_progress")


def test_a_heavy_caller_cannot_starve_a_light_one(net_file, tmp_path, batch, stacks):
    with serve(net_file, tunable="*", keys=True, ledger=tmp_path / "ledger") as server, raw(server.address) as stub:
        heavy, light = (Keys(server.oracle.database).create(name, ["cnn"], PERMISSIONS) for name in ("heavy", "light"))
        with connect(server.address, key=light) as model, endless(stub, batch, 32, bearer(heavy)):
            assert ask(stub, request(stub, *batch, metadata=bearer(light)), metadata=bearer(heavy))[1] == "BUSY"
            before = len(stacks)
            for _ in range(10):
                model.loss(*batch)
            # In order of arrival, each would wait for 32 stacks.
            assert 0 < len(stacks) - before < 10 * 8


@pytest.mark.skipif(openmp_release() is None, reason="OpenMP's threads cannot be ended here")
def test_one_plain_pass_runs_on_the_thread_of_its_call(net_file, net, batch, monkeypatch):
    threads, real = [], voting.answer

    def noted(*arguments):
        threads.append(threading.current_thread().name.rpartition("_")[0])
        return real(*arguments)

    monkeypatch.setattr(voting, "answer", noted)
    x, y = batch
    with serve(net_file, tunable="*", device="cpu") as server, connect(server.address) as model:
        torch.testing.assert_close(model.loss(x, y), torch.nn.functional.cross_entropy(net(x), y, reduction="none"))
        model.differences(x, y, seeds=[0])
    assert threads == ["zoracle-call", "zoracle-compute"]


@pytest.mark.skipif(openmp_release() is None, reason="OpenMP's threads cannot be ended here")
def test_a_pass_on_the_thread_of_its_call_leaves_no_openmp_threads():
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    def work():
        before = threads()
        torch.ones(1 << 20).sum()
        return threads() - before

    usual = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with ThreadPoolExecutor(1) as call:
            started = call.submit(Hardware.choose("cpu", None).compute_here, work).result()
            assert started
            wait_until(lambda: not started & threads(), 5)
    finally:
        torch.set_num_threads(usual)


def test_a_cancelled_call_stops_computing_and_stays_charged(net_file, batch, stacks):
    with serve(net_file, tunable="*") as server, raw(server.address) as stub:
        with endless(stub, batch, 2):
            wait_until(lambda: len(stacks) > 3)
        wait_until(lambda: in_progress(server) == 0)
        assert len(stacks) < 1000 and server.spent == 1_200_000


@pytest.mark.parametrize("parallel", [1, 3])
def test_a_deadline_ends_a_query_without_a_retry(net_file, batch, stacks, parallel):
    with serve(net_file, tunable="*") as server, connect(server.address, deadline=1, parallel=parallel) as model:
        with pytest.raises(errors.TimedOut):
            model.differences(*batch, seeds=range(50_000))
        wait_until(lambda: in_progress(server) == 0)
        assert 0 < model.spent <= server.spent <= 600_000
        # A piece that starts just as another times out is cancelled before the client hears of its charge.
        assert parallel > 1 or model.spent == server.spent


def test_a_full_queue_refuses_for_free_and_the_client_waits_its_turn(net_file, batch, stacks):
    with serve(net_file, tunable="*", queue=2) as server, raw(server.address) as stub:
        patient, hasty = (connect(server.address, patience=seconds) for seconds in (30, 0))
        with patient, hasty, endless(stub, batch, 2) as calls:
            with pytest.raises(errors.Busy, match="2 calls in progress"):
                hasty.loss(*batch)
            threading.Timer(0.3, calls[0].cancel).start()
            patient.loss(*batch)
        assert (hasty.spent, patient.spent, server.spent) == (0, 12, 1_200_012)


def test_the_queue_bounds_the_bytes_of_each_caller_and_of_all():
    queue = Queue(10, 10, 100)
    with queue.place("ann") as first, queue.place("ann") as second, queue.place("bob") as other:
        first(70)
        with pytest.raises(errors.Busy):
            second(1)
        other(30)
        with pytest.raises(errors.Busy):
            other(31)
    with queue.place("bob") as alone:
        alone(100)
    assert len(queue) == 0


def test_a_silent_query_sends_heartbeats_which_the_client_ignores(net_file, batch, stacks, monkeypatch):
    monkeypatch.setattr("zoracle.oracle.server.streaming._HEARTBEAT_SECONDS", 0)
    monkeypatch.setattr(Hardware, "rows", lambda *_: 6)
    with serve(net_file, tunable="*") as server, raw(server.address) as stub, connect(server.address) as model:
        replies, reason, _ = ask(stub, request(stub, *batch, coordinates={"0.bias": range(4)}))
        assert reason is None and sum(reply.ByteSize() == 0 for reply in replies) >= 4
        assert model.differences(*batch, coordinates={"0.bias": range(4)})["0.bias"].count_nonzero() == 4


_OUT_OF_MEMORY = [
    torch.OutOfMemoryError("CUDA out of memory"),
    RuntimeError("BFCArena::AllocateRawInternal Failed to allocate memory for requested buffer of size 9"),
    MemoryError(),
]


@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize(("most_rows", "most_values"), [(12, 40), (12, 5), (4, 9), (1, 1)])
def test_out_of_memory_shrinks_the_stack_and_then_the_rows(net, net_file, batch, most_rows, most_values, per_row):
    """There is no device to fill here, so the pass is made to fail above a size."""
    failures, start, differences = itertools.cycle(_OUT_OF_MEMORY), Chunk.__init__, Choice.differences

    def small_start(chunk, plan, offset, rows):
        if rows.stop - rows.start > most_rows:
            raise next(failures)
        start(chunk, plan, offset, rows)

    def small_differences(choice, stack):
        # The first tensor always fits, so that some of the answer has gone out before a failure.
        if choice._chunk.rows * sum(group.count for group in stack if group.names != ("6.bias",)) > most_values:
            raise next(failures)
        return differences(choice, stack)

    coordinates = {"6.bias": range(3), "0.weight": range(11), "0.bias": [], "3.bias": range(6)}
    with served(net_file, tunable="*", precision="float32") as model, pytest.MonkeyPatch.context() as patch:
        losses = model.loss(*batch)
        patch.setattr(Chunk, "__init__", small_start)
        patch.setattr(Choice, "differences", small_differences)
        asked = WeightCoordinates({name: torch.tensor(index, dtype=torch.long) for name, index in coordinates.items()})
        inputs = {model.description.inputs[0].name: batch[0]}
        answer = model.ask(Query(inputs, batch[1], want_losses=True, probes=asked, mu=0.1, per_row=per_row))
        assert model.spent == 12 * 22
    exact = exact_differences(net, *batch, coordinate_moves(net, coordinates, 0.1))
    assert relative_error(answer.across(), exact if per_row else exact.mean(1, keepdim=True)) < 1e-3
    torch.testing.assert_close(answer.losses.float(), losses)


def test_a_query_that_cannot_shrink_enough_is_refunded_and_the_server_lives(net_file, batch):
    with served(net_file, tunable="*", budget=100) as model:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(errors.TooLarge, match="out of memory"):
            patch.setattr(Choice, "differences", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
            model.differences(*batch, seeds=range(4))
        assert (model.spent, model.remaining) == (0, 100)
        assert len(model.differences(*batch, seeds=range(4))) == 4


def test_odd_shapes_cause_no_compiling_and_leave_few_plans(tmp_path, monkeypatch):
    text = """g (float[N, 1, H, W] x) => (float[N, 3] y) {
        c = Conv(x, k)
        r = Relu(c)
        p = GlobalAveragePool(r)
        y = Flatten(p)
    }"""
    file = write_graph(tmp_path / "m.onnx", text, {"k": torch.linspace(-1, 1, 27).view(3, 1, 3, 3)})
    compiled = []
    monkeypatch.setattr(Compiler, "request", lambda _, forms: compiled.extend(forms))
    monkeypatch.setattr(running, "_MOST_PLANS", 16)
    with serve(file, tunable="*", output_kind="logits", path="difference") as server, connect(server.address) as model:
        for size in range(3, 63):
            rows = 1 + size % 7
            model.differences(torch.ones(rows, 1, size, 66 - size), [0] * rows, coordinates={"k": range(size % 27 + 1)})
        assert not compiled and 0 < len(server.models["m"].difference.plans) <= 16


def test_queries_in_progress_hold_no_more_passes_than_fit_and_lose_nothing(net, net_file, batch, stacks, monkeypatch):
    alive, made, start = weakref.WeakSet(), [], Chunk.__init__

    def counted(chunk, *arguments):
        alive.add(chunk)
        made.append(len(alive))
        start(chunk, *arguments)

    monkeypatch.setattr(Chunk, "__init__", counted)
    coordinates = {"0.weight": range(6)}
    with serve(net_file, tunable="*", precision="float32") as server, connect(server.address) as model:
        hidden = server.models["cnn"]
        monkeypatch.setattr(hidden.held, "_room", 2 * 12 * 4 * hidden.kept_per_row)
        with ThreadPoolExecutor(6) as threads:
            found = list(threads.map(lambda _: model.differences(*batch, coordinates=coordinates, mu=0.1), range(6)))
        assert model.spent == 6 * 6 * 12
    assert max(made) == 2 and len(made) > 6 and not alive
    exact = exact_differences(net, *batch, coordinate_moves(net, coordinates, 0.1)).mean(1)
    assert all(relative_error(answer["0.weight"], exact) < 1e-4 for answer in found)


def test_an_offset_of_seeds_counts_in_the_queue_at_its_full_size(net, net_file, batch, monkeypatch):
    queued, answer = [], voting.answer
    with serve(net_file, tunable="*") as server, connect(server.address) as model:
        queue = server.oracle.guard._queue
        monkeypatch.setattr(voting, "answer", lambda *given: queued.append(queue._bytes.total()) or answer(*given))
        model.loss(*batch)
        model.at(Offset(steps=WeightDirections([1], {}), sizes=[0.01])).loss(*batch)
    assert queued[1] - queued[0] == pytest.approx(sum(weight.nbytes for weight in net.parameters()), abs=100)
