"""Buying answers so that none is paid for twice: each query is on disk before it is sent, and its answer after."""

import contextlib
import secrets
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Self

import torch

from ...core import storage
from ...core.checkpoint import Checkpoint
from ...core.privacy import PrivateBudget, epsilon_of_cost, mu_within, rounded_down
from ...core.private_query import PrivateAnswer, PrivateQuery, checked_private
from ...core.progress import Reporter
from ...protos.errors import BadFile, BudgetExhausted
from ..backends.private import Teachers


@dataclass(frozen=True)
class Ask:
    """One query of a plan. `cost` is that of `core.privacy`."""

    kind: str
    rows: int
    cost: int


def usual_path(identities: Sequence[str]) -> Path:
    """Give the saved answers of any of these identities, or else a new file that does not depend on their order."""
    try:
        paths = [storage.state_folder() / f"{identity}.answers" for identity in identities]
        return next(filter(Path.exists, paths), min(paths))
    except OSError as error:
        raise BadFile(
            f"cannot keep paid answers in {error.filename}: {error.strerror}; set answers to a file"
        ) from None


class Answers:
    """The queries of one run, in order. A file at `path` brings back its own plan, and all that it has paid for.

    An identity is what decides which rows are asked about, and at what price. A file of any of the `identities` serves,
    and a new one is `planned` for the first; `identity` tells which. With no `path`, nothing is asked.
    From the start of its `with` block until the last answer is in, another run with the same `path` waits.
    """

    def __init__(
        self,
        teachers: Teachers,
        path: Path | None,
        identities: Sequence[str],
        planned: Callable[[], list[Ask]],
        report: Reporter,
    ) -> None:
        self._teachers = teachers
        self.path = path
        self._identities = identities
        self.identity = identities[0]
        self._planned = planned
        self._report = report
        self._lock = contextlib.ExitStack()
        self._tensors: dict[str, torch.Tensor] = {}
        self._sds: list[float] = []
        self._run, self.asked = secrets.token_hex(16), 0
        self.plan: list[Ask] = []

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as lock:
            # A whole file is never written again, so it needs no lock, and may lie in a read-only folder.
            if self.path is not None and not (self._read() and self._whole):
                lock.enter_context(storage.locked(self.path, lambda: self._report("waiting for another run's answers")))
                if not self._read():
                    self.plan = self._planned()
            self.reused = len(self._sds)
            self.data_set_epsilon = (budget := self._teachers.budget).epsilon_spent
            self._require_affordable(budget)
            if not self._whole:
                self._lock = lock.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    @property
    def upcoming(self) -> Ask | None:
        return self.plan[self.asked] if self.asked < len(self.plan) else None

    def next(
        self, x: torch.Tensor, rows: torch.Tensor, centre: torch.Tensor | None = None, radius: float | None = None
    ) -> tuple[torch.Tensor, PrivateAnswer]:
        """Ask the upcoming query about `x[rows]`. If it was asked before, the rows that come back are that time's."""
        number, ask, about = self.asked, self.plan[self.asked], self._teachers.about
        if number == len(self._sds):
            name, mu = about.model.inputs[0].name, mu_within(ask.cost)
            if "pending/rows" not in self._tensors:
                # A teacher that DP-SGD trained is not clipped.
                bounds = (radius, centre) if ask.cost else (None, None)
                query = checked_private(PrivateQuery({name: x[rows]}, ask.kind, mu, *bounds), about)
                pending = {"rows": rows, "x": query.inputs[name], "centre": query.centre}
                pending["radius"] = None if query.radius is None else torch.tensor(query.radius, dtype=torch.float64)
                self._tensors |= storage.prefixed("pending", {k: v for k, v in pending.items() if v is not None})
                self._save()
            sent = storage.section("pending", self._tensors)
            bound = float(sent["radius"]) if "radius" in sent else None
            query = PrivateQuery({name: sent["x"]}, ask.kind, mu, bound, sent.get("centre"))
            answer = self._teachers.send(query, f"{self._run}/{number}")
            self._tensors = {key: value for key, value in self._tensors.items() if not key.startswith("pending/")}
            self._tensors |= storage.prefixed(str(number), {"rows": sent["rows"], "values": answer.values})
            self._sds.append(answer.sd)
            self._save()
            if self._whole:
                self._lock.close()
                self.data_set_epsilon = self._teachers.budget.epsilon_spent
        self.asked += 1
        return self._tensors[f"{number}/rows"], PrivateAnswer(self._tensors[f"{number}/values"], self._sds[number])

    @property
    def _whole(self) -> bool:
        return len(self._sds) == len(self.plan)

    def _read(self) -> bool:
        """Take up the file's plan and answers, and say whether there is such a file."""
        if (saved := Checkpoint.at(self.path, "answers")) is None:
            return False
        self._tensors, fields = saved.tensors, saved.fields
        if fields.get("identity") not in self._identities:
            raise BadFile(
                f"{self.path} holds answers that were paid for with other data, epsilon, method or data set; go back "
                "to those to use them, or set answers (--answers) to a new file to pay for new ones"
            )
        self.identity = fields["identity"]
        self._run, self._sds, self.plan = fields["run"], fields["sds"], [Ask(*ask) for ask in fields["plan"]]
        return True

    def _save(self) -> None:
        fields = {"identity": self.identity, "run": self._run, "plan": [*map(astuple, self.plan)], "sds": self._sds}
        assert self.path is not None
        Checkpoint(self._tensors, fields, "answers").save(self.path)

    def _require_affordable(self, budget: PrivateBudget) -> None:
        """Before anything is spent, so that nothing is spent on half a plan. A pending query may have been paid for."""
        unpaid = self.plan[len(self._sds) + ("pending/rows" in self._tensors) :]
        cost, rows = sum(ask.cost for ask in unpaid), sum(ask.rows for ask in unpaid)
        if cost > budget.remaining:
            raise BudgetExhausted(
                f"the queries cost epsilon {epsilon_of_cost(cost, budget.delta):.4g}, and the owner's budget has room "
                f"for {rounded_down(budget.epsilon_remaining):g}; nothing was spent. Lower epsilon or, with a key, ask "
                "the owner for a larger share"
            )
        for whose, most in (("the owner's", budget.evaluations), ("your own", self._teachers.meter.remaining)):
            if most is not None and rows > most:
                raise BudgetExhausted(f"the queries cost {rows:,} evaluations; {whose} budget has {most:,} left")
