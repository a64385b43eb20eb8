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
from .bounds import Look, Schedule, lower_bound
from .certificates import Terms

FORMAT_VERSION = 1
_SAVE_SECONDS = 30
_LABEL, _VOTES, _DRAWN, _SETTLED = range(4)


class Count:
    """One row of `table` for each of the data. A request's results go in by one assignment, so Ctrl-C loses none."""

    def __init__(self, rows: int, terms: Terms, plan: Schedule, seed: int | None) -> None:
        self._terms, self._plan, self._seed = terms, plan, seed
        self.secret, self._table = new_secret(seed), torch.zeros(rows, 4, dtype=torch.int64)
        self.evaluations, self.to_come = 0, rows * (terms.n0 + terms.n)

    @property
    def labels(self) -> torch.Tensor:
        return self._table[:, _LABEL].clone()

    @property
    def votes(self) -> torch.Tensor:
        return self._table[:, _VOTES].clone()

    @property
    def draws(self) -> torch.Tensor:
        return self._table[:, _DRAWN] - self._terms.n0

    def bounds(self) -> torch.Tensor:
        """Each row's, at the level of the look where it stopped."""
        levels = {look.draws: look.alpha for look in self._plan.looks}
        return lower_bound(self.votes, self.draws, [levels[draws] for draws in self.draws.tolist()])

    def steps(self, ballots: Ballots) -> Iterator[None]:
        """It yields at the start, and after each request."""
        yield
        for look in self._plan.looks:
            last, drawn = self._terms.n0 + look.draws, self._table[:, _DRAWN].clone()
            waiting = (drawn < last) & (self._table[:, _SETTLED] == 0)
            # A run that was stopped may have left a row part of the way to this look.
            for first in drawn[waiting].unique().tolist():
                for rows in ballots.groups((waiting & (drawn == first)).nonzero()[:, 0], last - first):
                    for votes in ballots.votes(self.secret, rows, first, last, self._terms.n0):
                        before, after = self._table[rows], self._counted(self._table[rows], votes, look)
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
        for key, value in reversed(self._identity.items()):  # other data also has other units
            if fields["terms"].get(key) != value:
                error = VersionMismatch if key == "version" else BadFile
                raise error(f"{path} holds votes that differ in their {key}; use the same, or start afresh (--force)")
        self._account(self._table, tensors["table"])
        self.secret, self._table = fields["secret"], tensors["table"]

    @property
    def _identity(self) -> dict[str, object]:
        fields = asdict(self._terms) | {"seed": self._seed}
        identity: dict[str, object] = json.loads(json.dumps(fields))
        return identity

    def _counted(self, found: torch.Tensor, votes: torch.Tensor, look: Look) -> torch.Tensor:
        """The first `n0` draws choose the class, and are never counted."""
        n0, first = self._terms.n0, int(found[0, _DRAWN])
        found[:, _DRAWN] = drawn = first + len(votes)
        if not first:
            found[:, _LABEL], votes = votes[:n0].mode(0).values, votes[n0:]
        found[:, _VOTES] += ((votes == found[:, _LABEL]) & (votes != NO_LABEL)).sum(0)
        if drawn == n0 + look.draws:
            found[:, _SETTLED] = look == self._plan.looks[-1] or self._plan.settled(found[:, _VOTES], look)
        return found

    def _account(self, before: torch.Tensor, after: torch.Tensor) -> None:
        for sign, table in ((-1, before), (1, after)):
            left = (self._terms.n0 + self._terms.n - table[:, _DRAWN]) * (1 - table[:, _SETTLED])
            self.evaluations += sign * int(table[:, _DRAWN].sum())
            self.to_come += sign * int(left.sum())
