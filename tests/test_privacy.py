"""The mechanism and its accounting, and each way in which the guarantee could break."""

import json
import logging
import math
import shutil
import urllib.request
import warnings

import dp_accounting
import grpc
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats
from services import write_config
from support import write_graph
from teachers import X, asking, exact_mean, private_config, spent, teacher_files, weights

from zoracle.bench import audit
from zoracle.client import connect, evaluate, tune
from zoracle.core import privacy
from zoracle.core.private_noise import SENSITIVITY
from zoracle.core.private_query import PrivateQuery, onto_simplex
from zoracle.oracle import bring_teachers, check, create_data_set, serve
from zoracle.oracle.private.mechanism import Grid
from zoracle.protos import errors, oracle_pb2, oracle_pb2_grpc, private_pb2, private_pb2_grpc

NEARLY_EXACT = 100.0


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    """Five teachers, with a budget that these tests cannot use up."""
    config, data_set = private_config(tmp_path_factory.mktemp("private"), epsilon=1e5)
    with serve(config) as server, connect(server.address) as model:
        yield server, model, data_set


def raw_ask(address, request):
    """The reply's bytes or the error's status, with none of the client's checks."""
    with grpc.insecure_channel(address) as channel:
        try:
            parts = iter([private_pb2.Part(data=request.SerializeToString())])
            return private_pb2_grpc.PrivateOracleStub(channel).Ask(parts, 30)
        except grpc.RpcError as error:
            return errors.from_rpc_error(error, address)


@pytest.mark.parametrize("delta", [1e-5, 1e-9])
@pytest.mark.parametrize("epsilon", [0.1, 2, 8, 30])
def test_epsilon_is_dp_accountings(epsilon, delta):
    mu = privacy.mu_of(epsilon, delta)
    assert dp_accounting.get_epsilon_gaussian(1 / mu, delta) == pytest.approx(epsilon, rel=1e-7)
    assert privacy.epsilon_of_cost(privacy.limit_of(epsilon, delta), delta) <= epsilon


def test_the_ledgers_epsilon_is_dp_accountings_for_the_noise_that_was_sent(tmp_path):
    config, _ = private_config(tmp_path)
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    with asking(config) as teachers:
        for kind, mu, radius, sensitivity in [
            ("votes", 0.3, None, math.sqrt(12)),
            ("probabilities", 0.7, 0.5, 1),
            ("logits", 0.2, 40, 80),
            ("hints", 0.9, 2, 4),
        ]:
            sd = teachers.query(X, kind, mu=mu, radius=radius).sd
            accountant.compose(dp_accounting.GaussianDpEvent(sd / (sensitivity / 5)))
        assert teachers.budget == teachers.budget
        assert teachers.budget.epsilon_spent == pytest.approx(accountant.get_epsilon(1e-5), abs=2e-3)


@given(st.integers(1, 10**17))
def test_a_planned_cost_is_never_exceeded(cost):
    assert cost * (1 - 1e-14) <= privacy.cost_of(privacy.mu_within(cost)) <= cost


@given(arrays(np.float64, (3, 5), elements=st.floats(-1e30, 1e30)))
def test_the_simplex_projection_is_the_nearest_distribution(values):
    found = onto_simplex(torch.from_numpy(values)).numpy()
    assert found.min() >= 0 and found.sum(1) == pytest.approx(1)
    # At the nearest point, no corner lies further along the direction to the values.
    toward = values - values.max(1, keepdims=True) - found
    assert (toward.max(1) <= (toward * found).sum(1) + 1e-9).all()


@pytest.mark.parametrize("simplex", [False, True])
@given(st.data())
def test_no_two_answers_differ_by_more_than_the_sensitivity(simplex, data):
    shape = data.draw(st.tuples(st.integers(1, 4), st.integers(2, 4)))
    anything = arrays(np.float64, shape, elements=st.floats() | st.floats(-2, 2) | st.sampled_from([0.0, 1.0]))
    centre = data.draw(arrays(np.float64, shape, elements=st.floats(-1e6, 1e6)))
    centre = onto_simplex(torch.from_numpy(centre)).numpy() if simplex else centre
    grid = Grid(centre, data.draw(st.floats(1e-9, 1e12) | st.floats(0.1, 3)), simplex)
    answer = data.draw(anything)
    with np.errstate(all="ignore"):
        first, *others = (grid.contribution(one) for one in (answer, 2 * centre - answer, data.draw(anything)))
    for other in others:
        assert sum(int(gap) ** 2 for gap in (first - other).flat) <= SENSITIVITY**2


@pytest.mark.parametrize("kind", ["votes", "probabilities", "logits", "hints"])
@pytest.mark.parametrize("radius", [0.4, 30.0])
def test_answers_are_the_mean_of_clipped_teachers(roomy, kind, radius):
    centre = torch.rand(6, 4 if kind == "hints" else 3, generator=torch.Generator().manual_seed(1)).softmax(1)
    answer = roomy[1].teachers.query(X, kind, mu=NEARLY_EXACT, radius=radius, centre=centre)
    sensitivity = min(2 * radius, math.sqrt(12) if kind in ("votes", "probabilities") else math.inf) / 5
    assert answer.sd == pytest.approx(sensitivity / NEARLY_EXACT, rel=1e-6) and answer.sd >= sensitivity / NEARLY_EXACT
    assert answer.values.numpy() == pytest.approx(exact_mean(weights(), X, kind, centre, radius), abs=6 * answer.sd)


