"""A model and its data, split three ways."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...client import DataOptions, RemoteModel
from ...client.data import Data, Rows, labelled_rows
from ...client.data.views import Subset, require_same_meaning
from ...protos.errors import EmptyBatch

_SHARE, _MOST_ROWS, _FEWEST_ROWS = 0.2, 1000, 20


@dataclass(frozen=True)
class Task:
    """Methods learn from `train`. Rivals' settings are chosen on `validation`, and all are scored on `test`.

    If there is a `stand_in` for the model, such as a simulation, the trials of those settings run on it.
    """

    name: str
    about: str
    model: RemoteModel
    train: Rows
    validation: Rows
    test: Rows
    budgets: Sequence[int]
    loss: str
    stand_in: RemoteModel | None = None

    @property
    def fingerprint(self) -> str:
        about, data = self.model.description, (self.train, self.validation, self.test)
        return "/".join([about.revision, self.model.plugin_digest, self.loss, *(rows.fingerprint for rows in data)])


def own_task(
    model: RemoteModel,
    data: Data,
    budgets: Sequence[int],
    *,
    test: Data | None = None,
    loss: str = "",
    options: DataOptions | None = None,
    name: str = "",
) -> Task:
    """A fifth of `data`, at most 1,000 rows, is kept back for validation; and as many again unless `test` is given."""
    about, rows = model.description, labelled_rows(data, model.description, options)
    if len(rows) < _FEWEST_ROWS:
        raise EmptyBatch(f"there are {len(rows)} rows; it takes {_FEWEST_ROWS} to train, validate and test")
    order, count = np.random.default_rng(0).permutation(len(rows)), min(_MOST_ROWS, round(_SHARE * len(rows)))
    scored = Subset(rows, order[count : 2 * count]) if test is None else labelled_rows(test, about, options)
    require_same_meaning([rows, scored])
    train, validation = Subset(rows, order[count * (1 + (test is None)) :]), Subset(rows, order[:count])
    text = f"The model {about.name} on {rows.source}."
    return Task(name or about.name, text, model, train, validation, scored, budgets, loss or about.losses[0])
