"""Charging queries: atomically, durably, and once however often one is retried."""

import contextlib
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import sqlalchemy as sa

from ...protos.errors import BudgetExhausted, LedgerDown, NotPermitted
from .database import Database
from .periods import balance, moment
from .statements import Returning, Statement
from .tables import ACCOUNTS, ANYONE, CHARGES, FORMAT

# A ledger in memory must not grow for ever. It forgets older charges, but not their sum.
_REMEMBERED = 20_000

_ACCOUNT = (ACCOUNTS.c.key == sa.bindparam("who")) & (ACCOUNTS.c.model == sa.bindparam("what"))
_COST = sa.bindparam("cost", type_=sa.BigInteger)
_TAKE = Returning(
    ACCOUNTS.update().where(_ACCOUNT).values(spent=ACCOUNTS.c.spent + _COST, remaining=ACCOUNTS.c.remaining - _COST),
    sa.select(ACCOUNTS.c.remaining, ACCOUNTS.c.budget, ACCOUNTS.c.period, ACCOUNTS.c.renews).where(_ACCOUNT),
)
_RECORD = Returning(
    CHARGES.insert()
    .values({name: sa.bindparam(name) for name in ("time", "key", "model", "request_id", "evaluations", "receipt")})
    .values(repeats=0),
    sa.select(CHARGES.c.id).where(CHARGES.c.id == sa.func.last_insert_rowid()),
)
_LOCK_ALL = Statement(FORMAT.update().values(version=FORMAT.c.version))
_SPENT = Statement(sa.select(sa.func.coalesce(sa.func.sum(ACCOUNTS.c.spent), 0).label("spent")))


@dataclass(frozen=True)
class Order:
    """A query to charge. A repeat has the same `receipt`. `to_follow` must be left too, but is not taken."""

    key: str
    model: str
    evaluations: int
    receipt: bytes | None = None
    request_id: str = ""
    to_follow: int = 0


@dataclass(frozen=True)
class Charge:
    """What a query took. For a free repeat that is nothing, and `id` is that of the charge that it repeats."""

    evaluations: int
    id: int
    key: str
    model: str
    renews: int | None = None
    repeat: bool = False


