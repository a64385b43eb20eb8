"""How the default spends a budget: on how many steps, on how many rows and probes in each, and on which rows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from ..shares import root_counts
from ..training import Setting

_FEWEST_ROWS, _FEWEST_FOR_STATISTICS, _MOST_ROWS = 4, 32, 256
_EVEN_SHARE = 0.1  # of the odds of a row, so that no weight is large


@dataclass(frozen=True)
class Layout:
    """A step looks at `pool` rows, and probes `rows` of them on so many `sides`, with `counts` probes by tensor."""

    pool: int
    rows: int
    counts: dict[str, int]
    sides: int

    @property
    def probes(self) -> int:
        return sum(self.counts.values())

    @property
    def cost(self) -> int:
        return self.rows * (self.sides * self.probes + 1) + (self.pool if self.pool > self.rows else 0)


def layout(
    setting: Setting,
    budget: int,
    sizes: Mapping[str, int],
    most: Mapping[str, int],
    pool: int,
    sides: int,
    rows: int | None,
    probes: int | None,
) -> Layout:
    """`most` is the probes that tell all of each tensor's gradient. Until then, more probes beat more rows."""
    allowance = budget / min(math.sqrt(budget) / 2, 1000 * (budget / 4e6) ** 0.25)
    unprobed = 1 + (pool if pool > 1 else 0)
    fewest = _FEWEST_ROWS if setting.model.description.independent_rows else _FEWEST_FOR_STATISTICS
    filling = allowance / (sides * (probes or sum(most.values())) + unprobed)
    rows = min(rows or min(_MOST_ROWS, round(max(fewest, filling, math.sqrt(allowance) / 15))), setting.rows)
    counts = root_counts(sizes, probes or round((allowance / rows - unprobed) / sides), most)
    return Layout(min(pool * rows, setting.rows), rows, counts, sides)


def rows_by_loss(losses: torch.Tensor, count: int, random: np.random.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    """Rows drawn with odds that grow as the root of their loss, and the weights that keep a sum over them unbiased.

    The draws are evenly spaced along the odds, which varies less than independent ones.
    """
    roots, order = (losses.double().clamp(min=0) + 1e-30).sqrt().sort(stable=True)
    odds = (1 - _EVEN_SHARE) * roots / roots.sum() + _EVEN_SHARE / len(roots)
    marks = (torch.arange(count, dtype=torch.float64) + random.random()) / count
    places = torch.searchsorted(odds.cumsum(0), marks).clamp(max=len(odds) - 1)
    return order[places], 1 / (count * len(odds) * odds[places])
