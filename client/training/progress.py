"""What a run will cost, and how it is going."""

from dataclasses import dataclass

from ...protos.errors import BudgetExhausted
from .learner import Learner

_MOST_CHECKS = 20
_SCORING_SHARE = 0.05


@dataclass(frozen=True)
class Plan:
    """`evaluations` is the most that the run will spend. The first `free_steps` of its `steps` cost nothing.

    Held-out rows are scored at the start, after any free steps, and `checks` times among the others.
    """

    method: str
    steps: int
    rows: int
    step_cost: int
    held_out: int
    checks: int
    evaluations: int
    check_cost: int
    free_steps: int = 0

    def checks_after(self, step: int) -> bool:
        """Evenly spaced, with the last at the last step. Steps count from 1."""
        paid, steps = step - self.free_steps, self.steps - self.free_steps
        return paid == 0 or (paid > 0 and paid * self.checks // steps > (paid - 1) * self.checks // steps)

    def cost_of(self, step: int) -> int:
        """Steps count from 0."""
        return self.step_cost if step >= self.free_steps else 0


def plan(method: str, learner: Learner, held_out: int, check_cost: int, budget: int | None, free_steps: int) -> Plan:
    fixed, step_cost = learner.set_up_cost + check_cost * (1 + bool(free_steps)), learner.step_cost
    if budget is None or not step_cost:
        steps = learner.default_steps
        checks = min(_MOST_CHECKS, steps)
    else:
        checks = max(1, min(_MOST_CHECKS, int(_SCORING_SHARE * budget / max(1, check_cost)), budget // step_cost))
        steps = (budget - fixed - checks * check_cost) // step_cost
        if steps < 1:
            least = fixed + check_cost + step_cost
            raise BudgetExhausted(f"{budget:,} evaluations are too few for a step of {method}; it needs {least:,}")
        checks = min(checks, steps)
    evaluations = fixed + checks * check_cost + steps * step_cost
    return Plan(
        method, free_steps + steps, learner.rows, step_cost, held_out, checks, evaluations, check_cost, free_steps
    )


@dataclass(frozen=True)
class Point:
    """One point of the learning curve. Step 0 is the model as it was; `loss` is that of the step's batch."""

    step: int
    evaluations: int
    seconds: float
    loss: float | None = None
    held_out_loss: float | None = None
    held_out_accuracy: float | None = None


@dataclass(frozen=True)
class Progress:
    """The first comes before anything is spent. `seconds_left` is a guess from scoring, until steps have been timed."""

    plan: Plan
    step: int
    evaluations: int
    seconds_left: float | None
    checked: Point | None
