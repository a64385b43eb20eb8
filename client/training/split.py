"""Which rows are held out, and which make each step's batch."""

import functools

import numpy as np
import torch

from ...core.description import Description
from ...core.signs import derive_seed
from ...protos.errors import EmptyBatch, InvalidArgument
from ..data import Batch, Rows, batches
from ..data.batching import Placed
from ..data.views import require_same_meaning

FEWEST_ROWS = 10
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.2, 1000


class Split:
    def __init__(self, rows: Rows, held_out: Rows | int | None, budget: int | None, seed: int) -> None:
        """`held_out` is other data, or how many of these rows; by default a fifth, if the budget allows that."""
        self._rows, self._seed = rows, seed
        self._order = functools.lru_cache(2)(self._shuffled)
        if isinstance(held_out, Rows):
            require_same_meaning([rows, held_out])
            self.held_rows, self.held, self.training = held_out, torch.arange(len(held_out)), torch.arange(len(rows))
            return
        if len(rows) < FEWEST_ROWS:
            raise EmptyBatch(f"there are {len(rows)} rows; it takes {FEWEST_ROWS} to train on some and hold some out")
        affordable = _MOST_HELD_OUT if budget is None else max(FEWEST_ROWS, budget // 100)
        count = min(round(_HELD_OUT_SHARE * len(rows)), _MOST_HELD_OUT, affordable) if held_out is None else held_out
        if not 2 <= count < len(rows):
            raise InvalidArgument(f"held_out is {count}; it must lie from 2 to {len(rows) - 1}")
        order = _permutation(len(rows), seed, "held out")
        self.held_rows, self.held, self.training = rows, order[:count].sort().values, order[count:]

    @property
    def fingerprint(self) -> str:
        return f"{self._rows.fingerprint}/{self.held_rows.fingerprint}"

    def batch(self, step: int, rows: int) -> Batch:
        """Each epoch is shuffled afresh, and a batch may run from one into the next."""
        rows = min(rows, len(self.training))
        epoch, start = divmod(step * rows, len(self.training))
        chosen = self._order(epoch)[start : start + rows]
        if len(chosen) < rows:
            chosen = torch.cat([chosen, self._order(epoch + 1)[: rows - len(chosen)]])
        return self._rows.take(chosen, derive_seed(self._seed, f"transforms {step}"))

    def held_batches(self, model: Description) -> Placed:
        """The same at every check, so that a change in the score is the learner's."""
        return batches(self.held_rows, self.held, model, self._seed)

    def _shuffled(self, epoch: int) -> torch.Tensor:
        return self.training[_permutation(len(self.training), self._seed, f"epoch {epoch}")]


def _permutation(count: int, seed: int, label: str) -> torch.Tensor:
    return torch.from_numpy(np.random.default_rng(derive_seed(seed, label)).permutation(count))
