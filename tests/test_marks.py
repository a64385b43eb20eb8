"""No crash, move or older copy of the ledger lets a data set release more than its budget."""

import contextlib
import os
import random
import shlex
import shutil
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest
import torch
from services import OracleProcess, wait_until
from teachers import X, asking, private_config, spent, weights
from wire import serving

from zoracle.client import connect
from zoracle.core.privacy import mu_of
from zoracle.oracle import catch_up_data_set, check, create_data_set, serve
from zoracle.oracle.ledger import Database, DataSets, Marks
from zoracle.oracle.private.ensemble import Ensemble
from zoracle.protos import errors

WHOLE = mu_of(8, 1e-5) ** 2
TABLES = ("zoracle_data_sets", "zoracle_releases")


def backup(ledger):
    """Copy the data sets and their charges, and give a function that puts them back, even under a running oracle."""

    @contextlib.contextmanager
    def opened():
        with contextlib.closing((psycopg if "://" in ledger else sqlite3).connect(ledger)) as connection:
            yield connection
            connection.commit()

    def restore():
        with opened() as connection:
            for table, rows in copy.items():
                connection.execute(f"DELETE FROM {table}")
                for row in rows:
                    places = ", ".join(["%s" if "://" in ledger else "?"] * len(row))
                    connection.execute(f"INSERT INTO {table} VALUES ({places})", row)

    with opened() as connection:
        copy = {table: connection.execute(f"SELECT * FROM {table}").fetchall() for table in TABLES}
    return restore


def another_machine(monkeypatch, folder):
    monkeypatch.setenv("XDG_STATE_HOME", str(folder / os.urandom(4).hex()))


