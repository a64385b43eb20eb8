"""Health while the ledger can be read but not written."""

import contextlib
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import psycopg
import pytest
from services import OracleProcess, wait_until
from wire import serving

from zoracle.client import connect
from zoracle.oracle import serve
from zoracle.oracle.ledger import Database, DataSets, Ledger, Order, usage
from zoracle.oracle.ledger import database as databases
from zoracle.protos import errors


@pytest.fixture(autouse=True)
def hasty(monkeypatch):
    monkeypatch.setattr(databases, "_WAIT_SECONDS", 0.2)
    monkeypatch.setattr(databases, "_POSTGRESQL_SESSION", ("SET lock_timeout = '0.2s'",))
    monkeypatch.setattr("zoracle.oracle.server.server._WATCH_SECONDS", 0.05)


@contextlib.contextmanager
def write_lock(ledger):
    postgres = "://" in ledger
    with contextlib.closing(psycopg.connect(ledger) if postgres else sqlite3.connect(ledger)) as connection:
        connection.execute("LOCK TABLE zoracle_accounts IN EXCLUSIVE MODE" if postgres else "BEGIN IMMEDIATE")
        yield


def test_health_follows_the_write_lock_and_leaves_no_charge(net_file, ledger, batch):
    with serve(net_file, ledger=ledger) as server, connect(server.address, patience=30) as model:
        with write_lock(ledger):
            wait_until(lambda: not serving(server.address, "zoracle.v1.Oracle"))
            assert serving(server.address, "")
        wait_until(lambda: serving(server.address, "zoracle.v1.Oracle"))
        model.loss(*batch)
    with Database(ledger) as database, database.transaction() as connection:
        assert connection.exec_driver_sql("SELECT evaluations FROM zoracle_charges").all() == [(12,)]


def test_calls_that_queued_behind_a_held_lock_do_not_each_wait_for_it(tmp_path, monkeypatch):
    monkeypatch.setattr(databases, "_FAIL_FAST_SECONDS", 600)
    with Database(ledger := str(tmp_path / "ledger")) as database, ThreadPoolExecutor(8) as threads:
        book, statements = Ledger(database), []
        book.admit_anyone("m")
        with database.transaction() as connection:
            connection.connection.driver_connection.set_trace_callback(statements.append)
        with write_lock(ledger):
            calls = [threads.submit(book.charge, Order("", "m", 1)) for _ in range(8)]
            assert all("database is locked" in str(call.exception()) for call in calls)
    assert sum(statement.startswith("INSERT") for statement in statements) == 1


def test_an_idle_probe_commits_only_where_the_disk_is_nearly_full(tmp_path, monkeypatch):
    with Database(ledger := str(tmp_path / "ledger")) as database, contextlib.closing(sqlite3.connect(ledger)) as other:
        versions = []
        for free in (1 << 30, 1 << 30, 0):
            monkeypatch.setattr("shutil.disk_usage", lambda _, free=free: SimpleNamespace(free=free))
            Ledger(database).probe()
            versions.append(other.execute("PRAGMA data_version").fetchone())
    assert versions[0] == versions[1] != versions[2]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can limit the files of another process")
def test_health_follows_a_disk_that_takes_no_more(net_file, tmp_path, batch):
    ledger = str(tmp_path / "ledger")
    with OracleProcess(net_file, ledger=ledger) as oracle, connect(oracle.address, patience=0) as model:
        model.loss(*batch)
        process = psutil.Process(oracle.process.pid)
        limits = process.rlimit(psutil.RLIMIT_FSIZE)
        process.rlimit(psutil.RLIMIT_FSIZE, ((tmp_path / "ledger-wal").stat().st_size, limits[1]))
        with pytest.raises(errors.LedgerDown):
            model.loss(*batch)
        wait_until(lambda: not serving(oracle.address, "zoracle.v1.Oracle"))
        process.rlimit(psutil.RLIMIT_FSIZE, limits)
        wait_until(lambda: serving(oracle.address, "zoracle.v1.Oracle"))
        model.loss(*batch)
    with Database(ledger) as database:
        assert usage(database)[0].evaluations == 24


def test_a_refund_that_the_ledger_was_down_for_is_written_once_when_it_is_back(ledger):
    with Database(ledger) as database:
        book = Ledger(database)
        book.admit_anyone("m")
        charge = book.charge(Order("", "m", 30))
        with write_lock(ledger):
            book.refund(charge, 20)
        assert book.owed == {charge: 20}
        wait_until(lambda: book.refund(charge, 20) or not book.owed)
        book.refund(charge, 20)  # as after a commit whose outcome was lost
        assert book.spent == 10


def test_a_probe_notices_a_reader_that_would_block_a_charge(tmp_path):
    with Database(ledger := str(tmp_path / "ledger")) as database:
        DataSets(database).create("d", 1.0, 1e-5)
        with contextlib.closing(sqlite3.connect(ledger)) as reader, pytest.raises(errors.LedgerDown, match="locked"):
            reader.execute("BEGIN").execute("SELECT * FROM zoracle_charges").fetchall()
            Ledger(database).probe()
