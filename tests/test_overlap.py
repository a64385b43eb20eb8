"""The client works while a real server does, and that changes neither a result nor a charge."""

import json
import random
import threading
import time

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import DETERMINISTIC, seeded, served, write_graph

from zoracle.client import AskTell, CrossAdam, InvalidArgument, SparseAdam, evaluate, tune
from zoracle.client.backends.transport import OracleBackend
from zoracle.client.backends.waiting import ahead, use_the_wait
from zoracle.defense import certify
from zoracle.protos.errors import BadFile

X = seeded(lambda: torch.randn(200, 24))
Y = X[:, :6].argmax(1)
RUN = {"budget": 4000, "method": SparseAdam(rows=8, probes=40), "held_out": 20}


@pytest.fixture(scope="module")
def hidden(tmp_path_factory):
    text = "g (float[N, 24] x) => (float[N, 6] y) { s = Mul(x, a) y = MatMul(s, w) }"
    weights = seeded(lambda: {"a": torch.ones(24), "w": torch.randn(24, 6) / 5})
    file = write_graph(tmp_path_factory.mktemp("overlap") / "m.onnx", text, weights)
    with served(file, tunable="*", **DETERMINISTIC) as model:
        yield model


@pytest.fixture
def in_flight(monkeypatch):
    """The ids of the requests that are under way."""
    ask, ids = OracleBackend.ask, []

    def noted(backend, query, request_id):
        ids.append(request_id)
        try:
            return ask(backend, query, request_id)
        finally:
            ids.pop()

    monkeypatch.setattr(OracleBackend, "ask", noted)
    return ids


class Items(torch.utils.data.Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return self.transform(X[index]), Y[index]


def course(tuned):
    return [(p.step, p.evaluations, p.loss, p.held_out_loss) for p in tuned.history]


@given(st.lists(st.booleans(), max_size=6), st.integers(0, 6))
def test_items_come_in_order_at_most_one_early_and_none_after_the_end(waits, stop):
    made = []
    for item in ahead(made.append(number) or number for number in range(len(waits))):
        assert made == list(range(item + 1))
        if waits[item]:
            use_the_wait(1)
            assert made == list(range(min(item + 2, len(waits))))
        if item == stop:
            break
    before = list(made)
    use_the_wait(1)
    assert made == before


def test_the_next_batch_is_read_during_a_request_on_the_callers_thread(hidden, in_flight):
    reads = []
    tuned = tune(hidden, Items(lambda x: reads.append((threading.get_ident(), *in_flight)) or x), **RUN)
    assert {read[0] for read in reads} == {threading.get_ident()}
    during = {int(read[1].split("step ")[1].split("/")[0]) for read in reads if len(read) > 1}
    assert during == set(range(tuned.plan.steps - 1))
    assert course(tuned) == course(tune(hidden, (X, Y), **RUN))


def test_directions_and_coordinates_travel_together_for_the_same_run(hidden, in_flight, monkeypatch):
    arguments, depths = {"budget": 7000, "method": CrossAdam(rows=16, probes=12, mu=1e-3), "held_out": 20}, []
    monkeypatch.setattr("zoracle.client.methods.layout._FEW_VISITS", 1000)
    monkeypatch.setattr(
        "zoracle.client.backends.transport.use_the_wait",
        lambda cost: depths.append(len(in_flight)) or use_the_wait(cost),
    )
    spent, together = hidden.spent, tune(hidden, (X, Y), **arguments)
    assert depths.count(2) >= together.plan.steps - 1 and hidden.spent - spent == together.evaluations
    monkeypatch.setattr("zoracle.client.backends.transport.use_the_wait", lambda cost: None)
    assert course(tune(hidden, (X, Y), **arguments)) == course(together)


def test_a_bad_row_in_the_next_batch_loses_no_paid_step(hidden, in_flight):
    def transform(x):
        if in_flight and "step 3/" in in_flight[0]:
            raise BadFile("a row is damaged")
        return x

    spent = hidden.spent
    with pytest.warns(match="damaged"):
        tuned = tune(hidden, Items(transform), **RUN)
    assert (tuned.status, tuned.history[-1].step, tuned.evaluations) == ("failed", 4, hidden.spent - spent)


def test_random_transforms_follow_from_the_seed_and_leave_the_callers_generators_alone(hidden):
    def stop(now):
        if now.done == 4:
            raise KeyboardInterrupt

    data = Items(lambda x: x + 0.1 * (torch.randn(24) + random.random() + np.random.rand()))
    before, whole = (torch.get_rng_state(), random.getstate()), tune(hidden, data, **RUN)
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]
    assert course(tune(hidden, data, **RUN, resume=tune(hidden, data, **RUN, progress=stop))) == course(whole)
    assert course(whole) != course(tune(hidden, (X, Y), **RUN))


def test_a_local_denoiser_runs_during_requests(hidden, in_flight):
    busy, settings = [], {"sigma": 0.5, "n": 12_000, "seed": 0}
    local = certify(hidden.behind("x", lambda x: busy.append(bool(in_flight)) or x), X[:1], **settings)
    assert sum(busy) >= 3 and torch.equal(local.votes, certify(hidden, X[:1], **settings).votes)


def test_scoring_quotes_first_and_reports_its_rows(hidden, monkeypatch):
    monkeypatch.setattr("zoracle.client.data.batching._BATCH_BYTES", 50 * X[0].nbytes)
    told, spent = [], hidden.spent
    evaluate(hidden, (X, Y), progress=lambda now: told.append((now.quote, now.done, hidden.spent - spent)))
    assert told == [(200, 0, 0), *((None, done, done) for done in (50, 100, 150, 200))]


def test_a_runs_seconds_include_its_optimisers_own(hidden):
    class Slow:
        def ask(self):
            return [np.zeros(24 + 24 * 6)]

        def tell(self, points, losses):
            time.sleep(0.05)

    tuned = tune(hidden, (X, Y), budget=200, method=AskTell(lambda problem: Slow()), held_out=10)
    assert tuned.history[-1].seconds > 0.05 * (tuned.plan.steps - 1) > 0.1


def test_a_mistyped_option_leaves_no_checkpoint_in_the_way(hidden, tmp_path):
    for mistake in ({"loss": "hinge"}, {"method": CrossAdam(pool=0)}):
        with pytest.raises(InvalidArgument):
            tune(hidden, (X, Y), **RUN | mistake, checkpoint=tmp_path / "run")
    assert tune(hidden, (X, Y), **RUN, checkpoint=tmp_path / "run").status == "finished"


def test_the_data_benchmark_times_each_kind(zoracle):
    status, out, _ = zoracle("bench", "data", "--rows", 500, "--json")
    assert status == 0 and [(one["kind"], one["rows"]) for one in json.loads(out)["kinds"]] == [
        ("npz", 500),
        ("csv", 50),
        ("images", 10),
    ]


@pytest.mark.full
def test_the_overlap_benchmark_sees_the_relays_delay(zoracle):
    arguments = "--job", "defend", "--step-ms", 1, "--steps", 1, "--round-trip-ms", 500, "--json"
    status, out, _ = zoracle("bench", "service", "overlap", *arguments)
    (found,) = json.loads(out)["steps"]
    assert status == 0 and 0 < found["busy"] < 1 and found["far_ms"] > 1000
