"""What would be served, by which path, and every problem, without listening."""

from dataclasses import dataclass, field
from typing import Any

from ...core.description import Description
from ...core.permissions import offered
from ...core.storage import PathLike
from ...protos.errors import BadModel, LedgerDown
from ..ledger import Account, Database, Keys
from ..model import Model
from ..private.catalog import PrivateReport, private_report
from ..settings import OracleSettings, read_settings
from .catalog import load_all
from .network import network_problems

_EXPOSES = {
    "labels": "a caller can train an imitation, and map the decision boundary: that of a linear model exactly",
    "losses": "a caller can work out the labels, outputs and gradients for its own inputs, and from them solve for the "
    "weights of a linear model, at about one evaluation a weight, or of a small network",
    "outputs": "a caller learns all that losses would tell, weights included, in fewer evaluations",
    "tuning": "a caller also sees the names and shapes of the tunable tensors, and can solve for their values and "
    "those of frozen neighbours, even in a deep network",
    "weights": "a caller can read the values of the tunable tensors, for free",
}


@dataclass(frozen=True)
class ModelReport:
    """`exposes` says what callers can learn from each permission that the model offers."""

    description: Description
    output_kind: str
    precision: str
    notes: tuple[str, ...]
    exposes: tuple[str, ...]


@dataclass(frozen=True)
class Report:
    """`notes` say who can call, and where they are counted."""

    models: list[ModelReport] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    private: list[PrivateReport] = field(default_factory=list)


def check(source: PathLike, **options: Any) -> Report:
    """Load everything that `serve` would, with the same arguments. Nothing is written."""
    try:
        settings = read_settings(source, options)
    except BadModel as error:
        return Report(problems=list(error.problems))
    models, ensembles, problems = load_all(settings)
    notes, private = _hosting_notes(settings), []
    try:
        with Database(settings.ledger, create=False) as database:
            notes.insert(0, f"the ledger is in {database.name}" + ("" if database.durable else ", and is lost on exit"))
            notes += _key_notes(Keys(database).accounts() if database.exists else [], settings)
            private = [private_report(ensemble, database) for ensemble in ensembles.values()]
    except BadModel as error:
        problems += error.problems
    except LedgerDown as error:
        problems.append(str(error))
    return Report([*map(model_report, models.values())], [*network_problems(settings), *problems], notes, private)


def model_report(model: Model) -> ModelReport:
    description, notes = model.description, list(model.notes)
    if not description.repeatable:
        notes.append("its answers are random, which swamps small differences; export it without dropout or noise")
    elif not description.independent_rows:
        notes.append("a row's answer depends on the rest of its batch, so batches are never split or stacked")
    for key, mount in model.mounts.items():
        if mount.version != model.prepared.version:
            notes.append(f"with the plugins mounted for {key or 'all keys'}, it is version {mount.version}")
    exposes = [f"{permission}: {_EXPOSES[permission]}" for permission in offered(description)]
    narrow = str(model.chooser.narrow).removeprefix("torch.")
    return ModelReport(description, model.prepared.head.declared, narrow, tuple(notes), tuple(exposes))


def _hosting_notes(settings: OracleSettings) -> list[str]:
    tls = "without TLS" if not settings.tls else "with mutual TLS" if settings.tls.client_ca else "with TLS"
    callers = "callers need a key" if settings.keys else "whoever can reach it has every permission"
    trusted = [f"a proxy is trusted to provide {what}" for what in settings.proxy_provides]
    return [f"it listens on {settings.listen}, {tls}, and {callers}", *trusted]


def _key_notes(accounts: list[Account], settings: OracleSettings) -> list[str]:
    active = [account for account in accounts if account.active and account.model in settings.names]
    if not settings.keys:
        return ["the ledger has keys, but none is asked for until keys = true"] if active else []
    notes = [f"key {a.key} has {', '.join(a.permissions) or 'nothing'} on {a.model}" for a in active]
    known = {(account.key, account.model) for account in active}
    mounted = [(key, name) for name, model in settings.models.items() for key in model.key_plugins]
    notes += [
        f"{name} has plugins for {key}, which is no key of it" for key, name in mounted if (key, name) not in known
    ]
    return notes if active else ["there is no key yet; make one with `zoracle keys create`", *notes]