def test_the_noise_is_gaussian_with_the_stated_sd_and_no_seed_repeats_it(roomy):
    x, found = X.repeat(200, 1), []
    for _ in range(2):
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            answer = roomy[1].teachers.query(x, mu=0.5)
        found.append(((answer.values.numpy() - exact_mean(weights(), x, "votes")) / answer.sd).ravel())
    assert stats.kstest(np.concatenate(found), "norm").pvalue > 1e-6
    assert abs(np.corrcoef(*found)[0, 1]) < 0.1
    assert not [field.name for field in private_pb2.PrivateRequest.DESCRIPTOR.fields if "seed" in field.name]


@pytest.mark.parametrize("broken", [math.nan, math.inf])
def test_a_teacher_that_is_not_finite_counts_as_the_public_default(tmp_path, broken):
    matrices = np.concatenate([weights(4), np.full((1, 4, 3), broken, np.float32)])
    with (
        asking(private_config(tmp_path, matrices, epsilon=1e5)[0]) as teachers,
        warnings.catch_warnings(action="error"),
    ):
        for kind, default in (("votes", 1 / 3), ("probabilities", 1 / 3), ("logits", 0)):
            answer = teachers.query(X, kind, mu=NEARLY_EXACT, radius=20)
            expected = (4 * exact_mean(weights(4), X, kind, radius=20) + default) / 5
            assert answer.values.numpy() == pytest.approx(expected, abs=6 * answer.sd)


def test_nothing_but_the_values_depends_on_a_teacher(tmp_path, caplog, capfd):
    """In one ensemble a teacher raises an error on the query, and all teachers have other weights."""
    graph = "g (float[n, 4] x) => (float[n, 3] logits) { s = ReduceSum<keepdims = 0>(x, axis)\n i = Cast<to = 7>(s)\n logits = Gather(table, i) }"  # noqa: E501
    seen = []
    for rows in (9, 900):
        (folder := tmp_path / str(rows)).mkdir()
        table = {"table": np.ones((rows, 3), np.float32), "axis": np.array([1])}
        files = [*teacher_files(folder, weights(2, rows)), write_graph(folder / "lookup.onnx", graph, table)]
        data_set = create_data_set("d", folder / "ledger", epsilon=8)
        config = bring_teachers(files, data_set, folder / "t", output_kind="logits")
        caplog.clear()
        with caplog.at_level(logging.DEBUG, "zoracle"), serve(config, metrics="127.0.0.1:0") as server:
            request = PrivateQuery({"x": X + 50}, "votes", 1.0).to_proto()
            request.request_id = "one"
            reply = raw_ask(server.address, request)
            with connect(server.address) as model:
                about, budget = model.teachers.about.to_proto(), model.teachers.budget
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            metrics = direct.open(f"http://{server.metrics_address}").read().decode().splitlines()
        about.data_set = about.model.version = ""
        counts = [
            line for line in metrics if line.startswith("zoracle") and "second" not in line and "created" not in line
        ]
        logged = [{k: v for k, v in r.fields.items() if k not in ("peer", "seconds")} for r in caplog.records]
        seen.append((reply.ByteSize(), reply.sd, about, budget, counts, logged, capfd.readouterr()))
    assert seen[0] == seen[1] and seen[0][4] and seen[0][5]


def test_the_version_is_no_digest_of_the_teachers(tmp_path):
    configs = [private_config(tmp_path)[0] for _ in range(2)]
    assert len({check(config).private[0].description.model.version for config in configs}) == 2


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"mu": 0.0}, errors.InvalidArgument),
        ({"mu": -1.0}, errors.InvalidArgument),
        ({"mu": math.nan}, errors.InvalidArgument),
        ({"mu": math.inf}, errors.InvalidArgument),
        ({"mu": 999.0}, errors.BudgetExhausted),
        ({"kind": "losses"}, errors.InvalidArgument),
        ({"kind": "logits"}, errors.InvalidArgument),
        ({"radius": 0.0}, errors.InvalidArgument),
        ({"radius": math.nan}, errors.InvalidArgument),
        ({"centre": torch.zeros(6, 2)}, errors.WrongShape),
        ({"centre": torch.full((6, 3), math.nan)}, errors.NotFinite),
        ({"inputs": {"x": X * math.inf}}, errors.NotFinite),
        ({"inputs": {"x": X[:0]}}, errors.EmptyBatch),
        ({"inputs": {}}, errors.UnknownTensor),
        ({"inputs": {"x": torch.zeros(70_000, 4)}}, errors.TooLarge),
        ({"request_id": ""}, errors.InvalidArgument),
        ({"version": "other"}, errors.VersionMismatch),
    ],
)
def test_a_bad_query_is_refused_before_any_teacher_runs(roomy, monkeypatch, change, error):
    server, _, data_set = roomy
    fields = {"inputs": {"x": X}, "kind": "votes", "mu": 1.0, "request_id": "bad", "version": ""} | change
    named = {name: fields.pop(name) for name in ("request_id", "version")}
    request, before = PrivateQuery(**fields).to_proto(), spent(data_set)
    request.MergeFrom(private_pb2.PrivateRequest(**named))
    monkeypatch.setattr("zoracle.oracle.private.ensemble.Ensemble.unprotected", None)
    assert type(raw_ask(server.address, request)) is error and spent(data_set) == before


