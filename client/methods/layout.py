"""How the default spends a budget: on how many steps, on how many rows and probes in each, and on which rows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from ..estimating.calibration import Calibration
from ..estimating.shares import root_counts
from ..training import Setting

_FEWEST_ROWS, _FEWEST_FOR_STATISTICS, _MOST_ROWS = 4, 32, 256
_CROSS_WORTH = 3  # times the probes of another tensor of its size
# Directions beat coordinates that a whole run would visit only a few times each. On a large model they run slower.
_FEW_VISITS, _LARGEST_FOR_DIRECTIONS = 10, 20_000
_EVEN_SHARE = 0.1  # of the odds of a row, so that no weight is large


@dataclass(frozen=True)
class Layout:
    """A step looks at `pool` rows, and probes `rows` of them on so many `sides`.

    The tensors in `counts` get so many coordinates each, and all others share the `directions`. It would take `whole`
    probes to tell all of a gradient.
    """

    pool: int
    rows: int
    counts: dict[str, int]
    directions: int
    sides: int
    whole: int

    @property
    def cost(self) -> int:
        queries = bool(self.counts) + bool(self.directions)
        passes = self.sides * (sum(self.counts.values()) + self.directions) + queries
        return self.rows * passes + (self.pool if self.pool > self.rows else 0)


def layout(
    setting: Setting,
    budget: int,
    sizes: Mapping[str, int],
    crosses: Mapping[str, int],
    noisy: bool,
    pool: int,
    rows: int | None,
    probes: int | None,
) -> Layout:
    """`crosses` has the probes that span each dense layer. More probes beat more rows, until they tell all."""
    most, sides = {**sizes, **crosses}, 1 + noisy
    steps = min(math.sqrt(budget) / 2, 1000 * (budget / 4e6) ** 0.25)
    allowance, unprobed = budget / steps, 1 + (pool if pool > 1 else 0)
    fewest = _FEWEST_ROWS if setting.model.description.independent_rows else _FEWEST_FOR_STATISTICS
    filling = allowance / (sides * (probes or sum(most.values())) + unprobed)
    rows = min(rows or min(_MOST_ROWS, round(max(fewest, filling, math.sqrt(allowance) / 15))), setting.rows)
    worth = {name: size * (_CROSS_WORTH**2 if name in crosses else 1) for name, size in sizes.items()}
    counts = root_counts(worth, probes or round((allowance / rows - unprobed) / sides), most)

    others = [name for name in sizes if name not in crosses]
    size, count = sum(sizes[name] for name in others), sum(counts[name] for name in others)
    # A direction also moves the loss √size times as far as a coordinate does, so it stands clear of noise sooner.
    seldom = count * steps < _FEW_VISITS * size and size <= _LARGEST_FOR_DIRECTIONS
    directions = count if count < size and (noisy or seldom) else 0
    counts = {name: counts[name] for name in counts if name in crosses or not directions}
    return Layout(min(pool * rows, setting.rows), rows, counts, directions, sides, sum(most.values()))


def step_size(found: Calibration | None, budget: int, layout: Layout) -> float:
    """Adam's, as a share of each tensor's scale. The powers were fitted on small networks and on ResNet-20.

    It grows with the room that the loss leaves, which is far more for an untrained model; and where there are few
    steps or few whole gradients to be had.
    """
    rate = min(0.2, 0.05 * max(math.sqrt(found.reach), found.reach**2 / 3)) if found else 0.03
    steps, scarcity = max(50, budget / layout.cost), 100 * layout.whole / budget
    return float(rate * (200 / steps) ** 0.25 * min(3, max(1, scarcity**0.3)))


def rows_by_loss(losses: torch.Tensor, count: int, start: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Rows drawn with odds that grow as the root of their loss, and the weights that keep a sum over them unbiased.

    The draws are evenly spaced along the odds from a uniform `start` in 0..1, which varies less than independent ones.
    """
    roots, order = (losses.double().clamp(min=0) + 1e-30).sqrt().sort(stable=True)
    odds = (1 - _EVEN_SHARE) * roots / roots.sum() + _EVEN_SHARE / len(roots)
    marks = (torch.arange(count, dtype=torch.float64) + start) / count
    places = torch.searchsorted(odds.cumsum(0), marks).clamp(max=len(odds) - 1)
    return order[places], 1 / (count * len(odds) * odds[places])