def test_kills_moves_and_older_copies_release_no_more_than_the_budget(tmp_path, sized):
    """Each round kills the oracle while it is asked, and then moves the ledger's main file or puts a copy back."""
    (config, data_set), generator, rounds = private_config(tmp_path), random.Random(0), sized(5, 60)
    ledger, mu, noises, refusals = Path(data_set.ledger), (WHOLE / (4 * rounds + 0.5)) ** 0.5, set(), 0
    copies = [ledger.read_bytes()]

    def buy(address, enough, bought):
        with contextlib.suppress(errors.BudgetExhausted, errors.Unreachable), connect(address, patience=0) as model:
            for number in range(4 * rounds + 1):
                noises.add(model.teachers.query(X, mu=mu).values.numpy().tobytes())
                if number == enough:
                    bought.set()
        bought.set()

    for number, harm in enumerate(generator.sample(["move", "copy"], rounds, counts=[rounds // 2 + 1] * 2)):
        with OracleProcess(config, ledger=ledger) as oracle, ThreadPoolExecutor(1) as threads:
            buying = threads.submit(buy, oracle.address, generator.randrange(3), bought := threading.Event())
            bought.wait()
            time.sleep(generator.uniform(0, 0.02))
            oracle.kill()
            buying.result()
        moved = ledger.rename(tmp_path / f"moved-{number}")
        if harm == "copy":
            moved.write_bytes(generator.choice(copies))
        # A kill within a commit leaves a journal behind, and then the main file alone may be damaged.
        torn = Path(f"{ledger}-journal").exists()
        ledger = moved
        if problems := check(config, ledger=ledger).problems:
            assert harm == "copy" or torn, problems
            if harm == "move":
                ledger.write_bytes(copies[-1])
            catch_up_data_set(data_set.name, ledger, marks=[config.parent])
            refusals += 1
        copies.append(ledger.read_bytes())
    with serve(config, ledger=ledger) as server:
        buy(server.address, None, threading.Event())
    # Each kill can cost the one answer that was on its way.
    assert refusals and 3 * rounds <= len(noises) <= 4 * rounds


def test_a_ledger_that_is_moved_after_a_kill_has_all_its_charges(tmp_path):
    config, data_set = private_config(tmp_path)
    with OracleProcess(config) as oracle, connect(oracle.address) as model:
        paid = model.teachers.query(X, mu=1.6, request_id="a")
    assert not (tmp_path / "ledger-wal").exists()
    with asking(config, ledger=Path(data_set.ledger).rename(tmp_path / "moved")) as teachers:
        assert torch.equal(teachers.query(X, mu=1.6, request_id="a").values, paid.values)
        with pytest.raises(errors.BudgetExhausted):
            teachers.query(X, mu=1.6)


def test_a_ledger_in_use_takes_a_data_set_and_leaves_its_log_at_the_next_opening(tmp_path):
    with Database(ledger := str(tmp_path / "ledger")) as held:
        DataSets(held).all()
        config, _ = private_config(tmp_path, ledger=ledger)
        with Database(ledger) as other, other.transaction() as connection:
            connection.exec_driver_sql("PRAGMA wal_checkpoint").close()
        with asking(config) as teachers:
            teachers.query(X, mu=1.0)
        # By another process, since closing a file drops all of this one's locks on it.
        subprocess.run(
            [sys.executable, "-c", f"import shutil; shutil.copy({ledger!r}, {ledger + '.main'!r})"], check=True
        )
    assert "older copy" in check(config, ledger=f"{ledger}.main").problems[0]
    with asking(config) as teachers:
        assert teachers.budget.spent == 10**12 and not Path(f"{ledger}-wal").exists()


def test_a_restored_ledger_is_refused_until_the_command_that_the_refusal_names(tmp_path, ledger, zoracle, monkeypatch):
    monkeypatch.setattr("zoracle.oracle.server.server._WATCH_SECONDS", 0.05)
    config, data_set = private_config(tmp_path, ledger=ledger)
    with serve(config) as server, connect(server.address, patience=0) as model:
        model.teachers.query(X, mu=0.5, request_id="kept")
        restore = backup(ledger)
        model.teachers.query(X, mu=1.5)
        restore()
        for asked in ({"mu": 1.5}, {"mu": 0.5, "request_id": "kept"}):
            with pytest.raises(errors.LedgerDown):
                model.teachers.query(X, **asked)
        wait_until(lambda: not serving(server.address, "zoracle.v1.PrivateOracle"))
        assert serving(server.address, "zoracle.v1.Oracle")
        another_machine(monkeypatch, tmp_path)
        with pytest.raises(errors.BadModel, match="is an older copy") as refused:
            serve(config)
        with pytest.raises(errors.InvalidArgument, match="holds no mark"):
            catch_up_data_set(data_set.name, ledger, marks=[tmp_path])
        for _ in range(2):
            assert zoracle(*shlex.split(str(refused.value).split("`")[1])[1:])[0] == 0
            assert spent(data_set) == 2.5
        wait_until(lambda: serving(server.address, "zoracle.v1.PrivateOracle"))
        model.teachers.query(X, mu=0.5)
        with pytest.raises(errors.BudgetExhausted):
            model.teachers.query(X, mu=0.5)
    assert not check(config).problems


def test_other_folders_of_the_data_set_are_refused_too(tmp_path, monkeypatch):
    first, data_set = private_config(tmp_path)
    (earlier, _), restore = private_config(tmp_path, weights(seed=1), data_set=data_set), backup(data_set.ledger)
    with asking(first) as teachers:
        teachers.query(X, mu=1.0)
    later, _ = private_config(tmp_path, weights(seed=2), data_set=data_set)
    restore()
    assert "older copy" in check(earlier).problems[0]
    with pytest.raises(errors.BadModel, match="older copy"):
        private_config(tmp_path, data_set=data_set)
    another_machine(monkeypatch, tmp_path)
    assert "older copy" in check(later).problems[0]


def test_a_replica_with_its_own_copy_of_the_folder_follows_the_others_spending(tmp_path, monkeypatch):
    monkeypatch.setattr("zoracle.oracle.server.server._WATCH_SECONDS", 0.05)
    config, data_set = private_config(tmp_path)
    copy, restore = shutil.copytree(config.parent, tmp_path / "copy") / config.name, backup(data_set.ledger)
    with serve(copy), asking(config) as teachers:
        teachers.query(X, mu=1.0)
        wait_until(lambda: '"spent":1000000000000' in next(copy.parent.glob("*.mark")).read_text())
    restore()
    another_machine(monkeypatch, tmp_path)
    assert "older copy" in check(copy).problems[0]


def test_two_copies_of_the_ledger_cannot_both_spend(tmp_path, monkeypatch):
    (config, data_set), answer, both = private_config(tmp_path), Ensemble.answer, threading.Barrier(2)
    monkeypatch.setattr(Ensemble, "answer", lambda *given: (answer(*given), both.wait(30))[0])
    monkeypatch.setenv("ZORACLE_PATIENCE", "0")
    copy = shutil.copy(data_set.ledger, tmp_path / "copy")
    with asking(config) as one, asking(config, ledger=copy) as other, ThreadPoolExecutor(2) as threads:
        calls = [threads.submit(teachers.query, X, mu=1.5) for teachers in (one, other)]
        assert sorted(type(call.exception()).__name__ for call in calls) == ["LedgerDown", "NoneType"]


def test_an_answer_waits_for_its_mark_and_is_paid_for_once(tmp_path, monkeypatch):
    def full(*_):
        raise errors.BadFile("No space left on device")

    monkeypatch.setattr("zoracle.oracle.server.server._WATCH_SECONDS", 600)
    config, data_set = private_config(tmp_path)
    with serve(config) as server, connect(server.address, patience=0) as model:
        with monkeypatch.context() as patch:
            patch.setattr("zoracle.oracle.ledger.marks.replacing", full)
            for _ in range(2):
                with pytest.raises(errors.LedgerDown):
                    model.teachers.query(X, mu=1.0, request_id="a")
        model.teachers.query(X, mu=1.0, request_id="a")
    assert spent(data_set) == 1 and Marks(data_set.id).highest()[0].spent == 10**12


def test_read_only_teachers_need_another_folder_for_the_mark(tmp_path, monkeypatch):
    (config, data_set), access = private_config(tmp_path), os.access
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path) != config.parent and access(path, mode))
    monkeypatch.setenv("XDG_STATE_HOME", str(config))  # as in a container with no home
    assert "set `marks`" in check(config).problems[0]
    config.write_text(config.read_text() + 'marks = "../marks"\n')
    (tmp_path / "marks").mkdir()
    before, restore = {file: file.read_bytes() for file in config.parent.glob("*.*")}, backup(data_set.ledger)
    with asking(config) as teachers:
        teachers.query(X, mu=1.0)
    restore()
    assert str(tmp_path / "marks") in check(config).problems[0]
    assert before == {file: file.read_bytes() for file in config.parent.glob("*.*")}


def test_an_older_ledger_pays_for_no_second_training_and_gets_the_first_back(tmp_path, ledger):
    data_set = create_data_set("d", ledger, epsilon=8)
    restore = backup(ledger)
    data_set.charge_training(1.5, "first")
    restore()
    for again in (lambda: data_set.require_room(1.5), lambda: data_set.charge_training(1.5, "second")):
        with pytest.raises(errors.BadModel, match="older copy"):
            again()
    catch_up_data_set("d", ledger)
    with pytest.raises(errors.BudgetExhausted):
        data_set.charge_training(1.5, "second")
    with Database(ledger) as database:
        assert DataSets(database).training_mu(data_set.id, "first") == 1.5


@pytest.mark.parametrize(("text", "cause"), [("", "is damaged"), ('{"format": 2, "spent": 0}', "upgrade zoracle")])
def test_a_mark_that_cannot_be_read_is_not_passed_over(tmp_path, text, cause):
    config, _ = private_config(tmp_path)
    next(config.parent.glob("*.mark")).write_text(text)
    assert cause in check(config).problems[0]


def test_a_released_ledger_leaves_its_log_and_its_teachers_get_a_mark(tmp_path):
    samples = Path(__file__).with_name("samples")
    folder = shutil.copytree(samples / "released" / "teachers", tmp_path / "teachers")
    with contextlib.closing(sqlite3.connect(folder / "clinic.ledger")) as connection:
        connection.executescript("PRAGMA journal_mode = WAL;" + (samples / "private-ledger-0.1.0.sql").read_text())
    assert not check(folder / "oracle.toml").problems and not list(folder.glob("*.mark"))
    with serve(folder / "oracle.toml"):
        assert not (folder / "clinic.ledger-wal").exists()
        assert '"spent":111827364475176' in next(folder.glob("*.mark")).read_text()
