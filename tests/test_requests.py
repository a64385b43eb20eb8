"""However a query is cut up, cached or repeated, the answer is the same, and so is the charge."""

import contextlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from services import wait_until
from support import DETERMINISTIC, coordinate_moves, exact_differences, relative_error, served, write_graph
from wire import ask, outcome, raw, request

from zoracle.client import connect
from zoracle.client.backends.splitting import pieces
from zoracle.core import probes
from zoracle.core.description import Description, Tunable
from zoracle.core.offset import Offset
from zoracle.core.query import Query
from zoracle.oracle import serve
from zoracle.protos import errors
from zoracle.protos import oracle_pb2 as pb

EXACT = {"tunable": "*"} | DETERMINISTIC


def test_a_batch_of_100_megabytes_just_works(tmp_path):
    weight = np.random.default_rng(0).normal(size=(1000, 3)).astype(np.float32) / 30
    file = write_graph(
        tmp_path / "m.onnx", "g (float[N, 1000] x) => (float[N, 3] y) { y = MatMul(x, w) }", {"w": weight}
    )
    x, y = torch.randn(25_000, 1000, generator=torch.Generator().manual_seed(0)), torch.arange(25_000) % 3
    with served(file, output_kind="logits") as model:
        expected = F.cross_entropy(x @ torch.from_numpy(weight), y, reduction="none")
        torch.testing.assert_close(model.loss(x, y), expected, rtol=1e-4, atol=1e-4)
        assert model.spent == 25_000 and model.backend.meter.bytes_sent > x.nbytes == 10**8


@pytest.fixture(scope="module")
def variously_limited(net_file):
    limited = [
        {"limits": {"rows": 5}},
        {"limits": {"probes": 3, "rows": 40}, "path": "general"},
        {"limits": {"reply_values": 64}},
        {"limits": {"request_bytes": 8192}},
        {"memory": 1 << 20},
        {"replicas": 3},
    ]
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(serve(net_file, **EXACT, **one)) for one in [{}, *limited]]


