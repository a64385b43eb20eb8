"""One suite for both databases."""

import datetime
import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import sqlalchemy as sa

from zoracle.oracle.ledger import Database, DataSets, Keys, Ledger, Order, prune, usage
from zoracle.oracle.ledger.periods import end_of
from zoracle.protos.errors import BadKey, BadModel, BudgetExhausted, InvalidArgument, LedgerDown


def at(text):
    return int(datetime.datetime.fromisoformat(text + "Z").timestamp())


class Clock:
    now = at("2028-01-31T12:00:00")

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def database(ledger):
    with Database(ledger) as opened:
        yield opened


@pytest.fixture
def keys(database, clock):
    return Keys(database, clock)


@pytest.fixture
def book(database, clock):
    return Ledger(database, clock=clock)


def test_a_charge_is_all_or_nothing_and_outlasts_the_connection(ledger, keys, book):
    keys.create("ann", ["m", "other"], budget=100)
    assert book.charge(Order("ann", "m", 60)).evaluations == 60
    with pytest.raises(BudgetExhausted, match="costs 41 evaluations; your key has 40 left"):
        book.charge(Order("ann", "m", 41, b"refused"))
    with pytest.raises(BudgetExhausted, match="costs 41"):
        book.charge(Order("ann", "m", 1, to_follow=40))
    assert book.charge(Order("ann", "m", 40, b"refused")).evaluations == 40
    with Database(ledger) as again:
        assert [Ledger(again).remaining("ann", model) for model in ("m", "other")] == [0, 100]
        assert Ledger(again).spent == 100


def test_the_oracles_budget_spans_keys_and_counts_what_came_before_it(database, keys, book):
    keys.create("ann", ["m"])
    keys.create("bob", ["n"], budget=1000)
    book.charge(Order("ann", "m", 70))
    capped = Ledger(database, budget=100)
    assert (book.remaining("ann", "m"), capped.remaining("ann", "m"), capped.remaining("bob", "n")) == (None, 30, 30)
    with pytest.raises(BudgetExhausted, match="the oracle has 30 left"):
        capped.charge(Order("bob", "n", 31))


def test_repeats_are_free_a_few_times_even_with_nothing_left(keys, book):
    keys.create("ann", ["m"], budget=20)
    charged = []
    for _ in range(8):
        book.end(charge := book.charge(Order("ann", "m", 10, b"r")))
        charged.append(charge.evaluations)
    assert charged == [10, 0, 0, 0, 10, 0, 0, 0]
    with pytest.raises(BudgetExhausted):
        book.charge(Order("ann", "m", 10, b"r"))


def test_repeats_count_while_they_run_but_not_if_their_oracle_dies(database, keys, book):
    keys.create("ann", ["m"])
    order = Order("ann", "m", 10, b"r")
    assert [Ledger(database).charge(order).evaluations for _ in range(20)] == [10, *[0] * 19]
    assert [book.charge(order).evaluations for _ in range(5)] == [0, 0, 0, 10, 0]


