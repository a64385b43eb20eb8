"""Gaussian differential privacy (Dong, Roth and Su, 2022): costs add up as μ², and μ converts to (ε, δ) exactly."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from decimal import ROUND_DOWN, Context
from fractions import Fraction

from ..protos.errors import InvalidArgument

# A cost is μ² in these units. Whole numbers add up without rounding, in every database.
COST_UNITS = 10**12
LARGEST_EPSILON = 1e5
MU_RANGE = (1e-4, 1e3)
# Votes teach most when the noise in each is about this large.
_USEFUL_SD = 0.3


@dataclass(frozen=True)
class PrivateBudget:
    """`limit`, `spent` and `remaining` are costs, as in private.proto. The properties give them as ε.

    Costs add up, and ε does not: two halves of a budget each have more than half of its ε.
    """

    delta: float
    limit: int
    spent: int
    remaining: int
    evaluations: int | None = None

    @property
    def epsilon(self) -> float:
        """The data set's whole budget."""
        return epsilon_of_cost(self.limit, self.delta)

    @property
    def epsilon_spent(self) -> float:
        """By all callers, and by every training with DP-SGD."""
        return epsilon_of_cost(self.spent, self.delta)

    @property
    def epsilon_remaining(self) -> float:
        """The largest ε that this caller can still spend in one run."""
        return epsilon_of_cost(self.remaining, self.delta)


def delta_of(mu: float, epsilon: float) -> float:
    """δ = Φ(μ/2 − ε/μ) − e^ε Φ(−μ/2 − ε/μ)."""
    from scipy.special import log_ndtr

    first, second = log_ndtr(mu / 2 - epsilon / mu), epsilon + log_ndtr(-mu / 2 - epsilon / mu)
    return -math.exp(first) * math.expm1(min(0.0, second - first))


def mu_of(epsilon: float, delta: float) -> float:
    """The largest μ that is (ε, δ)-private."""
    if not 0 <= epsilon <= LARGEST_EPSILON:
        raise InvalidArgument(f"epsilon is {epsilon}; it must lie from 0 to {LARGEST_EPSILON:,.0f}")
    if not 1e-15 <= delta <= 0.01:
        raise InvalidArgument(f"delta is {delta}; it must lie from 1e-15 to 0.01, well under 1/subjects")
    return _boundary(lambda mu: delta_of(mu, epsilon) <= delta, MU_RANGE[1])[0] if epsilon else 0.0


def epsilon_of(mu: float, delta: float) -> float:
    """The smallest ε for which μ is (ε, δ)-private."""
    if not mu or delta_of(mu, 0) <= delta:
        return 0.0
    return _boundary(lambda epsilon: delta_of(mu, epsilon) > delta, mu * mu + 20 * mu)[1]


def cost_of(mu: float) -> int:
    """What a query is charged: rounded up."""
    return math.ceil(Fraction(mu) ** 2 * COST_UNITS)


def limit_of(epsilon: float, delta: float) -> int:
    """What a budget holds: rounded down."""
    return math.floor(Fraction(mu_of(epsilon, delta)) ** 2 * COST_UNITS)


def mu_within(cost: int) -> float:
    """The μ that is charged `cost`."""
    mu = math.sqrt(cost / COST_UNITS)
    while cost_of(mu) > cost:
        mu = math.nextafter(mu, 0)
    return mu


def epsilon_of_cost(cost: int, delta: float) -> float:
    return epsilon_of(math.sqrt(cost / COST_UNITS), delta)


def suggested_teachers(mu: float) -> int:
    """More teachers need less noise, and each learns from fewer rows. This depends on no data."""
    return max(2, round(200 / mu))


def useful_rows(teachers: int, mu: float) -> int:
    """How many rows' votes `mu` buys before the noise, of sd √(2·rows)/(teachers·μ), drowns them."""
    return int((_USEFUL_SD * teachers * mu) ** 2 / 2)


def too_few_teachers(teachers: int, classes: int, mu: float, delta: float) -> str | None:
    """Why nothing could be learnt, if `mu` does not buy even one row for each class."""
    if useful_rows(teachers, mu) >= classes:
        return None
    fewest = math.ceil(math.sqrt(2 * classes) / (_USEFUL_SD * mu))
    return (
        f"{teachers:,} teacher{'s are' if teachers > 1 else ' is'} too few to teach anything at epsilon "
        f"{epsilon_of(mu, delta):.3g}: noise would drown the votes on even one row for each class. That takes "
        f"{fewest:,} teachers, and {suggested_teachers(mu):,} are suggested"
    )


def _boundary(holds: Callable[[float], bool], high: float) -> tuple[float, float]:
    """The last number for which `holds`, and the first for which it does not. Each caller takes the safe side."""
    low = 0.0
    while low < (middle := (low + high) / 2) < high:
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low, high


def rounded_down(epsilon: float) -> float:
    """To four digits, for showing what is left, so that it can be asked for. The inverse's own error is forgiven."""
    return float(Context(4, ROUND_DOWN).create_decimal(f"{epsilon:.7g}"))
