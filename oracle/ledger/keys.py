"""Keys: who may ask what of which model, and for how many evaluations."""

import hashlib
import re
import secrets
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, get_args

import sqlalchemy as sa

from ...core.permissions import NEEDS, PERMISSIONS, with_needs
from ...protos.errors import BadKey, InvalidArgument
from .database import Database
from .periods import Period, balance, end_of, moment
from .statements import Statement
from .tables import ACCOUNTS, KEYS, SECRETS

DEFAULT_PERMISSIONS = ("labels",)
_PREFIX = "zk1_"  # with the format's version; secret scanners can look for it
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}")
_LARGEST = 1 << 62

_IDENTIFY = Statement(
    sa.select(SECRETS.c.key, SECRETS.c.expires, ACCOUNTS.c.model, ACCOUNTS.c.permissions)
    .join_from(SECRETS, ACCOUNTS, SECRETS.c.key == ACCOUNTS.c.key)
    .where(SECRETS.c.digest == sa.bindparam("presented"))
)


@dataclass(frozen=True)
class Caller:
    """A key's name, and its permissions by model. None stands for all of them, on every model."""

    key: str
    permissions: Mapping[str, Collection[str]] | None = None

    def on(self, model: str) -> Collection[str]:
        return PERMISSIONS if self.permissions is None else self.permissions.get(model, ())


@dataclass(frozen=True)
class Account:
    """One key's standing with one model, in evaluations. `spent` is since the key was made."""

    key: str
    model: str
    active: bool
    permissions: tuple[str, ...]
    spent: int
    remaining: int | None
    budget: int | None
    period: str | None
    renews: str | None


