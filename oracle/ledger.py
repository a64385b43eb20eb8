"""Counting evaluations against the owner's budget."""

import threading
from collections import OrderedDict

from ..protos.errors import BudgetExhausted

# A repeat is free so that a lost answer is not paid for twice. Beyond a few, it would be free work.
FREE_REPEATS = 3
_REMEMBERED = 100_000


class Ledger:
    """One count for all callers, held in memory for as long as the oracle runs."""

    def __init__(self, budget: int | None) -> None:
        self.budget, self.spent = budget, 0
        self._repeats: OrderedDict[bytes, int] = OrderedDict()
        self._lock = threading.Lock()

    @property
    def remaining(self) -> int | None:
        return None if self.budget is None else self.budget - self.spent

    def charge(self, evaluations: int, receipt: bytes | None) -> int:
        """Take all of a query's cost or none. Returns what was taken: 0 for a repeat of the same `receipt`."""
        with self._lock:
            if receipt is not None and self._repeats.get(receipt, FREE_REPEATS) < FREE_REPEATS:
                self._repeats[receipt] += 1
                return 0
            if (remaining := self.remaining) is not None and evaluations > remaining:
                raise BudgetExhausted(f"the query costs {evaluations:,} evaluations; the oracle has {remaining:,} left")
            self.spent += evaluations
            if receipt is not None:
                self._repeats[receipt] = 0
                if len(self._repeats) > _REMEMBERED:
                    self._repeats.popitem(last=False)
            return evaluations

    def refund(self, evaluations: int, receipt: bytes | None) -> None:
        with self._lock:
            self.spent -= evaluations
            if receipt is not None and evaluations:
                self._repeats.pop(receipt, None)
