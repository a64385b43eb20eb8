"""How a budget is shared out among rows and steps."""

from dataclasses import dataclass

from ..core.chunks import at_once
from .recipe import Recipe

DEFAULT_BUDGET = 1_000_000
# Paid steps to aim for. Past them, a larger budget buys larger batches, and past the largest batch, more steps.
_STEPS, _FEWEST_ROWS, _MOST_ROWS = 400, 16, 256
# Free steps grow as the root of the budget, so that they never take much longer than the paid ones.
_FREE_ROWS, _FREE_STEPS, _FREE_STEPS_RANGE = 64, 1000, (250, 16_000)


@dataclass(frozen=True)
class Sizes:
    rows: int
    free_rows: int
    free_steps: int


def sizes(recipe: Recipe, budget: int, rows: int | None, free_steps: int | None, data: int, size: int) -> Sizes:
    """For `data` training rows of `size` values each. `rows` and `free_steps` are the caller's, if any."""
    fitting = max(2, at_once(size))  # so that a batch fits in memory with its activations: 27 of 3 × 224 × 224
    if free_steps is None:
        fewest, most = _FREE_STEPS_RANGE
        free_steps = min(most, max(fewest, round(_FREE_STEPS * (budget / DEFAULT_BUDGET) ** 0.5)))
    free_rows = min(_FREE_ROWS, fitting, data)
    if not recipe.cost(1):
        return Sizes(min(rows or free_rows, data), min(rows or free_rows, data), free_steps)
    affordable = budget * _MOST_ROWS // (_STEPS * recipe.cost(_MOST_ROWS)) // 8 * 8
    usual = min(max(_FEWEST_ROWS, affordable), _MOST_ROWS // recipe.draws, max(1, fitting // recipe.draws))
    return Sizes(min(rows or usual, data), free_rows, free_steps)
