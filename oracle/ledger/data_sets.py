"""Privacy budgets. One belongs to a data set, whatever models, keys and replicas spend it, and it is never refunded."""

import contextlib
import re
import secrets
import shlex
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from ...core.privacy import PrivateBudget, cost_of, epsilon_of_cost, limit_of, mu_within
from ...protos.errors import BadModel, BudgetExhausted, InvalidArgument, LedgerDown
from .charges import Ledger, Order
from .database import Database
from .marks import Mark, Marks
from .statements import Returning
from .tables import DATA_SETS, PRIVACY_FORMAT_VERSION, RELEASES, SHARES, privacy_metadata

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
# In place of a key, on the charge for a training and on that for what a ledger had lost. No key can have these names.
_TRAINING, _LOST = "(training)", "(lost)"

# Building a statement takes longer than running it, so those of every query are built once.
_OF, _WHO = sa.bindparam("of", type_=sa.Text), sa.bindparam("who", type_=sa.Text)
_PRICE = sa.bindparam("price", type_=sa.BigInteger)
_SHARE = (SHARES.c.data_set == _OF) & (SHARES.c.key == _WHO)
_DATA_SET = sa.select(*DATA_SETS.c["id", "name", "delta", "most", "spent"]).where(DATA_SETS.c.id == _OF)
_LOCK = Returning(DATA_SETS.update().where(DATA_SETS.c.id == _OF).values(spent=DATA_SETS.c.spent), _DATA_SET)
_TRAININGS = sa.select(*RELEASES.c["request_id", "cost"]).where(RELEASES.c.data_set == _OF, RELEASES.c.key == _TRAINING)
_SPEND = DATA_SETS.update().where(DATA_SETS.c.id == _OF).values(spent=DATA_SETS.c.spent + _PRICE)
_SPEND_SHARE = SHARES.update().where(_SHARE).values(spent=SHARES.c.spent + _PRICE)
_SHARE_LEFT = sa.select(SHARES.c.most - SHARES.c.spent).where(_SHARE)
_RELEASE = RELEASES.select().where(
    RELEASES.c.data_set == _OF, RELEASES.c.key == _WHO, RELEASES.c.request_id == sa.bindparam("request")
)


@dataclass(frozen=True)
class StoredDataSet:
    """`id` is random, so teachers fit no other ledger, nor one that was made anew. `shard_key` is a secret."""

    id: str
    name: str
    epsilon: float
    delta: float
    ledger: str = field(repr=False)
    shard_key: bytes = field(repr=False)

    def require_current(self, folder: Path) -> None:
        with Database(self.ledger, create=False) as database:
            DataSets(database).verified(Marks(self.id, others=(folder,)))

    def leave_mark(self, folder: Path) -> None:
        with Database(self.ledger, create=False) as database:
            DataSets(database).follow(Marks(self.id, folder))

    def require_room(self, mu: float) -> None:
        with Database(self.ledger, create=False) as database:
            DataSets(database).verified(Marks(self.id))
            with database.transaction() as connection:
                _require_room(connection, _locked(connection, self.id), None, cost_of(mu))

    def charge_training(self, mu: float, version: str) -> None:
        with Database(self.ledger, create=False) as database:
            DataSets(database).charge_training(Marks(self.id), cost_of(mu), version)


@dataclass(frozen=True)
class Purchase:
    """A private query to charge. `digest` is of its content. With `by_share`, the key's share must cover it too."""

    marks: Marks
    order: Order
    cost: int
    digest: bytes
    by_share: bool


