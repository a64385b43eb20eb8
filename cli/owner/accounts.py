"""The owner's commands for keys, budgets and usage. They work on the ledger, whether or not an oracle is running."""

import contextlib
import csv
import datetime
import io
from collections.abc import Iterator
from dataclasses import asdict, astuple, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from .. import output
from ..options import Json, count, counted

if TYPE_CHECKING:
    from ...oracle.ledger import Database, Keys

keys = typer.Typer(help="Make keys, and set what each may ask and spend.", no_args_is_help=True)

Config = Annotated[Path, typer.Argument(metavar="oracle.toml", exists=True, dir_okay=False, show_default=False)]
Name = Annotated[str, typer.Argument(metavar="NAME", help="The key's name, such as a client's.", show_default=False)]
Models = Annotated[list[str] | None, typer.Option("--model", help="Needed if there are several. Repeatable.")]
Budget = Annotated[int | None, counted("Evaluations, for each model.")]
Per = Annotated[Literal["day", "week", "month"] | None, typer.Option(help="Renew it each day, week or month.")]
Unlimited = Annotated[bool, typer.Option("--unlimited", help="In place of --budget.")]
LedgerAt = Annotated[str | None, typer.Option("--ledger", help="In place of the one that the settings name.")]
Day = Annotated[
    datetime.datetime | None, typer.Option(formats=["%Y-%m-%d"], metavar="YYYY-MM-DD", help="A day, in UTC.")
]
_PERMISSIONS = "Any of labels, losses, outputs, tuning, weights and private, separated by commas."


@keys.command()
def create(
    config: Config,
    name: Name,
    models: Models = None,
    allow: Annotated[
        str | None, typer.Option(help=f"{_PERMISSIONS} By default labels, or private for a private model.")
    ] = None,
    budget: Budget = None,
    per: Per = None,
    unlimited: Unlimited = False,
    ledger: LedgerAt = None,
    as_json: Json = False,
) -> None:
    """Make a key and print its secret, which is not stored and cannot be shown again."""
    from ...oracle.ledger.keys import DEFAULT_PERMISSIONS
    from ...oracle.settings import read_settings

    _require_one(budget, unlimited)
    private = read_settings(config, {"ledger": ledger}).private
    with _opened(config, ledger, create=not private) as (store, served):
        chosen = _chosen(models, served, served)
        usual = [kind for model in chosen for kind in (["private"] if model in private else DEFAULT_PERMISSIONS)]
        _secret(name, store.create(name, chosen, usual if allow is None else _split(allow), budget, per), as_json)
    if allow is None and set(chosen) - private.keys():
        output.say("it may ask only for labels; `zoracle keys allow` grants more, and `zoracle check` shows the risks")
    if private.keys() & chosen:
        output.say("it can spend no privacy until `zoracle data-sets share` gives it a share")


@keys.command("list")
def show(config: Config, ledger: LedgerAt = None, as_json: Json = False) -> None:
    """Show each key's permissions, spending and budget."""
    with _opened(config, ledger) as (store, _):
        _accounts(store, None, as_json)


@keys.command()
def rotate(
    config: Config,
    name: Name,
    overlap: Annotated[int, typer.Option(min=0, max=10**8, help="Seconds for which the old secret still works.")] = 0,
    ledger: LedgerAt = None,
    as_json: Json = False,
) -> None:
    """Print a new secret for a key, which keeps its permissions, budgets and usage. A revoked key is refused."""
    with _opened(config, ledger) as (store, _):
        _secret(name, store.rotate(name, overlap), as_json)


@keys.command()
def revoke(config: Config, name: Name, ledger: LedgerAt = None, as_json: Json = False) -> None:
    """Refuse a key from its next call on, for good. Its usage stays."""
    with _opened(config, ledger) as (store, _):
        store.revoke(name)
        _accounts(store, name, as_json)


@keys.command()
def allow(
    config: Config,
    name: Name,
    permissions: Annotated[str, typer.Argument(help=f"{_PERMISSIONS} Or 'none'.", show_default=False)],
    models: Models = None,
    ledger: LedgerAt = None,
    as_json: Json = False,
) -> None:
    """Replace what a key may ask of a model. On a model that is new to it, grant it a budget too."""
    with _changing(config, ledger, name, models, as_json) as (store, chosen):
        for model in chosen:
            store.allow(name, model, [] if permissions == "none" else _split(permissions))


@keys.command()
def grant(
    config: Config,
    name: Name,
    budget: Budget = None,
    per: Per = None,
    unlimited: Unlimited = False,
    models: Models = None,
    ledger: LedgerAt = None,
    as_json: Json = False,
) -> None:
    """Replace what a key has left by a new budget."""
    _require_one(budget, unlimited)
    with _changing(config, ledger, name, models, as_json) as (store, chosen):
        for model in chosen:
            store.grant(name, model, budget, per)


@keys.command("top-up")
def top_up(
    config: Config,
    name: Name,
    evaluations: Annotated[int, typer.Argument(parser=count, metavar="EVALUATIONS", show_default=False)],
    models: Models = None,
    ledger: LedgerAt = None,
    as_json: Json = False,
) -> None:
    """Add to what a key has left. On a budget that renews, this lasts to the end of the period."""
    with _changing(config, ledger, name, models, as_json) as (store, chosen):
        for model in chosen:
            store.top_up(name, model, evaluations)


