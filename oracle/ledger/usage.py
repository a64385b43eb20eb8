"""What was charged, added up for a bill."""

import datetime
from dataclasses import dataclass

import sqlalchemy as sa

from ...protos.errors import InvalidArgument
from .database import Database
from .tables import CHARGES

_DAY = 86_400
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
        chosen = chosen.where(CHARGES.c.time < ((until - _FIRST_DAY).days + 1) * _DAY)
    if name is not None:
        chosen = chosen.where(CHARGES.c.key == name)
    with database.transaction(patient=True) as connection:
        rows = connection.execute(chosen.group_by(CHARGES.c.key, CHARGES.c.model, *([day] if daily else []))).all()
    lines = [
        Usage(_FIRST_DAY + datetime.timedelta(first), _FIRST_DAY + datetime.timedelta(last), who, model, n, int(total))
        for first, last, who, model, n, total in rows
    ]
    return sorted(lines, key=lambda line: (line.key, line.model, line.first_day))