@dataclass(frozen=True)
class DataSets:
    database: Database

    def create(self, name: str, epsilon: float, delta: float) -> StoredDataSet:
        """The limit is fixed here for good: that is what lets callers choose their queries adaptively."""
        require_terms(name, epsilon, delta)
        row = {"id": secrets.token_hex(16), "name": name, "epsilon": epsilon, "delta": delta, "spent": 0}
        row |= {"most": limit_of(epsilon, delta), "shard_key": secrets.token_bytes(32)}
        try:
            with self.database.transaction() as connection:
                privacy_metadata.create_all(connection)
                connection.execute(DATA_SETS.insert().values(row | {"format": PRIVACY_FORMAT_VERSION}))
        except sa.exc.IntegrityError:
            raise InvalidArgument(f"there is a data set named {name!r} already, and its budget cannot change") from None
        self.database.choose_journal()
        return self.named(name)

    def all(self) -> list[StoredDataSet]:
        if not self.database.exists:
            return []
        with self.database.transaction() as connection:
            made = sa.inspect(connection).has_table(DATA_SETS.name)
            rows = connection.execute(DATA_SETS.select().order_by(DATA_SETS.c.name)).all() if made else []
        if any(row.format > PRIVACY_FORMAT_VERSION for row in rows):
            raise BadModel(f"the ledger {self.database.name} has data sets in a newer format; upgrade zoracle")
        where = self.database.location
        return [StoredDataSet(row.id, row.name, row.epsilon, row.delta, where, bytes(row.shard_key)) for row in rows]

    def named(self, name: str) -> StoredDataSet:
        known = {data_set.name: data_set for data_set in self.all()}
        if name not in known:
            others = f"it has {', '.join(known)}" if known else "`zoracle data-sets create` makes one"
            raise InvalidArgument(f"the ledger {self.database.name} has no data set {name!r}; {others}")
        return known[name]

    def verified(self, marks: Marks) -> StoredDataSet:
        """The data set of these marks, if its books are there, balance, and are not behind them. Nothing is written."""
        data_set = marks.data_set
        spent = sa.select(sa.func.coalesce(sa.func.sum(RELEASES.c.cost), 0)).where(RELEASES.c.data_set == data_set)
        balanced = sa.select(DATA_SETS.c.spent == spent.scalar_subquery()).where(DATA_SETS.c.id == data_set)
        fault = "is missing, or is not the one that holds the teachers' data set"
        try:
            for found in (one for one in self.all() if one.id == data_set):
                with self.database.transaction(patient=True) as connection:
                    if connection.scalar(balanced):
                        self._current(connection, marks)
                        return found
                fault = "is damaged: the charges do not add up to what was spent"
        except LedgerDown as error:
            raise BadModel(str(error)) from None
        raise BadModel(f"the ledger {self.database.name} {fault}. A privacy budget never starts afresh; restore it")

    def follow(self, marks: Marks) -> None:
        """Raise the marks to what the ledger has; or raise LedgerDown, if it is behind one of them."""
        with self.database.transaction() as connection:
            reached = self._current(connection, marks)
        if marks.behind(reached):
            with marks.locked():
                marks.raise_to(reached)

    def catch_up(self, marks: Marks) -> int:
        """Charge what the marks show the ledger to have lost, and give that cost. The lost answers do not come back."""
        with marks.locked(), self.database.transaction() as connection:
            row, (mark, _) = _locked(connection, marks.data_set), marks.highest()
            left = lost = max(0, mark.spent - row.spent)
            _spend(connection, row, None, lost)
            for version, cost in mark.trainings.items():
                if cost <= left and _release(connection, row.id, _TRAINING, version) is None:
                    _record(connection, row.id, _TRAINING, version, cost, b"", b"")
                    left -= cost
            if left:
                _record(connection, row.id, _LOST, secrets.token_hex(16), left, b"", b"")
        return lost

    def charge_training(self, marks: Marks, cost: int, version: str) -> None:
        self.verified(marks)
        with self._spending(marks) as (connection, row):
            _spend(connection, row, None, cost)
            _record(connection, row.id, _TRAINING, version, cost, b"", b"")

    def training_mu(self, data_set: str, version: str) -> float:
        """What was paid for the teacher of this version; 0 if nothing was."""
        with self.database.transaction() as connection:
            found = _release(connection, data_set, _TRAINING, version)
        return 0.0 if found is None else mu_within(found.cost)

    def share(self, data_set: StoredDataSet, key: str, epsilon: float) -> None:
        """The most that a key may ever spend, what it has spent included. Shares may add up to more than the whole."""
        most, own = limit_of(epsilon, data_set.delta), (SHARES.c.data_set == data_set.id) & (SHARES.c.key == key)
        with self.database.transaction() as connection:
            _locked(connection, data_set.id)
            if not connection.execute(SHARES.update().where(own).values(most=most)).rowcount:
                connection.execute(SHARES.insert().values(data_set=data_set.id, key=key, most=most, spent=0))

    def shares(self, data_set: StoredDataSet) -> dict[str, PrivateBudget]:
        with self.database.transaction() as connection:
            rows = connection.execute(SHARES.select().where(SHARES.c.data_set == data_set.id)).all()
        return {r.key: PrivateBudget(data_set.delta, r.most, r.spent, max(0, r.most - r.spent)) for r in rows}

    def budget(self, data_set: str, key: str | None = None) -> PrivateBudget:
        with self.database.transaction() as connection:
            row = connection.execute(DATA_SETS.select().where(DATA_SETS.c.id == data_set)).one()
            left = min(row.most - row.spent, row.most if key is None else _share_left(connection, data_set, key))
        return PrivateBudget(row.delta, row.most, row.spent, left)

    def stored(self, marks: Marks, key: str, request_id: str, digest: bytes) -> bytes | None:
        """The reply that this request has paid for, if it has."""
        with self.database.transaction() as connection:
            reply = _stored(connection, marks.data_set, key, request_id, digest)
        if reply is not None:
            self.follow(marks)  # the oracle that committed it may have died before it raised them
        return reply

    def try_out(self, purchase: Purchase, ledger: Ledger) -> bytes | None:
        """Raise what `release` would raise now, or give the stored reply that it would give. Nothing is charged."""
        with self.database.transaction() as connection:
            earlier = _buy(connection, _locked(connection, purchase.marks.data_set), purchase, ledger)
            connection.rollback()
        self.follow(purchase.marks)
        return earlier

    def release(self, purchase: Purchase, ledger: Ledger, reply: bytes) -> bytes:
        """Commit the charge and the reply together. Send only what this returns: another replica may have won."""
        order = purchase.order
        with self._spending(purchase.marks) as (connection, row):
            if (earlier := _buy(connection, row, purchase, ledger)) is not None:
                return earlier
            _record(connection, row.id, order.key, order.request_id, purchase.cost, purchase.digest, reply)
        return reply

    @contextlib.contextmanager
    def _spending(self, marks: Marks) -> Iterator[tuple[sa.Connection, Any]]:
        """A transaction with the data set's locked row. When the block ends, the marks cover what it has committed."""
        with marks.locked():
            with self.database.transaction() as connection:
                row = _locked(connection, marks.data_set)
                self._current(connection, marks)
                yield connection, row
                reached = self._current(connection, marks)
            marks.raise_to(reached)

    def _current(self, connection: sa.Connection, marks: Marks) -> Mark:
        """What the ledger has, as a mark. It raises LedgerDown if that is behind one of these."""
        mark, file = marks.highest()  # first, since a ledger that is read later has all that a mark had
        row = _only(connection.execute(_DATA_SET, {"of": marks.data_set}).all())
        if file is not None and row.spent < mark.spent:
            has, marked = (epsilon_of_cost(cost, row.delta) for cost in (row.spent, mark.spent))
            options = shlex.join([row.name, "--ledger", self.database.name, "--marks", str(file.parent)])
            raise LedgerDown(
                f"the ledger {self.database.name} is an older copy: it has spent epsilon {has:.4g} of {row.name}, but "
                f"{file} shows {marked:.4g}. Put the latest ledger back, with any -wal or -journal file that was "
                f"beside it; or, if that is lost, charge the difference with `zoracle data-sets catch-up {options}`"
            )
        trainings = connection.execute(_TRAININGS, {"of": row.id})
        return Mark(spent=row.spent, trainings={one.request_id: one.cost for one in trainings})


