"""Loading all that the settings name."""

from ...protos.errors import BadModel
from ..model import Model, load
from ..private.catalog import load_private
from ..private.ensemble import Ensemble
from ..settings import OracleSettings


def load_all(settings: OracleSettings) -> tuple[dict[str, Model], dict[str, Ensemble], list[str]]:
    """The models and private models that load, and every problem with the others or with serving them."""
    models, problems = {}, []
    if settings.keys and settings.ledger is None:
        problems.append("keys are kept in a ledger; set ledger, or serve from an oracle.toml")
    if settings.replicas > 1 and settings.ledger is None and settings.budget is not None:
        problems.append("replicas can share a budget only through a ledger; set ledger")
    for name, wanted in settings.models.items():
        where = f"{name}: " if len(settings.models) > 1 else ""
        if wanted.key_plugins and not settings.keys:
            problems.append(f"{where}key_plugins needs keys = true")
        try:
            models[name] = load(name, wanted)
        except BadModel as error:
            problems += [where + problem for problem in error.problems]
    private, more = load_private(settings, models)
    for about in [*(one.description for one in models.values()), *(one.description.model for one in private.values())]:
        if (size := about.limits.request_bytes) > settings.queue_bytes:
            more.append(f"{about.name}: limits.request_bytes is {size:,}, more than queue_bytes; change either")
    return models, private, problems + more
