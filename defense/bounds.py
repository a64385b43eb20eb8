"""From votes to a radius (Cohen et al. 2019), and when it is sound to look at the votes before all are drawn."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import ROUND_DOWN, Context

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import special

from ..core.noise import MOST_DRAWS
from ..core.smoothable import require_level
from ..protos.errors import InvalidArgument

# The chance, at each look, of giving up on a radius that the row has. It costs certificates, and never soundness.
_DESPAIR = 1e-3


def lower_bound(votes: torch.Tensor, draws: torch.Tensor, alpha: ArrayLike) -> torch.Tensor:
    """Clopper-Pearson: the chance of a vote is at least this, but for a share `alpha` of all trials."""
    k, n = votes.double().numpy(), draws.double().numpy()
    return torch.from_numpy(np.where(k > 0, special.betaincinv(k.clip(1), n - k + 1, alpha), 0.0))


def radius_of(bound: torch.Tensor, sigma: float) -> torch.Tensor:
    """σ·Φ⁻¹(p): above 0 only if the class is sure to lead."""
    radius: torch.Tensor = sigma * torch.special.ndtri(bound)
    return radius


def draws_needed(radius: float, sigma: float, alpha: float) -> float:
    """The fewest that certify `radius` when all agree, as their bound is then alpha^(1/n)."""
    log_chance = float(special.log_ndtr(radius / sigma))
    needed = math.log(alpha) / log_chance if log_chance else math.inf
    return math.floor(needed) + 1 if needed < math.inf else needed


@dataclass(frozen=True)
class Look:
    draws: int
    alpha: float


@dataclass(frozen=True)
class Schedule:
    """When votes are counted. The looks' levels add up to α, so their bounds all hold together at that level.

    A row may then stop at any look and for any reason. It does once each of the `radii` is certified or out of reach.
    """

    sigma: float
    radii: tuple[float, ...]
    looks: tuple[Look, ...]

    def settled(
        self, votes: torch.Tensor, look: Look, in_units: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        """`in_units` takes these rows' radii from the model's input to the data."""
        draws, radii = torch.tensor(look.draws), torch.tensor(self.radii, dtype=torch.float64)[:, None]
        least = radius_of(lower_bound(votes, draws, look.alpha), self.sigma)
        most = radius_of(1 - lower_bound(draws - votes, draws, _DESPAIR), self.sigma)
        # A class that leads is certified at 0, whatever rounding takes from its radius.
        least, most = (each.where(radii == 0, in_units(each)) for each in (least, most))
        return ((least > radii) | (most <= radii)).all(0)


def schedule(
    sigma: float, n: int, alpha: float, radius: float | Sequence[float] | None, sequential: bool, stretch: float = 1.0
) -> Schedule:
    """Without a `radius`, the radii are those of 0, σ, 2σ and 3σ that `n` draws can certify.

    Radii are in the data's units, in which σ is `stretch` times smaller.
    """
    require_level(alpha)
    # A sequential run keeps half of α for its last look, which therefore loses little against a fixed one.
    last = alpha / 2 if sequential else alpha
    if radius is None:
        radius = [k * sigma for k in range(4) if k == 0 or draws_needed(k * sigma, sigma, last) <= n]
        if stretch > 1:
            radius = [float(Context(2, ROUND_DOWN).create_decimal(f"{each / stretch:.6g}")) for each in radius]
    radii = tuple(sorted({*map(float, np.ravel(radius))}))
    if not radii or not all(0 <= each < math.inf for each in radii):
        raise InvalidArgument(f"radius is {radius}; give one or more numbers of 0 or more")
    if (needed := draws_needed(radii[-1], sigma / stretch, last)) > n:
        cure = f"n = {needed:,} would, if every vote agreed" if needed <= MOST_DRAWS // 2 else "no n would"
        why = f", as converting the rows for the model stretches distances {stretch:.3g} times" * (stretch > 1)
        raise InvalidArgument(
            f"n = {n:,} cannot certify radius {radii[-1]:g} at sigma {sigma:g} and alpha {alpha:g}{why}; {cure}"
            + (", or raise sigma" if radii[-1] else "")
        )
    return Schedule(sigma, radii, _looks(sigma / stretch, n, alpha, radii) if sequential else (Look(n, alpha),))


def _looks(sigma: float, n: int, alpha: float, radii: Sequence[float]) -> tuple[Look, ...]:
    """They double, from the first that could certify the least radius above 0."""
    first = next((radius for radius in radii if radius), 0.0)
    for count in range(1, 64):
        level = alpha / 2 / count
        draws = [int(needed) for k in range(64) if (needed := draws_needed(first, sigma, level) * 2**k) <= 0.75 * n]
        if len(draws) <= count:
            break
    return (*(Look(each, level) for each in draws), Look(n, alpha / 2 if draws else alpha))
