"""Finding a whole block of a dense layer's gradient from one of its rows and one of its columns.

For one row of data, the gradient of a dense layer that is applied once is an outer product: G = δ·aᵀ. So
G[i, j] = G[i, q]·G[p, j] / G[p, q] for any pivot (p, q) where it is not zero, and m + n − 1 probes give all m·n slopes.
This needs the differences of each row of data apart, which cost no more than their mean.
"""

from dataclasses import dataclass

import numpy as np
import torch

_TRIAL_SIDES = 4, 12  # along the shorter side of a matrix, and along the longer
_ROUNDING = 1e-3  # of the largest slope in a line
_MEMORY = 0.9


@dataclass(frozen=True)
class Cross:
    """A block of a matrix that has `width` columns. The first of its `rows` and of its `columns` meet at the pivot."""

    rows: torch.Tensor
    columns: torch.Tensor
    width: int

    @staticmethod
    def draw(liveness: tuple[torch.Tensor, torch.Tensor], probes: int, random: np.random.Generator) -> "Cross":
        """About the largest block that so many probes span. Units that are seldom zero are likely to be its pivot."""
        height, width = map(len, liveness)
        tall = min(height, max((probes + 1) // 2, probes + 1 - width))
        lines = []
        for live, count in zip(liveness, (tall, probes + 1 - tall), strict=True):
            chosen = random.choice(len(live), count, replace=False)
            odds = live.double().numpy()[chosen] ** 4 + 1e-9
            lines.append(torch.from_numpy(np.roll(chosen, -random.choice(count, p=odds / odds.sum()))))
        return Cross(lines[0], lines[1], width)

    @property
    def indices(self) -> torch.Tensor:
        """Down the pivot's column, and then along the rest of its row."""
        return torch.cat([self.rows * self.width + self.columns[0], self.rows[0] * self.width + self.columns[1:]])

    def block(self, slopes: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """The weighted sum of the data rows' gradients, [rows, columns], from [probes, data rows] slopes."""
        down, along = self._lines(slopes)
        # A pivot that is small beside both of its lines is mostly error, and must not blow the block up.
        least = torch.minimum(down.square().mean(0), along.square().mean(0)).sqrt() / 4
        factors = (weights * down[0].sign() / down[0].abs().maximum(least)).nan_to_num(0, 0, 0)
        return (down * factors) @ along.T

    def note(self, liveness: tuple[torch.Tensor, torch.Tensor], slopes: torch.Tensor) -> None:
        """Update how often each unit is not zero. A line that is all zero tells nothing of its units."""
        for live, units, line in zip(liveness, (self.rows, self.columns), self._lines(slopes), strict=True):
            if (telling := line[:, line.any(0)].abs()).numel():
                live[units] = live[units].lerp((telling > _ROUNDING * telling.amax(0)).float().mean(1), 1 - _MEMORY)

    def _lines(self, slopes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        down, rest = slopes.double().tensor_split([len(self.rows)])
        return down, torch.cat([down[:1], rest])


def worth_testing(shape: torch.Size) -> bool:
    return len(shape) == 2 and min(shape) > 1 and shape.numel() >= 2 * sum(shape)


def trial_block(shape: torch.Size, random: np.random.Generator) -> torch.Tensor:
    """The flat indices of a small block, in its own shape."""
    counts = _TRIAL_SIDES if shape[0] <= shape[1] else _TRIAL_SIDES[::-1]
    rows, columns = (random.choice(n, min(n, count), replace=False) for n, count in zip(shape, counts, strict=True))
    return torch.from_numpy(rows[:, None] * shape[1] + columns)


def are_outer_products(blocks: torch.Tensor) -> bool:
    """Whether [height, width, data rows] slopes have rank 1 for most of the rows of data that could show otherwise."""
    blocks = blocks.double().permute(2, 0, 1)
    moved = blocks != 0
    telling = blocks[(moved.any(1).sum(1) > 1) & (moved.any(2).sum(1) > 1) & blocks.isfinite().all((1, 2))]
    if not len(telling):
        return False
    values = torch.linalg.svdvals(telling)
    return bool((values[:, 1] / values[:, 0]).quantile(0.5) < 0.02)
