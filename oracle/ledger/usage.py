"""What was charged, added up for a bill, and deleted once it is billed."""

import datetime
import time
from dataclasses import dataclass

import sqlalchemy as sa

from ...protos.errors import InvalidArgument
from .database import Database
from .tables import CHARGES

_DAY = 86_400
_ROWS_AT_ONCE = 1000
_FIRST_DAY = datetime.date(1970, 1, 1)


@dataclass(frozen=True)
class Usage:
    """`queries` are those that cost something. `evaluations` are net of refunds, and leave out free repeats."""

    first_day: datetime.date
    last_day: datetime.date
    key: str
    model: str
    queries: int
    evaluations: int


def usage(
    database: Database,
    since: datetime.date | None = None,
    until: datetime.date | None = None,
    *,
    name: str | None = None,
    daily: bool = False,
) -> list[Usage]:
    """A line for each key and model, or for each of their days. Days are in UTC, and both ends are included."""
    if since and until and since > until:
        raise InvalidArgument(f"the range starts on {since}, after it ends on {until}")
    day = CHARGES.c.time // sa.literal_column(str(_DAY), sa.Integer)
    sums = sa.func.min(day), sa.func.max(day), CHARGES.c.key, CHARGES.c.model, sa.func.count()
    chosen = sa.select(*sums, sa.func.sum(CHARGES.c.evaluations)).where(CHARGES.c.evaluations > 0)
    if since:
        chosen = chosen.where(CHARGES.c.time >= (since - _FIRST_DAY).days * _DAY)
    if until:
        chosen = chosen.where(_up_to(until))
    if name is not None:
        chosen = chosen.where(CHARGES.c.key == name)
    with database.transaction(patient=True) as connection:
        rows = connection.execute(chosen.group_by(CHARGES.c.key, CHARGES.c.model, *([day] if daily else []))).all()
    lines = [
        Usage(_FIRST_DAY + datetime.timedelta(first), _FIRST_DAY + datetime.timedelta(last), who, model, n, int(total))
        for first, last, who, model, n, total in rows
    ]
    return sorted(lines, key=lambda line: (line.key, line.model, line.first_day))


def prune(database: Database, until: datetime.date) -> int:
    """Delete the charges up to the end of a past day, in UTC, and give their number. No budget changes.

    It deletes a few at a time and pauses in between, so that the charges of a running oracle get their turns.
    """
    if until >= datetime.datetime.now(datetime.UTC).date():
        raise InvalidArgument(f"{until} has not ended in UTC, so its charges cannot all have been billed")
    oldest = sa.select(CHARGES.c.id).where(_up_to(until)).order_by(CHARGES.c.time).limit(_ROWS_AT_ONCE)
    total = 0
    while True:
        began = time.monotonic()
        with database.transaction() as connection:
            deleted = connection.execute(CHARGES.delete().where(CHARGES.c.id.in_(oldest))).rowcount
        if not deleted:
            return total
        total += deleted
        time.sleep(time.monotonic() - began)


def _up_to(day: datetime.date) -> sa.ColumnElement[bool]:
    return CHARGES.c.time < ((day - _FIRST_DAY).days + 1) * _DAY