@dataclass(frozen=True)
class Ledger:
    """`budget` is the oracle's own, over all keys and models, for as long as the database lasts.

    A repeat is free so that a lost answer is not paid for twice. Beyond `free_repeats`, it would be free work.
    A repeat is recorded when it ends, so those that a crash of the oracle cuts short do not count against the caller.
    `owed` holds the refunds that the ledger was down for, which are written before the next charge or probe.
    """

    database: Database
    budget: int | None = None
    free_repeats: int = 3
    clock: Callable[[], float] = time.time
    owed: dict[Charge, int] = field(default_factory=dict)
    _repeating: Counter[int] = field(default_factory=Counter, init=False)
    _repeats_lock: threading.Lock = field(default_factory=threading.Lock, init=False)

    @property
    def spent(self) -> int:
        """By all callers, on all models."""
        with self.database.transaction() as connection:
            return _spent(connection)

    def admit_anyone(self, model: str) -> None:
        """Open the account that an oracle without keys charges."""
        with contextlib.suppress(sa.exc.IntegrityError), self.database.transaction() as connection:
            connection.execute(ACCOUNTS.insert().values(key=ANYONE, model=model, permissions="", spent=0))

    def remaining(self, key: str, model: str) -> int | None:
        """Under both the key's budget and the oracle's; None if there is neither."""
        with self.database.transaction() as connection:
            account = connection.execute(ACCOUNTS.select().where(_ACCOUNT), {"who": key, "what": model}).one()
        shared = None if self.budget is None else max(0, self.budget - self.spent)
        return min((n for n in (balance(account, int(self.clock()))[0], shared) if n is not None), default=None)

    def charge(self, order: Order) -> Charge:
        """Take all of a query's cost or none. Call `end` when the work is over, however it went."""
        self.settle()
        while True:
            try:
                with self.database.transaction() as connection:
                    return self.take(connection, order)
            except sa.exc.IntegrityError:
                if order.receipt is None:
                    raise
                if (earlier := self._free_repeat(order.receipt)) is not None:
                    return Charge(0, earlier, order.key, order.model, repeat=True)

    def probe(self) -> None:
        """Raise LedgerDown unless a charge could be written now. It charges nothing, and leaves no row."""
        self.settle()
        # Only a commit shows that a disk takes the write. Otherwise an idle oracle leaves the file alone, since any
        # commit makes a running backup start again.
        commits = self.database.in_doubt
        with self.database.transaction(exclusive=True) as connection:
            nobody = {"key": ANYONE, "model": "", "request_id": ""}
            now, receipt = int(self.clock()), secrets.token_bytes(32)
            number = _RECORD.run(connection, **nobody, time=now, evaluations=0, receipt=receipt)[0].id
            if self.budget is not None:
                _LOCK_ALL.run(connection)
            _TAKE.run(connection, who=ANYONE, what="", cost=0)
            connection.execute(CHARGES.delete().where(CHARGES.c.id == number))
            if not commits:
                connection.rollback()
        if commits:
            self.database.failed = False

    def end(self, charge: Charge) -> None:
        if charge.repeat:
            counted = CHARGES.update().where(CHARGES.c.id == charge.id).values(repeats=CHARGES.c.repeats + 1)
            with self._repeats_lock:
                self._repeating.subtract([charge.id])
                if not self._repeating[charge.id]:
                    del self._repeating[charge.id]
                with contextlib.suppress(LedgerDown), self.database.transaction() as connection:
                    connection.execute(counted)

    def refund(self, charge: Charge, evaluations: int) -> None:
        """Give back some of a charge, now or once the ledger is back. To ask again is then a new query."""
        self.owed[charge] = evaluations
        with contextlib.suppress(LedgerDown):
            self.settle()

    def settle(self) -> None:
        """Write the refunds that are owed."""
        for charge, evaluations in self.owed.copy().items():
            self._give_back(charge, evaluations)
            self.owed.pop(charge, None)

    def _give_back(self, charge: Charge, evaluations: int) -> None:
        with self.database.transaction() as connection:
            # A commit that was reported to have failed may have gone through.
            whole = CHARGES.update().where(CHARGES.c.id == charge.id, CHARGES.c.evaluations == charge.evaluations)
            left = charge.evaluations - evaluations
            if not connection.execute(whole.values(evaluations=left, receipt=None)).rowcount:
                return
            # What the last period paid for does not come back in this one.
            same_period = ACCOUNTS.c.renews.is_not_distinct_from(charge.renews)
            remaining = sa.case((same_period, ACCOUNTS.c.remaining + _COST), else_=ACCOUNTS.c.remaining)
            connection.execute(
                ACCOUNTS.update().where(_ACCOUNT).values(spent=ACCOUNTS.c.spent - _COST, remaining=remaining),
                {"who": charge.key, "what": charge.model, "cost": evaluations},
            )

    def take(self, connection: sa.Connection, order: Order) -> Charge:
        """Charge within a transaction. Each write locks its row until the commit, and an error undoes them all."""
        now, cost, named = int(self.clock()), order.evaluations, {"who": order.key, "what": order.model}
        record = {"key": order.key, "model": order.model, "request_id": order.request_id}
        number = _RECORD.run(connection, **record, time=now, evaluations=cost, receipt=order.receipt)[0].id
        if self.budget is not None:
            _LOCK_ALL.run(connection)
            _require(order, max(0, self.budget - _spent(connection)), "the oracle")
        account = next(iter(_TAKE.run(connection, **named, cost=cost)), None)
        if account is None:
            raise NotPermitted("your key has no budget for this model")
        remaining, renews = balance(account, now)
        if renews != account.renews and remaining is not None:
            remaining -= cost
            connection.execute(ACCOUNTS.update().where(_ACCOUNT).values(remaining=remaining, renews=renews), named)
        if remaining is not None:
            _require(order, remaining + cost, "your key", renews)
        if not self.database.durable and number % 100 == 0:
            connection.execute(CHARGES.delete().where(CHARGES.c.id <= number - _REMEMBERED))
        return Charge(cost, number, order.key, order.model, renews)

    def _free_repeat(self, receipt: bytes) -> int | None:
        """The charge that covers it. One that has covered enough gives up the receipt, for a new charge to take."""
        with self._repeats_lock:
            with self.database.transaction() as connection:
                earlier = connection.execute(CHARGES.select().where(CHARGES.c.receipt == receipt)).one_or_none()
                if earlier is None:
                    return None
                if earlier.repeats + self._repeating[earlier.id] >= self.free_repeats:
                    connection.execute(CHARGES.update().where(CHARGES.c.id == earlier.id).values(receipt=None))
                    return None
            self._repeating[earlier.id] += 1
            return int(earlier.id)


def _spent(connection: sa.Connection) -> int:
    return int(_SPENT.run(connection)[0].spent)


def _require(order: Order, left: int, whose: str, renews: int | None = None) -> None:
    if (cost := order.evaluations + order.to_follow) > left:
        until = "" if renews is None else f" until {moment(renews)}"
        raise BudgetExhausted(f"the query costs {cost:,} evaluations; {whose} has {left:,} left{until}")