def some_probes(kind, count, name):
    return [
        None,
        probes.WeightCoordinates({"0.weight": torch.arange(count), "6.bias": torch.arange(count // 2)}),
        probes.WeightDirections(range(count), {}),
        probes.InputDirections(name, range(count)),
        probes.InputCoordinates(name, torch.arange(count)),
        probes.InputCosines(name, (1, 2, 1 + count // 3)),
        probes.InputBasis(name, torch.eye(64)[:count].view(-1, 1, 8, 8)),
    ][kind]


@settings(max_examples=12)
@given(st.integers(1, 45), st.integers(0, 6), st.integers(1, 14), st.booleans(), st.booleans(), st.booleans())
def test_the_charge_is_rows_times_probes_whatever_the_chunking(
    variously_limited, rows, kind, count, central, per_row, base
):
    generator = torch.Generator().manual_seed(rows)
    x, y = torch.rand(rows, 1, 8, 8, generator=generator), torch.randint(10, (rows,), generator=generator)
    answers = []
    for server in variously_limited:
        with connect(server.address) as model:
            name, spent = model.description.inputs[0].name, server.spent
            asked = some_probes(kind, count, name)
            wants = dict.fromkeys(["want_losses", "want_labels"], base or asked is None)
            query = Query({name: x}, y, probes=asked, mu=0.1, central=central, per_row=per_row, **wants)
            answers.append(model.at({"0.bias": torch.ones(4) / 8}).ask(query))
            passes = len(asked or ()) * (1 + central) + wants["want_losses"]
            assert model.spent == server.spent - spent == rows * passes
    for answer in answers[1:]:
        torch.testing.assert_close(vars(answer), vars(answers[0]), rtol=1e-3, atol=2e-6)


def test_the_oracle_holds_a_raw_caller_to_its_limits(variously_limited, batch):
    x, y = (torch.cat([part] * 3) for part in batch)
    for server, cause in zip(variously_limited[1:], ["36 rows", "4 probes", "144 values", "8,192 bytes"], strict=False):
        with raw(server.address) as stub:
            replies, reason, message = ask(stub, request(stub, x, y, coordinates={"0.bias": range(4)}, per_row=True))
        assert (replies, reason) == ([], "TOO_LARGE") and cause in message


@pytest.mark.parametrize("options", [{"limits": {"rows": 5}}, {"replicas": 3}])
def test_a_query_over_budget_pays_for_none_of_its_pieces(net_file, batch, options, tmp_path):
    with served(net_file, tunable="*", budget=1200, ledger=tmp_path / "ledger", **options) as model:
        with pytest.raises(errors.BudgetExhausted, match="costs 1,212 evaluations; the oracle has 1,200 left"):
            model.differences(*batch, seeds=range(101))
        assert (model.spent, model.remaining) == (0, 1200)
        model.differences(*batch, seeds=range(100))
        assert (model.spent, model.remaining) == (1200, 0)


def test_a_repeat_is_free_only_with_the_same_id_and_content_and_only_a_few_times(server, batch):
    with raw(server.address) as stub:

        def charged(**fields):
            return ask(stub, request(stub, *batch, **{"want_losses": True, "request_id": "r"} | fields))[0][0].charged

        assert [charged() for _ in range(6)] == [12, 0, 0, 0, 12, 0]
        changes = [{"request_id": "s"}, {"loss": "margin"}, {"offset": {"steps": {"seeds": [1]}, "sizes": [1]}}]
        assert [charged(**change) for change in [*changes, {"request_id": ""}, {"request_id": ""}]] == [12] * 5


def test_cancelling_repeats_does_not_make_them_endless(net_file, batch):
    with serve(net_file, tunable="*") as server, raw(server.address) as stub:
        message, charged = request(stub, *batch, coordinates={"6.bias": [0] * 100_000}, request_id="r"), []
        for _ in range(6):
            charged.append(next(call := stub.Query(iter([message]))).charged // 1_200_000)
            call.cancel()
            wait_until(lambda: server.oracle.registry.get_sample_value("zoracle_calls_in_progress") == 0)
    assert charged == [1, 0, 0, 0, 1, 0]


def test_a_quick_query_refuses_an_answer_that_needs_a_stream(server, batch):
    with raw(server.address) as stub:
        message = request(stub, *batch, mu=0.1, per_row=True, weight_directions={"seeds": range(30_000)})
        assert outcome(lambda: stub.QuickQuery(message))[1] == "TOO_LARGE"


def stepped(count):
    return Offset(steps=probes.WeightDirections(range(count), {}), sizes=[0.01] * count)


def test_offsets_recover_from_a_cache_miss_unnoticed(net_file, batch):
    with serve(net_file, tunable="*") as server, connect(server.address) as model:

        def sent_and_losses(view):
            before = model.backend.meter.bytes_sent
            losses = view.loss(*batch)
            return model.backend.meter.bytes_sent - before, losses

        dense = {name: torch.full(tensor.shape, 0.05) for name, tensor in model.description.tunable.items()}
        for view in (model.at(dense), model.at(stepped(200))):
            (first, expected), (cached, again) = sent_and_losses(view), sent_and_losses(view)
            server.models["cnn"].offsets.clear()
            missed, recovered = sent_and_losses(view)
            assert cached < first - 1000 and missed == cached + first
            assert torch.equal(again, expected) and torch.equal(recovered, expected)
            assert not torch.allclose(expected, model.loss(*batch))
        assert model.spent == server.spent == 12 * 8


def test_the_limit_on_expanding_steps_holds_and_the_client_works_round_it(net_file, model, batch, monkeypatch):
    monkeypatch.setattr("zoracle.oracle.queries.offset_cache._VALUES_A_TURN", 1)  # a step a piece
    expected = model.at(stepped(50).expanded(model.description)).loss(*batch)
    torch.testing.assert_close(model.at(stepped(50)).loss(*batch), expected)
    with serve(net_file, tunable="*", limits={"step_values": 10 * 6 * 4096}) as server, raw(server.address) as stub:
        reasons = [
            ask(stub, request(stub, *batch, want_losses=True, offset=stepped(n).to_proto()))[1] for n in (10, 11)
        ]
        assert reasons == [None, "TOO_LARGE"]
        assert ask(stub, request(stub, *batch, want_losses=True, offset=pb.Offset(cached=b"?")))[1] == "NOT_CACHED"
        with connect(server.address) as limited:
            torch.testing.assert_close(limited.at(stepped(50)).loss(*batch), expected)
        assert server.spent == 24


@given(st.lists(st.tuples(st.integers(1, 16), st.integers(20, 400)), min_size=1, max_size=8), st.integers(2, 5))
def test_probes_are_spread_by_their_cost(layers, replicas):
    tunable = {str(n): Tunable(str(n), (count,), 1.0, cost / 16) for n, (cost, count) in enumerate(layers)}
    about = Description("m", "v", (), (2,), 2, ("margin",), tunable)
    asked = probes.WeightCoordinates({name: torch.arange(tensor.size) for name, tensor in tunable.items()})
    query = Query({"x": torch.zeros(128, 1)}, torch.zeros(128), probes=asked, want_losses=True)
    parts, loads = list(pieces(query, about, replicas)), [0.0] * replicas
    for part in parts:
        cost = sum(tunable[name].cost * len(index) for name, index in part.query.probes.indices.items())
        loads[loads.index(min(loads))] += cost
    assert sum(part.query.evaluations for part in parts) == query.evaluations
    assert max(loads) <= max(sum(loads) / replicas + 2, 4)


def test_spread_probes_come_back_in_order(net, variously_limited, batch):
    coordinates = {name: torch.arange(weight.numel()).flip(0) for name, weight in net.named_parameters()}
    with connect(variously_limited[-1].address) as model:
        found = torch.cat(list(model.differences(*batch, coordinates=coordinates, mu=0.1, per_row=True).values()))
        assert model.backend.meter.bytes_sent > 3 * batch[0].nbytes
    assert relative_error(found, exact_differences(net, *batch, coordinate_moves(net, coordinates, 0.1))) < 1e-3
