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
    first_day: datetime.date | None = None,
    last_day: datetime.date | None = None,
    *,
    key: str | None = None,
    daily: bool = False,
) -> list[Usage]:
    """A line for each key and model, or for each of their days. Days are in UTC, and both ends are included."""
    if first_day and last_day and first_day > last_day:
        raise InvalidArgument(f"the range starts on {first_day}, after it ends on {last_day}")
    day = CHARGES.c.time // sa.literal_column(str(_DAY), sa.Integer)
    sums = sa.func.min(day), sa.func.max(day), CHARGES.c.key, CHARGES.c.model, sa.func.count()
    chosen = sa.select(*sums, sa.func.sum(CHARGES.c.evaluations)).where(CHARGES.c.evaluations > 0)
    if first_day:
        chosen = chosen.where(CHARGES.c.time >= (first_day - _FIRST_DAY).days * _DAY)
    if last_day:
        chosen = chosen.where(CHARGES.c.time < ((last_day - _FIRST_DAY).days + 1) * _DAY)
    if key is not None:
        chosen = chosen.where(CHARGES.c.key == key)
    with database.transaction(patient=True) as connection:
        rows = connection.execute(chosen.group_by(CHARGES.c.key, CHARGES.c.model, *([day] if daily else []))).all()
    lines = [
        Usage(_FIRST_DAY + datetime.timedelta(first), _FIRST_DAY + datetime.timedelta(last), who, model, n, int(total))
        for first, last, who, model, n, total in rows
    ]
    return sorted(lines, key=lambda line: (line.key, line.model, line.first_day))