@dataclass(frozen=True)
class Keys:
    """A key is a name, which owns the budgets and the usage. Its secret is stored only as a digest."""

    database: Database
    clock: Callable[[], float] = time.time

    def identify(self, secret: str) -> Caller:
        """Nothing is cached, so that a revocation holds from the next call, on every replica."""
        rows = self.database.read(_IDENTIFY, presented=_digest(secret))
        if not rows or (rows[0].expires is not None and self.clock() >= rows[0].expires):
            raise BadKey("the oracle does not accept this key: it is mistyped, replaced or revoked")
        return Caller(rows[0].key, {row.model: row.permissions.split() for row in rows})

    def create(
        self,
        name: str,
        models: Collection[str],
        permissions: Collection[str] = DEFAULT_PERMISSIONS,
        budget: int | None = None,
        period: Period | None = None,
    ) -> str:
        """Returns the secret, which cannot be read again. Each model gets a `budget` of its own; None is no limit."""
        if not _NAME.fullmatch(name):
            raise InvalidArgument(f"{name!r} cannot name a key: use up to 64 letters, digits and _ . @ -")
        if not models:
            raise InvalidArgument("a key needs at least one model")
        terms = {"key": name, "spent": 0, "permissions": _listed(permissions), **self._terms(budget, period)}
        try:
            with self.database.transaction() as connection:
                connection.execute(KEYS.insert().values(name=name, created=int(self.clock())))
                connection.execute(ACCOUNTS.insert(), [terms | {"model": model} for model in dict.fromkeys(models)])
                return _issue(connection, name)
        except sa.exc.IntegrityError:
            raise InvalidArgument(f"there is a key named {name!r} already; choose another name") from None

    def rotate(self, name: str, overlap: int = 0) -> str:
        """A new secret. The old one works for `overlap` more seconds. A revoked key is refused."""
        now, own = int(self.clock()), SECRETS.c.key == name
        with self.database.transaction() as connection:
            _lock(connection, name)
            if not connection.scalar(sa.select(sa.exists().where(own))):
                raise InvalidArgument(f"the key {name!r} is revoked for good; `zoracle keys create` makes a new one")
            later = SECRETS.c.expires.is_(None) | (SECRETS.c.expires > now + overlap)
            connection.execute(SECRETS.update().where(own, later).values(expires=now + overlap))
            connection.execute(SECRETS.delete().where(own, SECRETS.c.expires <= now))
            return _issue(connection, name)

    def revoke(self, name: str) -> None:
        with self.database.transaction() as connection:
            _lock(connection, name)
            connection.execute(SECRETS.delete().where(SECRETS.c.key == name))

    def allow(self, name: str, model: str, permissions: Collection[str]) -> None:
        """Replace the key's permissions on a model. One that is new to the key starts with a budget of 0."""
        self._change(name, model, lambda _: {"permissions": _listed(permissions)})

    def grant(self, name: str, model: str, budget: int | None, period: Period | None = None) -> None:
        """Replace what is left by `budget`: once, or again at the start of each `period`."""
        self._change(name, model, lambda _: self._terms(budget, period))

    def top_up(self, name: str, model: str, evaluations: int) -> None:
        """Add to what is left. On a budget that renews, it lasts to the end of the period."""

        def added(account: sa.Row[Any]) -> dict[str, Any]:
            remaining, renews = balance(account, int(self.clock()))
            if remaining is None:
                raise InvalidArgument(f"{name} has no limit on {model} to top up; grant it a budget first")
            return {"remaining": _amount(remaining + _amount(evaluations)), "renews": renews}

        self._change(name, model, added)

    def accounts(self, name: str | None = None) -> list[Account]:
        """Of one key, or of all."""
        active = sa.exists().where(SECRETS.c.key == ACCOUNTS.c.key).label("active")
        chosen = sa.select(ACCOUNTS, active).join(KEYS, KEYS.c.name == ACCOUNTS.c.key)
        with self.database.transaction() as connection:
            rows = connection.execute(chosen if name is None else chosen.where(KEYS.c.name == name)).all()
        if name is not None and not rows:
            raise _no_key(name)
        accounts = []
        for row in sorted(rows, key=lambda row: (row.key, row.model)):
            remaining, renews = balance(row, int(self.clock()))
            who = row.key, row.model, bool(row.active), tuple(row.permissions.split())
            when = None if renews is None else moment(renews)
            accounts.append(Account(*who, row.spent, remaining, row.budget, row.period, when))
        return accounts

    def _change(self, name: str, model: str, values: Callable[[sa.Row[Any]], dict[str, Any]]) -> None:
        own = (ACCOUNTS.c.key == name) & (ACCOUNTS.c.model == model)
        new = {"key": name, "model": model, "permissions": "", "spent": 0, "remaining": 0, "budget": 0}
        with self.database.transaction() as connection:
            _lock(connection, name)
            if not connection.execute(ACCOUNTS.update().where(own).values(spent=ACCOUNTS.c.spent)).rowcount:
                connection.execute(ACCOUNTS.insert().values(new))
            account = connection.execute(ACCOUNTS.select().where(own)).one()
            connection.execute(ACCOUNTS.update().where(own).values(values(account)))

    def _terms(self, budget: int | None, period: Period | None) -> dict[str, Any]:
        if period is not None and (budget is None or period not in get_args(Period)):
            raise InvalidArgument("a period is day, week or month, and needs a budget to renew")
        amount = None if budget is None else _amount(budget)
        renews = None if period is None else end_of(period, int(self.clock()))
        return {"budget": amount, "remaining": amount, "period": period, "renews": renews}


def _digest(secret: str) -> bytes:
    """A secret is 256 random bits, so a salt or a slow hash would add nothing."""
    return hashlib.sha256(secret.encode(errors="replace")).digest()


def _issue(connection: sa.Connection, name: str) -> str:
    secret = _PREFIX + secrets.token_hex(32)
    connection.execute(SECRETS.insert().values(digest=_digest(secret), key=name))
    return secret


def _lock(connection: sa.Connection, name: str) -> None:
    if not connection.execute(KEYS.update().where(KEYS.c.name == name).values(created=KEYS.c.created)).rowcount:
        raise _no_key(name)


def _no_key(name: str) -> InvalidArgument:
    if name.startswith(_PREFIX):
        return InvalidArgument("give the key's name, not its secret; `zoracle keys list` shows the names")
    return InvalidArgument(f"there is no key named {name!r}; `zoracle keys list` shows the names")


def _listed(permissions: Collection[str]) -> str:
    for permission in permissions:
        if permission not in PERMISSIONS:
            raise InvalidArgument(f"there is no permission {permission!r}; there are {', '.join(PERMISSIONS)}")
        if NEEDS.get(permission, permission) not in permissions:
            whole = ",".join(with_needs(*permissions))
            raise InvalidArgument(f"the permission {permission} needs {NEEDS[permission]} too; give {whole}")
    return " ".join(permission for permission in PERMISSIONS if permission in permissions)


def _amount(evaluations: int) -> int:
    if not 0 <= evaluations <= _LARGEST:
        raise InvalidArgument(f"{evaluations:,} evaluations is not from 0 to 2**62")
    return evaluations
