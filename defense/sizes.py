"""How a budget is shared out among labels, rows and steps."""

from dataclasses import dataclass

from .recipe import Recipe

DEFAULT_BUDGET = 1_000_000
# Paid steps to aim for. Past them, a larger budget buys larger batches, and past the largest batch, more steps.
_STEPS, _FEWEST_ROWS, _MOST_ROWS = 400, 16, 256
_FREE_ROWS, _FREE_STEPS, _MOST_FREE_STEPS = 64, 1000, 16_000
_LABEL_SHARE = 0.1
# So that a batch of large images fits in memory with its activations: 28 rows of 3 × 224 × 224.
_VALUES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Sizes:
    """`labelled` rows get their labels before the free steps."""

    rows: int
    free_rows: int
    free_steps: int
    labelled: int


def sizes(recipe: Recipe, budget: int, rows: int | None, free_steps: int | None, data: int, size: int) -> Sizes:
    """For `data` training rows of `size` values each."""
    fitting = max(2, _VALUES_AT_ONCE // size)
    free_rows = min(_FREE_ROWS, max(2, fitting // 4), data)
    if free_steps is None:
        # Training that is free should not take much longer than that which is paid for.
        free_steps = min(_MOST_FREE_STEPS, max(_FREE_STEPS // 4, round(_FREE_STEPS * (budget / DEFAULT_BUDGET) ** 0.5)))
    if not recipe.cost(1):
        return Sizes(min(rows or free_rows, data), min(rows or free_rows, data), free_steps, 0)
    affordable = budget * _MOST_ROWS // (_STEPS * recipe.cost(_MOST_ROWS))
    rows = min(rows or min(max(_FEWEST_ROWS, affordable // 8 * 8), _MOST_ROWS, fitting), data)
    return Sizes(rows, free_rows, free_steps, min(data, int(_LABEL_SHARE * budget)))
