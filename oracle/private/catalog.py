"""Loading the private models that the settings name, and refusing any noiseless way to the same teachers."""

from collections.abc import Mapping
from dataclasses import dataclass

from ...core.manifest import MARK, sha256
from ...core.privacy import PrivateBudget, mu_within, too_few_teachers
from ...core.private_query import PrivateDescription
from ...protos.errors import BadModel, LedgerDown
from ..ledger import Database, DataSets
from ..model import Model
from ..settings import OracleSettings
from .ensemble import Ensemble, load

_TRUSTED = {
    "sharded": "the guarantee rests on the subject ids that the teachers were trained with",
    "declared": "the guarantee rests on your word that no subject reached two teachers, or anything that they share",
    "dp-sgd": "the guarantee is for each row, and rests on no subject having two",
}


@dataclass(frozen=True)
class PrivateReport:
    """`budget` is the whole data set's."""

    description: PrivateDescription
    budget: PrivateBudget
    notes: tuple[str, ...]


def load_private(settings: OracleSettings, clear: Mapping[str, Model]) -> tuple[dict[str, Ensemble], list[str]]:
    """The private models that load, and every problem with the others and with the `clear` models beside them."""
    ensembles, problems = {}, []
    for name, wanted in settings.private.items():
        try:
            with Database(settings.ledger, create=False) as database:
                ensembles[name] = load(name, wanted, DataSets(database))
            ensembles[name].marks.require_writable()
        except BadModel as error:
            problems += [f"{name}: {problem}" for problem in error.problems]
        except LedgerDown as error:
            problems.append(f"{name}: {error}")

    owners: dict[str, Ensemble] = {}
    for name, ensemble in ensembles.items():
        others = [owners.setdefault(digest, ensemble).description for digest in ensemble.manifest.sources]
        if other := next((one for one in others if one.data_set != ensemble.description.data_set), None):
            problems.append(f"{name} has teachers of {other.model.name} under another data set, and so two budgets")
    for name, model in clear.items():
        file = settings.models[name].file
        if MARK in model.prepared.model.metadata_props or (owners and sha256(file) in owners):
            problems.append(f"{file} is a private teacher; served in the clear, it would bypass the privacy budget")
    return ensembles, problems


def private_report(ensemble: Ensemble, database: Database) -> PrivateReport:
    about, budget = ensemble.description, DataSets(database).budget(ensemble.description.data_set)
    notes = [_TRUSTED[ensemble.manifest.protection], *ensemble.notes]
    if about.training_mu:
        notes.append(f"its training cost epsilon {about.training_epsilon:.3g}; its answers cost no more")
    elif not budget.remaining:
        notes.append("the data set's budget is spent, so only answers that were paid for are given again")
    elif why := too_few_teachers(about.teachers, about.model.classes, mu_within(budget.remaining), about.delta):
        notes.append(why)
    return PrivateReport(about, budget, tuple(notes))
