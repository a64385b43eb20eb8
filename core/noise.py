"""Gaussian noise for randomised smoothing, addressed by seed and draw, and Cohen's PREDICT on its votes.

A row of n values has h = ⌈n/2⌉ words a draw: draw d takes outputs d·h to (d+1)·h − 1 of SplitMix64 started at the row's
seed. With a word's low and high halves as signed integers a and b, r = √(−2 ln(|a + ½| / 2³¹)) and θ = πb / 2³¹. Word j
gives r·cos θ to value j, and r·sin θ to value h + j.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from .devices import to_device
from .losses import NO_LABEL
from .signs import as_keys, splitmix

MOST_DRAWS = 1 << 32


@dataclass(frozen=True)
class Noise:
    """Draws `first_draw` to `first_draw + draws` of N(0, σ²) on one input, for each row from its own int64 seed."""

    input: str
    sigma: float
    seeds: torch.Tensor
    draws: int = 1
    first_draw: int = 0

    @staticmethod
    def of(input: str, sigma: float, seeds: Sequence[int], draws: int = 1, first_draw: int = 0) -> "Noise":
        """From seeds of 0 to 2**64 − 1."""
        return Noise(input, sigma, as_keys(seeds), draws, first_draw)

    def added(self, x: torch.Tensor) -> torch.Tensor:
        """[draws, rows, *row]: the rows with their noise, on their device."""
        size = x[0].numel()
        half = (size + 1) // 2
        words = splitmix(to_device(self.seeds, x.device), self.first_draw * half, self.draws * half)
        a, b = words.view(torch.int32).view(len(x), self.draws, half, 2).unbind(-1)
        radius = a.float().add_(0.5).abs_().mul_(2.0**-31).log_().mul_(-2 * self.sigma**2).sqrt_()
        angle = b.float().mul_(math.pi * 2.0**-31)
        noise = torch.cat([angle.cos().mul_(radius), angle.sin_().mul_(radius)], 2)[..., :size]
        return (x + noise.transpose(0, 1).reshape(self.draws, *x.shape)).to(x.dtype)

    def part(self, rows: slice, draws: slice = slice(None)) -> "Noise":
        start, stop, _ = draws.indices(self.draws)
        return replace(self, seeds=self.seeds[rows], draws=stop - start, first_draw=self.first_draw + start)

    def tiles(self, inputs: Mapping[str, torch.Tensor], most: int) -> Iterator["Tile"]:
        """All draws of all rows, as plain batches of about one size and of at most `most` rows."""
        draws = math.ceil(self.draws / math.ceil(self.draws / most))
        for first_row in range(0, len(self.seeds), most // draws):
            rows = slice(first_row, first_row + most // draws)
            for first in range(0, self.draws, draws):
                part = self.part(rows, slice(first, first + draws))
                batch = {
                    name: part.added(x[rows]) if name == self.input else x[rows].expand(part.draws, *x[rows].shape)
                    for name, x in inputs.items()
                }
                yield Tile({name: x.flatten(0, 1) for name, x in batch.items()}, first_row, first, part.draws)


@dataclass(frozen=True)
class Tile:
    """`inputs` hold [draws × rows] rows, draw by draw. `first_draw` counts from the noise's own first."""

    inputs: dict[str, torch.Tensor]
    first_row: int
    first_draw: int
    draws: int


def tally(votes: torch.Tensor, classes: int) -> torch.Tensor:
    """From labels [draws, rows] to counts [rows, classes + 1]. The last column counts the draws that gave no label."""
    columns = votes.T.long().where(votes.T != NO_LABEL, classes)
    return columns.new_zeros(len(columns), classes + 1).scatter_add_(1, columns, torch.ones_like(columns))


def predicted(counts: torch.Tensor, alpha: float) -> torch.Tensor:
    """PREDICT (Cohen et al. 2019): the leading class, if a two-sided binomial test tells it from the runner-up."""
    from scipy.special import bdtr

    top = counts.topk(2)
    first, second = top.values.numpy().T
    sure = torch.from_numpy(2 * bdtr(second, first + second, 0.5) <= alpha)
    return top.indices[:, 0].where(sure & (top.indices[:, 0] < counts.shape[1] - 1), NO_LABEL)


def fewest_to_predict(alpha: float) -> int:
    """With fewer draws, even a unanimous vote abstains."""
    return math.ceil(1 - math.log2(alpha))
