"""Loading all that the settings name."""

from ...protos.errors import BadModel
from ..model import Model, load
from ..settings import OracleSettings


def load_models(settings: OracleSettings) -> tuple[dict[str, Model], list[str]]:
    """The models that load, and every problem with the others and with how they would be served."""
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
            continue
        if (size := models[name].description.limits.request_bytes) > settings.queue_bytes:
            problems.append(f"{where}limits.request_bytes is {size:,}, more than queue_bytes; lower it, or raise that")
    return models, problems
