"""Budgets that renew: by the calendar, in UTC."""

import datetime
from typing import Any, Literal

import sqlalchemy as sa

Period = Literal["day", "week", "month"]


def end_of(period: str, now: int) -> int:
    """The next midnight, the next Monday's, or that of the next 1st."""
    day = datetime.datetime.fromtimestamp(now, datetime.UTC).replace(hour=0, minute=0, second=0)
    if period == "month":
        return int((day.replace(day=1) + datetime.timedelta(32)).replace(day=1).timestamp())
    return int((day + datetime.timedelta(7 - day.weekday() if period == "week" else 1)).timestamp())


def balance(account: sa.Row[Any], now: int) -> tuple[int | None, int | None]:
    """`remaining` and `renews` as of now. No timer renews a budget: whoever next writes to the account does."""
    if account.renews is not None and now >= account.renews:
        return account.budget, end_of(account.period, now)
    return account.remaining, account.renews


def moment(seconds: int) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
