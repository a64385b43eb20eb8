"""What a run will cost, and how it is going."""

from dataclasses import dataclass

from ...protos.errors import BudgetExhausted
from .learner import Learner

_MOST_CHECKS = 20
_SCORING_SHARE = 0.05


@dataclass(frozen=True)
class Plan:
    """`evaluations` is the most that the run will spend. Held-out rows are scored at the start, and `checks` times."""

    method: str
    steps: int
    rows: int
    step_cost: int
    held_out: int
    checks: int
    evaluations: int

    def checks_after(self, step: int) -> bool:
        """Evenly spaced, with the last at the last step. Steps count from 1."""
        return step * self.checks // self.steps > (step - 1) * self.checks // self.steps


def plan(method: str, learner: Learner, held_out: int, budget: int | None) -> Plan:
    fixed, step_cost = learner.set_up_cost + held_out, learner.step_cost
    if budget is None:
        steps = learner.default_steps
        checks = min(_MOST_CHECKS, steps)
    else:
        checks = max(1, min(_MOST_CHECKS, int(_SCORING_SHARE * budget / held_out), budget // step_cost))
        steps = (budget - fixed - checks * held_out) // step_cost
        if steps < 1:
            least = fixed + held_out + step_cost
            raise BudgetExhausted(f"{budget:,} evaluations are too few for a step of {method}; it needs {least:,}")
        checks = min(checks, steps)
    return Plan(method, steps, learner.rows, step_cost, held_out, checks, fixed + checks * held_out + steps * step_cost)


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