def require_terms(name: str, epsilon: float, delta: float) -> None:
    if not _NAME.fullmatch(name):
        raise InvalidArgument(f"{name!r} cannot name a data set: use up to 64 letters, digits and _ . -")
    if not limit_of(epsilon, delta):
        raise InvalidArgument("a data set needs an epsilon above 0")


def _buy(connection: sa.Connection, row: Any, purchase: Purchase, ledger: Ledger) -> bytes | None:
    order = purchase.order
    if (earlier := _stored(connection, row.id, order.key, order.request_id, purchase.digest)) is not None:
        return earlier
    _spend(connection, row, order.key if purchase.by_share else None, purchase.cost)
    ledger.take(connection, order)
    return None


def _locked(connection: sa.Connection, data_set: str) -> Any:
    """Until the commit, so all charges to one data set take turns, on every replica."""
    return _only(_LOCK.run(connection, of=data_set))


def _only(rows: Sequence[Any]) -> Any:
    if not rows:
        raise LedgerDown("the ledger no longer has the teachers' data set; put the latest ledger back")
    return rows[0]


def _require_room(connection: sa.Connection, row: Any, key: str | None, cost: int) -> None:
    lefts = {"the data set": row.most - row.spent}
    if key is not None:
        lefts["your key's share"] = _share_left(connection, row.id, key)
    for whose, left in lefts.items():
        if cost > left:
            asked, has = (epsilon_of_cost(amount, row.delta) for amount in (cost, left))
            raise BudgetExhausted(f"this alone costs epsilon {asked:.4g}, and {whose} has room for {has:.4g}")


def _spend(connection: sa.Connection, row: Any, key: str | None, cost: int) -> None:
    _require_room(connection, row, key, cost)
    connection.execute(_SPEND, {"of": row.id, "price": cost})
    if key is not None:
        connection.execute(_SPEND_SHARE, {"of": row.id, "who": key, "price": cost})


def _share_left(connection: sa.Connection, data_set: str, key: str) -> int:
    return max(0, int(connection.scalar(_SHARE_LEFT, {"of": data_set, "who": key}) or 0))


def _release(connection: sa.Connection, data_set: str, key: str, request_id: str) -> sa.Row[Any] | None:
    return connection.execute(_RELEASE, {"of": data_set, "who": key, "request": request_id}).one_or_none()


def _stored(connection: sa.Connection, data_set: str, key: str, request_id: str, digest: bytes) -> bytes | None:
    found = _release(connection, data_set, key, request_id)
    if found is not None and found.digest != digest:
        raise InvalidArgument("this request id was used for another private query; give each its own")
    return None if found is None else bytes(found.reply)


def _record(
    connection: sa.Connection, data_set: str, key: str, request_id: str, cost: int, digest: bytes, reply: bytes
) -> None:
    row = {"data_set": data_set, "key": key, "request_id": request_id, "time": int(time.time())}
    connection.execute(RELEASES.insert(), row | {"cost": cost, "digest": digest, "reply": reply})
