"""Asking for votes under noise, a few seconds' worth at a time."""

import functools
import hashlib
import json
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from rich.filesize import decimal

from ..client import RemoteModel
from ..client.backends.passes import Tensors
from ..client.backends.paying import Tag
from ..client.backends.waiting import ahead
from ..core.front_end import FrontEnd, one_at_a_time
from ..core.journal import Journal
from ..core.noise import Noise
from ..core.permissions import not_offered
from ..core.query import Query
from ..protos.errors import InvalidArgument
from .fidelity import require_independent
from .voters import Voters

_SECONDS, _LONGEST_SECONDS, _FIRST_EVALUATIONS = 2.0, 100.0, 256
_MOST_VOTES, _MOST_BYTES = 1 << 22, 16 << 20
_SIZE = "size "


def new_secret(seed: int | None) -> str:
    return secrets.token_hex(16) if seed is None else hashlib.sha256(f"seed {seed}".encode()).hexdigest()[:32]


class Ballots:
    """A row's noise follows from the secret, the row's number and the draw's. How rows are grouped changes no vote.

    A request is named after its first row and draw. Its size depends on timing, so that goes into the `journal` before
    it is sent: a run that resumes then makes the very same request, which costs nothing again.
    """

    def __init__(
        self, model: RemoteModel, voters: Voters, name: str, sigma: float, device: torch.device, journal: Journal
    ) -> None:
        if "labels" not in model.description.queries:
            raise not_offered(model.description, "labels")
        if model.fronts and model.description.smoothing:
            raise InvalidArgument("the owner smooths this model already; noise must come before any front-end")
        first = voters.inputs(torch.tensor([0]))
        self._voters, self._name, self._sigma = voters, name, sigma
        self._journal = journal
        self._row_bytes = sum(x.nbytes for x in first.values())
        for key, front in model.fronts:
            batched = functools.partial(front, device=device) if isinstance(front, FrontEnd) else front
            require_independent(batched, Noise(key, sigma, torch.tensor([0]), 4).added(first[key])[:, 0])
        self._model = replace(model, fronts=tuple((key, _by_row(front, device)) for key, front in model.fronts))
        self._evaluations = float(_FIRST_EVALUATIONS)

    @property
    def asked(self) -> int:
        """The evaluations of the requests that the journal holds, all of which may have been paid for."""
        sizes = (json.loads(entry.answer) for key, entry in self._journal.entries.items() if key.startswith(_SIZE))
        return sum(rows * draws for rows, draws in sizes)

    def quote(self, draws: int, looks: int = 1) -> str:
        """The most that so many `draws` for each row cost. A row travels for each look, or else for each draw."""
        rows, local = len(self._voters), self._model.sends_passes
        traffic = decimal(rows * self._row_bytes * (draws if local else looks))
        why = "each noisy row must travel (the owner can spare that by mounting the plugin)"
        return (
            f"{rows:,} rows take at most {rows * draws:,} evaluations and {traffic} of traffic: "
            f"{why if local else 'the oracle draws the noise'}"
        )

    def groups(self, rows: torch.Tensor, first: int, last: int) -> Iterator[tuple[torch.Tensor, Tensors]]:
        """`rows` and their inputs, grouped for draws from `first` to `last`, at the pace of the requests so far."""
        draws = last - first

        def read(rows: torch.Tensor) -> Iterator[tuple[torch.Tensor, Tensors]]:
            while len(rows):
                count = min(int(self._evaluations) // draws, _MOST_VOTES // draws, _MOST_BYTES // self._row_bytes)
                # Not by `find`, as a group is read early, and its size must outlast the `settle` of the one before.
                if (entry := self._journal.entries.get(_SIZE + _place(rows, first))) is not None:
                    count, _ = json.loads(entry.answer)
                some, rows = rows.tensor_split([max(1, count)])
                yield some, self._voters.inputs(some)

        return ahead(read(rows))

    def votes(
        self, secret: str, rows: torch.Tensor, inputs: Tensors, first: int, last: int, least: int = 1
    ) -> Iterator[torch.Tensor]:
        """Labels [some draws, rows] for the draws from `first` to `last`, at least `least` at a time.

        They come in parts only where one row takes minutes, since the row travels with each.
        """
        digests = (hashlib.sha256(f"{secret}/{row}".encode()).digest() for row in self._voters.numbers[rows].tolist())
        seeds = [int.from_bytes(digest[:8], "little") for digest in digests]
        while first < last:
            place = _place(rows, first)
            if (earlier := self._journal.find(_SIZE + place)) is None:
                most = min(_MOST_VOTES, int(self._evaluations * _LONGEST_SECONDS / _SECONDS))
                draws = min(last - first, max(least, most))
                self._journal.add(_SIZE + place, 0, json.dumps([len(rows), draws]).encode())
            else:
                _, draws = json.loads(earlier)
            model = self._model.tagged(Tag(f"{self._journal.name}/{place}", self._journal))
            began = time.monotonic()
            votes = model.ask(Query(inputs, noise=Noise.of(self._name, self._sigma, seeds, draws, first))).votes
            assert votes is not None
            if earlier is None:  # an answer from the journal tells nothing of the oracle's pace
                pace = votes.numel() * _SECONDS / max(time.monotonic() - began, 1e-3)
                self._evaluations = min(pace, 8 * max(self._evaluations, votes.numel()))
            first += draws
            yield votes


def _by_row(
    front: Callable[[torch.Tensor], torch.Tensor], device: torch.device
) -> Callable[[torch.Tensor], torch.Tensor]:
    """A Python function has no graph from which to prove that it keeps rows apart."""
    if isinstance(front, FrontEnd):
        return functools.partial(front.by_row, device=device)
    return functools.partial(one_at_a_time, front)


def _place(rows: torch.Tensor, first: int) -> str:
    return f"row {int(rows[0])}/draw {first}"