def usage(
    config: Config,
    since: Day = None,
    until: Day = None,
    name: Annotated[str | None, typer.Option(help="Only the key of this name.")] = None,
    daily: Annotated[bool, typer.Option("--daily", help="A line for each day.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    ledger: LedgerAt = None,
    as_json: Json = False,
) -> None:
    """Add up what each key was charged for each model, with both --since and --until included."""
    from ...oracle import ledger as records

    if as_csv and as_json:
        raise typer.BadParameter("give --csv or --json, not both")
    with _opened(config, ledger, needs_keys=False) as (store, _):
        if name is not None:
            store.accounts(name)  # a mistyped name is an error, and not a bill for nothing
        lines = records.usage(store.database, since and since.date(), until and until.date(), name=name, daily=daily)
    rows = [[field.name for field in fields(records.Usage)], *map(astuple, lines)]
    if as_csv:
        from ...core.cells import inert

        csv.writer(text := io.StringIO()).writerows([*map(inert, row)] for row in rows)
        output.write(text.getvalue().encode())
    else:
        total = sum(line.evaluations for line in lines)
        output.result({"usage": [*map(asdict, lines)], "evaluations": total}, as_json, output.columns(rows))


def prune(
    config: Config,
    until: Annotated[
        datetime.datetime,
        typer.Option(formats=["%Y-%m-%d"], metavar="YYYY-MM-DD", help="The last day to delete, in UTC."),
    ],
    ledger: LedgerAt = None,
    as_json: Json = False,
) -> None:
    """Delete charges that have been billed, without holding up an oracle. Budgets stay as they are."""
    from ...oracle import ledger as records

    with _opened(config, ledger, needs_keys=False) as (store, _):
        deleted = records.prune(store.database, until.date())
    output.result({"deleted": deleted}, as_json, f"deleted {deleted:,} charges")


@contextlib.contextmanager
def _opened(
    config: Path, ledger: str | None, *, create: bool = False, needs_keys: bool = True
) -> Iterator[tuple["Keys", list[str]]]:
    """The keys, and the names of the models that are served."""
    from ...oracle.ledger import Keys
    from ...oracle.settings import read_settings
    from ...protos.errors import InvalidArgument

    settings = read_settings(config, {"ledger": ledger})
    if needs_keys and not settings.keys:
        raise InvalidArgument(f"an oracle on {config} would ask for no key; serve an oracle.toml with keys = true")
    if settings.ledger is None:
        raise InvalidArgument(
            f"{config} names no ledger; give the oracle.toml, or the --ledger that it was served with"
        )
    with opened_ledger(settings.ledger, "`serve`, `keys create` or `data-sets create`", create) as database:
        yield Keys(database), settings.names


@contextlib.contextmanager
def opened_ledger(ledger: str, maker: str, create: bool = False) -> Iterator["Database"]:
    from ...oracle.ledger import Database
    from ...protos.errors import InvalidArgument

    with Database(ledger, create=create) as database:
        if not database.exists:
            raise InvalidArgument(f"there is no ledger at {database.name}; {maker} makes one")
        yield database


@contextlib.contextmanager
def _changing(
    config: Path, ledger: str | None, name: str, models: list[str] | None, as_json: bool
) -> Iterator[tuple["Keys", list[str]]]:
    """The keys and the models to change this one on. Afterwards, prints how it stands."""
    with _opened(config, ledger) as (store, served):
        own = [account.model for account in store.accounts(name)]
        yield store, _chosen(models, own, [*dict.fromkeys([*served, *own])])
        _accounts(store, name, as_json)


def _chosen(asked: list[str] | None, usual: list[str], known: list[str]) -> list[str]:
    from ...protos.errors import UnknownModel

    if not asked and len(usual) > 1:
        raise UnknownModel(f"choose with --model among {', '.join(usual)}")
    if unknown := [model for model in asked or () if model not in known]:
        raise UnknownModel(f"there is no model {unknown[0]!r}; there are {', '.join(known)}")
    return [*dict.fromkeys(asked or usual)]


def _require_one(budget: int | None, unlimited: bool) -> None:
    if (budget is not None) == unlimited:
        raise typer.BadParameter("give either --budget N or --unlimited")


def _split(listed: str) -> list[str]:
    return [word.strip() for word in listed.split(",")]


def _secret(name: str, secret: str, as_json: bool) -> None:
    output.result({"name": name, "key": secret}, as_json, secret)
    output.say(f"this is the key for {name}; it is not stored, and cannot be shown again")


def _accounts(store: "Keys", name: str | None, as_json: bool) -> None:
    accounts, header = store.accounts(name), ["key", "model", "permissions", "spent", "remaining", "renews"]
    rows = [
        [
            *(a.key, a.model, (",".join(a.permissions) or "none") if a.active else "revoked", a.spent),
            "no limit" if a.remaining is None else a.remaining,
            f"to {a.budget:,} each {a.period}, next at {a.renews}" if a.period else "-",
        ]
        for a in accounts
    ]
    output.result({"keys": [*map(asdict, accounts)]}, as_json, output.columns([header, *rows]))
