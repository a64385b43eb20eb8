"""One budget for a data set: under concurrency, replicas, retries, kills, reloads, retraining and renaming."""

import contextlib
import itertools
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from services import OracleProcess, wait_until, write_config
from teachers import X, asking, private_config, spent, weights

from zoracle.client import connect
from zoracle.core.privacy import mu_of
from zoracle.oracle import check, create_data_set, open_data_set, serve, share_data_set
from zoracle.oracle.ledger import Database, DataSets, Keys, Ledger, Order
from zoracle.oracle.private.ensemble import Ensemble
from zoracle.protos import errors

WHOLE = mu_of(8, 1e-5) ** 2


def test_a_retry_gets_the_stored_bytes_and_another_query_cannot_take_its_id(tmp_path, ledger):
    config, data_set = private_config(tmp_path, ledger=ledger)
    with asking(config) as teachers:
        first = teachers.query(X, mu=1.6, request_id="a")
        for _ in range(6):  # more than a loss query's free repeats, and with too little left to pay again
            assert torch.equal(teachers.query(X, mu=1.6, request_id="a").values, first.values)
        for other in ({"x": X + 1}, {"mu": 0.1}, {"kind": "probabilities"}, {"radius": 1.0}, {"centre": first.values}):
            with pytest.raises(errors.InvalidArgument, match="another private query"):
                teachers.query(**{"x": X, "mu": 1.6, "request_id": "a"} | other)
        with pytest.raises(errors.BudgetExhausted):
            teachers.query(X, mu=1.6, request_id="b")
        assert teachers.meter.spent == 6
    assert spent(data_set) == pytest.approx(1.6**2)


def test_replicas_that_race_on_one_id_release_one_noise(tmp_path, ledger, monkeypatch):
    (config, data_set), answer, both = private_config(tmp_path, ledger=ledger), Ensemble.answer, threading.Barrier(2)
    monkeypatch.setattr(Ensemble, "answer", lambda *given: (answer(*given), both.wait(30))[0])
    with asking(config) as one, asking(config) as other, ThreadPoolExecutor(2) as threads:
        answers = list(threads.map(lambda teachers: teachers.query(X, mu=1.5, request_id="a"), (one, other)))
    assert torch.equal(answers[0].values, answers[1].values) and spent(data_set) == pytest.approx(1.5**2)