def test_a_private_model_answers_no_other_query(roomy):
    server, model, data_set = roomy
    y, before = torch.zeros(6, dtype=torch.int64), spent(data_set)
    for call in (model.predict, model.outputs, lambda x: model.loss(x, y), lambda x: evaluate(model, (x, y))):
        with pytest.raises(errors.NotPermitted):
            call(X)
    with pytest.raises(errors.ZoracleError):
        tune(model, (X.repeat(9, 1), y.repeat(9)), budget=10_000)
    with grpc.insecure_channel(server.address) as channel:
        stub, asked = oracle_pb2_grpc.OracleStub(channel), oracle_pb2.QueryRequest(want_labels=True)
        calls = [lambda: stub.QuickQuery(asked), lambda: list(stub.Query(iter([asked])))]
        for call in [*calls, lambda: list(stub.GetWeights(oracle_pb2.ModelRequest()))]:
            with pytest.raises(grpc.RpcError) as refusal:
                call()
            assert isinstance(errors.from_rpc_error(refusal.value, ""), errors.PrivateModel)
    assert spent(data_set) == before


def test_teachers_are_not_served_in_the_clear(tmp_path):
    data_set, files = create_data_set("d", tmp_path / "ledger", epsilon=8), teacher_files(tmp_path, weights())
    config = bring_teachers(files, data_set, tmp_path / "t")
    manifest = config.with_name("manifest.json")
    copy = shutil.copy(config.parent / json.loads(manifest.read_text())["teachers"][2]["path"], tmp_path / "copy.onnx")
    with pytest.raises(errors.BadModel, match="private teacher"):
        serve(copy)
    settings = {"ledger": data_set.ledger, "private": {"p": {"manifest": manifest}}}
    for file in (copy, files[3]):
        both = write_config(tmp_path / "both.toml", settings | {"models": {"clear": {"file": file}}})
        assert "private teacher" in check(both).problems[0]
        with pytest.raises(errors.BadModel, match="private teacher"):
            serve(both)
    other = teacher_files(tmp_path, weights(1, seed=9))[0]
    with serve(write_config(tmp_path / "fine.toml", settings | {"models": {"clear": {"file": other}}})) as server:
        with connect(server.address, model="clear") as clear, connect(server.address, model="p") as private:
            assert clear.predict(X).shape == (6,) and private.teachers.query(X, mu=0.1).values.shape == (6, 3)
        with pytest.raises(errors.UnknownModel, match="clear, p"):
            connect(server.address)


def test_teachers_cannot_count_twice_or_move_to_another_budget(tmp_path):
    one, other = (create_data_set(name, tmp_path / "ledger", epsilon=8) for name in "ab")
    files = teacher_files(tmp_path, weights())
    with pytest.raises(errors.BadModel, match="votes twice"):
        bring_teachers([*files, shutil.copy(files[0], tmp_path / "again.onnx")], one, tmp_path / "t")
    manifests = [bring_teachers(files, each, tmp_path / each.name).with_name("manifest.json") for each in (one, other)]
    tables = {name: {"manifest": path} for name, path in zip("ab", manifests, strict=True)}
    assert (
        "two budgets" in check(write_config(tmp_path / "c.toml", {"ledger": one.ledger, "private": tables})).problems[0]
    )
    fields = json.loads(manifests[0].read_text())
    for change, problem in [
        ({"data_set": other.id}, "another data set"),
        ({"teachers": fields["teachers"] * 2}, "twice"),
        ({"protection": "dp-sgd", "teachers": fields["teachers"][:1]}, "no charge for training"),
        ({"teachers": [fields["teachers"][0] | {"sha256": "0"}]}, "not the file"),
        ({"format": 2}, "upgrade"),
    ]:
        manifests[0].write_text(json.dumps(fields | change))
        assert problem in check(manifests[0].with_name("oracle.toml")).problems[0]


def test_the_audit_holds_the_mechanism_to_its_claim_and_catches_planted_faults(sized):
    # A large claim shows a factor of two in few trials.
    few = {"logits": 60, "planted: sensitivity B": 150, "planted: unguarded NaN": 70}
    cases, epsilon = sized((few, 10.0), (dict.fromkeys(audit.CASES, 20_000), 2.0))
    for name, trials in cases.items():
        found = audit.finding(name, trials, epsilon)
        assert (found.audited_mu > found.claimed_mu) == name.startswith("planted") and found.passed
