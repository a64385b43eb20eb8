"""The votes of a certification or a prediction so far, and how it goes on from them."""

import functools
import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict

import torch

from ..core.checkpoint import Checkpoint, require_same, uninterrupted
from ..core.journal import Journal
from ..core.losses import NO_LABEL
from ..core.noise import predicted, tally
from .ballots import Ballots, new_secret
from .bounds import Look, Schedule, lower_bound
from .certificates import Terms
from .units import Units

_LABEL, _VOTES, _DRAWN, _SETTLED = range(4)


def deciding_votes(terms: Terms) -> dict[str, object]:
    """The terms that decide the votes, as JSON has them. Radii do so only where rows stop early."""
    fields: dict[str, object] = json.loads(json.dumps({"data": terms.data} | asdict(terms)))
    del fields["units"]
    if not terms.sequential:
        del fields["radii"]
    return fields


class Count:
    """One row of `table` for each of the data. The `journal` has the requests that the table does not include yet."""

    def __init__(self, rows: int, terms: Terms, plan: Schedule, units: Units, seed: int | None) -> None:
        self._terms, self._plan, self._units, self._seed = terms, plan, units, seed
        self.secret, self._table = new_secret(seed), torch.zeros(rows, 4, dtype=torch.int64)
        self.evaluations, self.to_come = 0, rows * (terms.n0 + terms.n)
        self.journal = Journal()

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
        """It yields after each request."""
        for look in self._plan.looks:
            last, drawn = self._terms.n0 + look.draws, self._table[:, _DRAWN].clone()
            waiting = (drawn < last) & (self._table[:, _SETTLED] == 0)
            # A run that was stopped may have left a row part of the way to this look, and was asking about that one.
            for first in reversed(drawn[waiting].unique().tolist()):
                for rows, inputs in ballots.groups((waiting & (drawn == first)).nonzero()[:, 0], first, last):
                    for votes in ballots.votes(self.secret, rows, inputs, first, last, self._terms.n0):
                        before, after = self._table[rows], self._counted(rows, votes, look)
                        with uninterrupted():
                            self._table[rows] = after
                            self._account(before, after)
                            self.journal.settle()
                        yield

    def checkpoint(self) -> Checkpoint:
        fields = {"terms": self._identity, "secret": self.secret}
        return Checkpoint({"table": self._table.clone()}, fields, "tally", self.journal.copy())

    def restore(self, saved: Checkpoint) -> None:
        require_same(saved.fields["terms"], self._identity)
        self._account(self._table, saved.tensors["table"])
        self.secret, self._table = saved.fields["secret"], saved.tensors["table"]
        self.journal = saved.journal or self.journal  # format 1 had none

    @property
    def _identity(self) -> dict[str, object]:
        return deciding_votes(self._terms) | {"seed": self._seed}

    def _counted(self, rows: torch.Tensor, votes: torch.Tensor, look: Look) -> torch.Tensor:
        """The first `n0` draws choose the class, and are never counted."""
        found = self._table[rows]
        n0, first = self._terms.n0, int(found[0, _DRAWN])
        found[:, _DRAWN] = drawn = first + len(votes)
        if not first:
            found[:, _LABEL], votes = votes[:n0].mode(0).values, votes[n0:]
        found[:, _VOTES] += ((votes == found[:, _LABEL]) & (votes != NO_LABEL)).sum(0)
        if drawn == n0 + look.draws:
            in_units = functools.partial(self._units.radii, places=rows)
            found[:, _SETTLED] = look == self._plan.looks[-1] or self._plan.settled(found[:, _VOTES], look, in_units)
        return found

    def _account(self, before: torch.Tensor, after: torch.Tensor) -> None:
        for sign, table in ((-1, before), (1, after)):
            left = (self._terms.n0 + self._terms.n - table[:, _DRAWN]) * (1 - table[:, _SETTLED])
            self.evaluations += sign * int(table[:, _DRAWN].sum())
            self.to_come += sign * int(left.sum())


class Predictions:
    """The labels of the first `done` rows. The `journal` has the requests about the rows after them.

    `identity` holds all that must be the same for a checkpoint to be this run's.
    """

    def __init__(self, rows: int, identity: Mapping[str, object], seed: int | None) -> None:
        self._identity = {**identity, "seed": seed}
        self._secret = new_secret(seed)
        self.labels = torch.full((rows,), NO_LABEL)
        self.done = 0
        self.journal = Journal()

    def steps(self, ballots: Ballots, n: int, alpha: float, classes: int) -> Iterator[None]:
        """It yields after each group of rows."""
        for rows, inputs in ballots.groups(torch.arange(self.done, len(self.labels)), 0, n):
            counts = [tally(votes, classes) for votes in ballots.votes(self._secret, rows, inputs, 0, n)]
            with uninterrupted():
                self.labels[rows] = predicted(torch.stack(counts).sum(0), alpha)
                self.done += len(rows)
                self.journal.settle()
            yield

    def checkpoint(self) -> Checkpoint:
        fields = {"terms": self._identity, "secret": self._secret, "done": self.done}
        return Checkpoint({"labels": self.labels.clone()}, fields, "predictions", self.journal.copy())

    def restore(self, saved: Checkpoint) -> None:
        require_same(saved.fields["terms"], self._identity)
        assert saved.journal is not None
        self._secret = saved.fields["secret"]
        self.labels = saved.tensors["labels"]
        self.done = saved.fields["done"]
        self.journal = saved.journal