def test_clients_replicas_and_kills_never_release_more_than_the_budget(tmp_path, ledger, sized):
    queries = sized(40, 2000)
    (config, data_set), mu = private_config(tmp_path, ledger=ledger), (WHOLE / (queries + 0.5)) ** 0.5
    received = {}

    def client(address):
        """All clients use the same ids, so they race for each."""
        with connect(address, patience=60) as model, contextlib.suppress(errors.BudgetExhausted):
            for number in itertools.count():
                values = model.teachers.query(X, mu=mu, request_id=str(number)).values
                received.setdefault(number, set()).add(values.numpy().tobytes())

    with OracleProcess(config) as one, OracleProcess(config) as other, ThreadPoolExecutor(4) as threads:
        orders = [(one, other), (other, one)] * 2
        running = [threads.submit(client, f"{first.address},{second.address}") for first, second in orders]
        for kill, replica in enumerate([one, other] * sized(1, 10), 1):
            wait_until(lambda: len(received) >= kill * queries // sized(4, 22), 120)  # noqa: B023
            replica.kill()
            replica.start()
        for future in running:
            future.result()
    assert len(received) == queries and {len(noises) for noises in received.values()} == {1}
    assert spent(data_set) == pytest.approx(queries * mu**2) and spent(data_set) <= WHOLE


def test_different_queries_at_once_cannot_pass_the_budget_together(tmp_path, ledger, monkeypatch):
    (config, data_set), answer, all_in = private_config(tmp_path, ledger=ledger), Ensemble.answer, threading.Barrier(3)
    monkeypatch.setattr(Ensemble, "answer", lambda *given: (answer(*given), all_in.wait(30))[0])
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(3) as threads:
        replicas = [stack.enter_context(asking(config)) for _ in range(3)]
        outcomes = [future.exception() for future in [threads.submit(r.query, X, mu=1.0) for r in replicas]]
    assert sorted(type(outcome).__name__ for outcome in outcomes) == ["BudgetExhausted", "NoneType", "NoneType"]
    assert spent(data_set) == 2


def test_the_budget_outlasts_reloads_retraining_renaming_and_restarts(tmp_path, ledger):
    config, data_set = private_config(tmp_path, ledger=ledger, out=tmp_path / "t")
    with serve(config) as server:
        with connect(server.address) as model:
            paid = model.teachers.query(X, mu=1.0, request_id="a")
            private_config(tmp_path, weights(7, seed=1), data_set=data_set, out=tmp_path / "t", force=True)
            server.reload()
            with pytest.raises(errors.VersionMismatch):
                model.teachers.query(X, mu=0.1)
        config.write_text(config.read_text().replace(f'private."{data_set.name}"', "private.renamed"))
        server.reload()
        with connect(server.address, model="renamed") as model:
            assert model.teachers.about.teachers == 7
            assert torch.equal(model.teachers.query(X, mu=1.0, request_id="a").values, paid.values)
            model.teachers.query(X, mu=1.0)
    elsewhere, _ = private_config(tmp_path, weights(3, seed=2), data_set=open_data_set(data_set.name, ledger))
    with asking(elsewhere) as teachers, pytest.raises(errors.BudgetExhausted):
        teachers.query(X, mu=1.0)
    with pytest.raises(errors.InvalidArgument, match="cannot change"):
        create_data_set(data_set.name, ledger, epsilon=100)
    assert spent(data_set) == 2 and len(list((tmp_path / "t").iterdir())) == 4


def test_each_key_spends_its_share_of_the_one_budget(tmp_path, ledger):
    config, data_set = private_config(tmp_path, ledger=ledger)
    with Database(ledger) as database:
        allowed = {"a": ["private"], "b": ["private"], "c": ["private"], "d": ["labels"]}
        secrets = {name: Keys(database).create(name, [data_set.name], may, 100) for name, may in allowed.items()}
    for key, epsilon in (("a", 2), ("b", 8)):
        share_data_set(data_set.name, ledger, key=key, epsilon=epsilon)
    with pytest.raises(errors.InvalidArgument, match="no key"):
        share_data_set(data_set.name, ledger, key="e", epsilon=1)
    with serve(config, keys=True) as server, contextlib.ExitStack() as stack:
        a, b, c = (stack.enter_context(connect(server.address, key=secrets[name])).teachers for name in "abc")
        assert [one.budget.epsilon_remaining for one in (a, b, c)] == pytest.approx([2, 8, 0])
        own = a.query(X, mu=0.5, request_id="same")
        assert not torch.equal(b.query(X, mu=0.5, request_id="same").values, own.values)
        for teachers, x, mu, why in [
            (a, X, 0.1, "share"),
            (c, X, 0.1, "share"),
            (b, X, 1.55, "data set"),
            (b, X.repeat(20, 1), 0.1, "evaluations"),
        ]:
            with pytest.raises(errors.BudgetExhausted, match=why):
                teachers.query(x, mu=mu)
        share_data_set(data_set.name, ledger, key="a", epsilon=2)
        assert a.budget.remaining < 2e9 and a.budget.evaluations == 94
        for key in (secrets["d"], "wrong"):
            with pytest.raises(errors.NotPermitted):
                connect(server.address, key=key)
    assert spent(data_set) == 0.5


def test_no_answer_leaves_while_the_ledger_is_down_and_none_is_refunded(tmp_path, monkeypatch):
    (config, data_set), answer = private_config(tmp_path), Ensemble.answer
    ledger, gone, started = Path(data_set.ledger), tmp_path / "gone", threading.Event()
    with serve(config) as server, connect(server.address, patience=0) as model:
        with monkeypatch.context() as patch:
            patch.setattr(Ensemble, "answer", lambda *given: (answer(*given), ledger.rename(gone))[0])
            with pytest.raises(errors.LedgerDown):
                model.teachers.query(X, mu=1.0)
        gone.rename(ledger)
        assert model.teachers.budget.spent == 0

        # A caller that leaves while the teachers run pays, and can fetch its answer later.
        left = threading.Event()
        monkeypatch.setattr(Ensemble, "answer", lambda *given: (started.set(), left.wait(30), answer(*given))[2])
        with connect(server.address, deadline=0.3) as hasty, pytest.raises(errors.TimedOut):
            hasty.teachers.query(X, mu=1.0, request_id="a")
        assert started.wait(30)
        left.set()
        wait_until(lambda: model.teachers.budget.spent == 10**12)
        model.teachers.query(X, mu=1.0, request_id="a")
        assert model.teachers.budget.spent == 10**12


@pytest.mark.parametrize("harm", ["deleted", "emptied", "garbled", "made anew", "charges deleted", "spending reset"])
def test_a_lost_or_damaged_ledger_does_not_start_afresh(tmp_path, harm):
    config, data_set = private_config(tmp_path)
    with asking(config) as teachers:
        teachers.query(X, mu=1.0)
    ledger = Path(data_set.ledger)
    if harm in ("deleted", "made anew"):
        ledger.unlink()
        if harm == "made anew":
            create_data_set(data_set.name, ledger, epsilon=8)
    elif harm in ("emptied", "garbled"):
        ledger.write_bytes(b"" if harm == "emptied" else b"x" * 5000)
    else:
        with contextlib.closing(sqlite3.connect(ledger)) as connection, connection:
            reset = "UPDATE zoracle_data_sets SET spent = 0"
            connection.execute(reset if harm == "spending reset" else "DELETE FROM zoracle_releases")
    assert "ledger" in check(config).problems[0]
    with pytest.raises(errors.BadModel, match="ledger"):
        serve(config)
    assert ledger.exists() == (harm != "deleted")


def test_a_config_without_the_ledger_is_refused(tmp_path):
    manifest = private_config(tmp_path)[0].with_name("manifest.json")
    config = write_config(tmp_path / "other.toml", {"private": {"p": {"manifest": manifest}}})
    with pytest.raises(errors.BadModel, match="never starts afresh"):
        serve(config)
    assert not config.with_suffix(".ledger").exists()


def test_a_released_ledger_opens_whole_and_takes_a_data_set(tmp_path):
    path = tmp_path / "old.ledger"
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript((Path(__file__).parent / "samples" / "ledger-0.1.0.sql").read_text())
    with Database(str(path)) as database:
        before = Keys(database).accounts()
        assert DataSets(database).all() == []
    config, _ = private_config(tmp_path, ledger=path)
    with asking(config) as teachers:
        teachers.query(X, mu=1.0)
    with Database(str(path)) as database:
        assert Keys(database).accounts() == before and (before[0].spent, before[0].remaining) == (40, 60)
        assert Ledger(database).charge(Order("lab", "net", 40, b"receipt")).repeat