def test_racing_repeats_are_charged_once(ledger, keys):
    keys.create("ann", ["m"])
    databases = [Database(ledger) for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        for number in range(20):
            order = Order("ann", "m", 7, bytes([number]))
            assert sum(threads.map(lambda one, order=order: Ledger(one).charge(order).evaluations, databases)) == 7
    for one in databases:
        one.close()


def test_replicas_can_make_the_tables_at_once(ledger):
    with ThreadPoolExecutor(4) as threads:
        for opened in list(threads.map(Database, [ledger] * 4)):
            with opened:
                assert Ledger(opened).spent == 0


def test_a_refund_returns_budget_and_ends_free_repeats(keys, book):
    keys.create("ann", ["m"], budget=100)
    book.refund(book.charge(Order("ann", "m", 30, b"r")), 20)
    assert (book.remaining("ann", "m"), book.spent) == (90, 10)
    assert book.charge(Order("ann", "m", 30, b"r")).evaluations == 30


@pytest.mark.parametrize(
    ("period", "now", "end"),
    [
        ("day", "2028-02-28T23:59:59", "2028-02-29"),
        ("day", "2028-02-29T00:00:00", "2028-03-01"),
        ("week", "2028-01-31T00:00:00", "2028-02-07"),
        ("week", "2028-01-30T23:59:59", "2028-01-31"),
        ("month", "2028-01-31T12:00:00", "2028-02-01"),
        ("month", "2027-12-01T00:00:00", "2028-01-01"),
    ],
)
def test_periods_follow_the_calendar(period, now, end):
    assert end_of(period, at(now)) == at(f"{end}T00:00:00")


def test_a_budget_renews_without_carrying_over(keys, book, clock):
    keys.create("ann", ["m"], budget=100, period="month")
    keys.top_up("ann", "m", 50)
    january = book.charge(Order("ann", "m", 120))
    with pytest.raises(BudgetExhausted, match="30 left until 2028-02-01T00:00:00Z"):
        book.charge(Order("ann", "m", 31))
    clock.now = at("2028-04-01T00:00:00")
    assert book.remaining("ann", "m") == 100
    book.charge(Order("ann", "m", 10))
    book.refund(january, 120)
    (account,) = keys.accounts()
    assert (account.remaining, account.spent, account.renews) == (90, 10, "2028-05-01T00:00:00Z")


def test_any_series_of_operations_matches_plain_arithmetic(keys, book, clock):
    generator, left, allowance, days = random.Random(0), 100, 100, {}
    keys.create("ann", ["m"], budget=100, period="day")
    for _ in range(200):
        amount, action = generator.randrange(1, 60), generator.random()
        if action < 0.1:
            clock.now, left = clock.now + 86_400, allowance
        elif action < 0.2:
            keys.top_up("ann", "m", amount)
            left += amount
        elif action < 0.25:
            keys.grant("ann", "m", left := (allowance := 3 * amount), "day")
        elif amount > left:
            with pytest.raises(BudgetExhausted):
                book.charge(Order("ann", "m", amount))
        else:
            book.charge(Order("ann", "m", amount))
            day = datetime.datetime.fromtimestamp(clock.now, datetime.UTC).date()
            left, days[day] = left - amount, days.get(day, 0) + amount
        assert book.remaining("ann", "m") == left
    assert {line.first_day: line.evaluations for line in usage(keys.database, daily=True)} == days


def test_usage_includes_both_ends_of_its_range(database, keys, book, clock):
    model = "m'); DROP TABLE zoracle_charges; --"
    keys.create("ann", [model])
    keys.create("bob", [model])
    moments = ["01-31T23:59:59", "02-01T00:00:00", "02-29T23:59:59", "03-01T00:00:00"]
    for place, moment in enumerate(moments):
        clock.now = at(f"2028-{moment}")
        book.charge(Order("ann", model, 10**place))
    book.charge(Order("bob", model, 1 << 40))
    february = datetime.date(2028, 2, 1), datetime.date(2028, 2, 29)
    (line,) = usage(database, *february)
    assert (line.first_day, line.last_day, line.key, line.model) == (*february, "ann", model)
    assert (line.queries, line.evaluations) == (2, 110)
    assert [line.evaluations for line in usage(database)] == [1111, 1 << 40]
    assert [line.key for line in usage(database, name="bob")] == ["bob"]
    with pytest.raises(InvalidArgument, match="after it ends"):
        usage(database, *reversed(february))


def test_pruning_deletes_past_days_in_short_transactions_and_changes_no_budget(
    database, keys, book, clock, monkeypatch
):
    keys.create("ann", ["m"], budget=100)
    for moment in ["01-30T12:00:00"] * 6 + ["01-31T23:59:59", "02-01T00:00:00"]:
        clock.now = at(f"2024-{moment}")
        book.charge(Order("ann", "m", 10))
    left, module = [], sys.modules[prune.__module__]

    def between(_):
        with Database(database.location) as other:
            Ledger(other).probe()
            left.append(usage(other)[0].queries)

    monkeypatch.setattr(module, "_ROWS_AT_ONCE", 3)
    monkeypatch.setattr(module, "time", SimpleNamespace(sleep=between, monotonic=time.monotonic))
    assert prune(database, datetime.date(2024, 1, 31)) == 7 and left == [5, 2, 1]
    assert (usage(database)[0].first_day.month, book.remaining("ann", "m"), book.spent) == (2, 20, 80)
    with pytest.raises(InvalidArgument, match="has not ended"):
        prune(database, datetime.date(9999, 1, 1))


def test_sqlite_is_never_asked_for_returning(tmp_path):
    """It has had that only since 3.35, and RHEL 9 has 3.34."""
    with Database(str(tmp_path / "ledger")) as database:
        keys, book, statements = Keys(database), Ledger(database, budget=10), []
        with database.transaction() as connection:
            connection.connection.driver_connection.set_trace_callback(statements.append)
        keys.create("ann", ["m"], budget=1)
        keys.top_up("ann", "m", 5)
        keys.allow("ann", "new", ["labels"])
        book.refund(book.charge(Order("ann", "m", 3)), 1)
        book.probe()
        DataSets(database).share(DataSets(database).create("d", 1, 1e-5), "ann", 1)
        assert book.remaining("ann", "m") == 4
    assert len(statements) > 20 and not any("RETURNING" in statement for statement in statements)


def test_rotation_keeps_usage_and_revocation_is_at_once(keys, book, clock):
    first = keys.create("ann", ["m"], budget=100)
    book.charge(Order("ann", "m", 30))
    second = keys.rotate("ann", overlap=60)
    assert keys.identify(first) == keys.identify(second)
    clock.now += 60
    third = keys.rotate("ann")
    assert (keys.identify(third).key, book.remaining("ann", "m")) == ("ann", 70)
    keys.revoke("ann")
    for secret in (first, second, third, "", "ann"):
        with pytest.raises(BadKey):
            keys.identify(secret)
    with pytest.raises(InvalidArgument, match="revoked for good"):
        keys.rotate("ann")
    assert [(account.active, account.spent) for account in keys.accounts()] == [(False, 30)]


def test_no_secret_is_stored(database, keys):
    secret, tables = keys.create("ann", ["m"]), sa.MetaData()
    with database.transaction() as connection:
        tables.reflect(connection)
        stored = repr([connection.execute(table.select()).all() for table in tables.sorted_tables])
    assert "ann" in stored and secret[4:20] not in stored


def test_a_model_that_is_new_to_a_key_starts_with_nothing_to_spend(keys, book):
    secret = keys.create("ann", ["m"])
    keys.allow("ann", "new", ["labels"])
    assert (keys.identify(secret).on("new"), book.remaining("ann", "new")) == (["labels"], 0)


def test_mistakes_with_keys_are_named(keys):
    secret = keys.create("ann", ["m"])
    for mistake, cause in [
        (lambda: keys.create("ann", ["m"]), "already"),
        (lambda: keys.create("=cmd", ["m"]), "cannot name a key"),
        (lambda: keys.create("bob", ["m"], ["tune"]), "no permission 'tune'"),
        (lambda: keys.create("bob", ["m"], ["tuning"]), "needs losses too; give labels,losses,tuning"),
        (lambda: keys.create("bob", ["m"], ["losses"]), "needs labels"),
        (lambda: keys.allow("ann", "m", ["outputs"]), "needs labels"),
        (lambda: keys.create("bob", ["m"], period="day"), "needs a budget"),
        (lambda: keys.grant("ann", "m", 1 << 63), "not from 0"),
        (lambda: keys.top_up("ann", "m", 5), "no limit"),
        (lambda: keys.revoke("bob"), "no key named 'bob'"),
        (lambda: keys.rotate(secret), "not its secret"),
    ]:
        with pytest.raises(InvalidArgument, match=cause):
            mistake()
    assert [account.key for account in keys.accounts()] == ["ann"]


def test_a_newer_format_is_refused(ledger, database):
    with database.transaction() as connection:
        connection.exec_driver_sql("UPDATE zoracle_format SET version = version + 1")
    with pytest.raises(BadModel, match="has format 2; upgrade"):
        Database(ledger)


def test_a_file_is_private_and_is_missed_when_deleted(tmp_path):
    with Database(str(tmp_path / "ledger")) as database:
        assert os.name == "nt" or (tmp_path / "ledger").stat().st_mode & 0o777 == 0o600
        (tmp_path / "ledger").unlink()
        with pytest.raises(LedgerDown):
            Ledger(database).probe()


def test_another_kind_of_file_is_left_alone(tmp_path):
    (path := Path(tmp_path, "notes")).write_text("important " * 100)
    with pytest.raises(BadModel, match="not a database"):
        Database(str(path))
    assert path.read_text() == "important " * 100


def test_errors_hide_the_password(postgres):
    with pytest.raises(BadModel, match="does not exist") as raised:
        Database(f"postgresql://owner:hunter2@127.0.0.1:{postgres.port}/missing?password=hunter2")
    assert "hunter2" not in str(raised.value)


def test_a_ledger_in_memory_forgets_old_charges_but_not_their_sum(monkeypatch):
    monkeypatch.setattr("zoracle.oracle.ledger.charges._REMEMBERED", 50)
    with Database(None) as database:
        book = Ledger(database)
        book.admit_anyone("m")
        for _ in range(300):
            book.charge(Order("", "m", 2))
        assert (book.spent, usage(database)[0].queries) == (600, 50)
