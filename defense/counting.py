"""The votes of a certification so far, and how it goes on from them."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict

import torch

from ..core import storage
from ..core.losses import NO_LABEL
from ..core.storage import PathLike
from ..protos.errors import BadFile, VersionMismatch
from .ballots import Ballots, new_secret
from .bounds import Schedule, lower_bound
from .certificates import Terms

FORMAT_VERSION = 1
_SAVE_SECONDS = 30
_LABEL, _VOTES, _LOOKS, _SETTLED = range(4)


class Count:
    """One row of `table` for each of the data. A request's results go in by one assignment, so Ctrl-C loses none."""

    def __init__(self, rows: int, terms: Terms, plan: Schedule, seed: int | None) -> None:
        self._terms, self._plan, self._seed = terms, plan, seed
        self.secret, self._table = new_secret(seed), torch.zeros(rows, 4, dtype=torch.int64)
        self._spent = torch.tensor([0, *(terms.n0 + look.draws for look in plan.looks)])
        self.evaluations, self.to_come = 0, rows * (terms.n0 + terms.n)

    @property
    def labels(self) -> torch.Tensor:
        return self._table[:, _LABEL].clone()

    @property
    def votes(self) -> torch.Tensor:
        return self._table[:, _VOTES].clone()

    @property
    def draws(self) -> torch.Tensor:
        return self._spent[self._table[:, _LOOKS]] - self._terms.n0

    def bounds(self) -> torch.Tensor:
        """Each row's, at the level of the look where it stopped."""
        levels = torch.tensor([look.alpha for look in self._plan.looks], dtype=torch.float64)
        return lower_bound(self.votes, self.draws, levels[self._table[:, _LOOKS] - 1].numpy())

    def steps(self, ballots: Ballots) -> Iterator[None]:
        """It yields at the start, and after each request."""
        yield
        for number in range(len(self._plan.looks)):
            waiting = ((self._table[:, _LOOKS] == number) & (self._table[:, _SETTLED] == 0)).nonzero()[:, 0]
            for rows in ballots.groups(waiting, int(self._spent[number + 1] - self._spent[number])):
                before, after = self._table[rows], self._looked(ballots, rows, number)
                self._table[rows] = after
                self._account(before, after)
                yield

    @contextlib.contextmanager
    def saved_at(self, path: PathLike | None) -> Iterator[Callable[[], None]]:
        """Gives a function that saves now and then. However the block ends, all is saved."""
        saved = -float("inf")

        def save(always: bool = False) -> None:
            nonlocal saved
            if path is not None and (always or time.monotonic() - saved > _SAVE_SECONDS):
                fields = {"terms": self._identity, "secret": self.secret}
                storage.write(path, "tally", FORMAT_VERSION, {"table": self._table}, fields)
                saved = time.monotonic()

        try:
            yield save
        finally:
            save(always=True)

    def restore(self, path: PathLike) -> None:
        tensors, fields = storage.read(path, "tally", FORMAT_VERSION)
        for key, value in self._identity.items():
            if fields["terms"].get(key) != value:
                error = VersionMismatch if key == "version" else BadFile
                raise error(f"{path} holds votes for another {key}; use the same, or start afresh (--force)")
        self._account(self._table, tensors["table"])
        self.secret, self._table = fields["secret"], tensors["table"]

    @property
    def _identity(self) -> dict[str, object]:
        fields = asdict(self._terms) | {"seed": self._seed, "number of rows": len(self._table)}
        identity: dict[str, object] = json.loads(json.dumps(fields))
        return identity

    def _looked(self, ballots: Ballots, rows: torch.Tensor, number: int) -> torch.Tensor:
        """The first `n0` draws choose the class, in the same request as the first look, and are never counted."""
        found, (first, last) = self._table[rows], self._spent[number : number + 2].tolist()
        for votes in ballots.votes(self.secret, rows, first, last - first):
            if not first:
                found[:, _LABEL], votes, first = votes[: self._terms.n0].mode(0).values, votes[self._terms.n0 :], last
            found[:, _VOTES] += ((votes == found[:, _LABEL]) & (votes != NO_LABEL)).sum(0)
        found[:, _LOOKS] = number + 1
        final = number + 1 == len(self._plan.looks)
        found[:, _SETTLED] = final or self._plan.settled(found[:, _VOTES], self._plan.looks[number])
        return found

    def _account(self, before: torch.Tensor, after: torch.Tensor) -> None:
        for sign, table in ((-1, before), (1, after)):
            spent = self._spent[table[:, _LOOKS]]
            self.evaluations += sign * int(spent.sum())
            self.to_come += sign * int(((self._spent[-1] - spent) * (1 - table[:, _SETTLED])).sum())
