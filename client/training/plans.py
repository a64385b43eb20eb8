"""What a run will cost."""

from dataclasses import dataclass

from ...protos.errors import BudgetExhausted
from .learner import Judge, Learner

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

    def described(self, step: int) -> str:
        """For a run that has taken so many steps."""
        start = f"resuming at step {step:,} of" if step else "taking about"
        free = f"{self.free_steps:,} free steps and " if self.free_steps else ""
        return (
            f"{self.method}: {start} {free}{self.steps - self.free_steps:,} steps of {self.rows:,} rows, checked on "
            f"{self.held_out:,} held-out rows, for at most {self.evaluations:,} evaluations"
        )


def planned(method: str, learner: Learner, judge: Judge, budget: int | None, free_steps: int) -> Plan:
    held_out, check_cost = judge.rows, 0 if judge.apart else judge.cost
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
