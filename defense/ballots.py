"""Asking for votes under noise, a few seconds' worth at a time."""

import functools
import hashlib
import secrets
import time
from collections.abc import Iterator
from dataclasses import replace

import torch
from rich.filesize import decimal

from ..client import RemoteModel
from ..client.backends.passes import Tensors
from ..client.backends.waiting import ahead
from ..core.front_end import FrontEnd
from ..core.noise import Noise
from ..core.query import Query
from ..protos.errors import InvalidArgument, NotPermitted
from .fidelity import require_independent
from .voters import Voters

_SECONDS, _LONGEST_SECONDS, _FIRST_EVALUATIONS = 2.0, 100.0, 256
_MOST_VOTES, _MOST_BYTES = 1 << 22, 16 << 20


def new_secret(seed: int | None) -> str:
    return secrets.token_hex(16) if seed is None else hashlib.sha256(f"seed {seed}".encode()).hexdigest()[:32]


class Ballots:
    """A row's noise follows from the secret, the row's number and the draw's. How rows are grouped changes no vote."""

    def __init__(self, model: RemoteModel, voters: Voters, name: str, sigma: float, device: torch.device) -> None:
        if "labels" not in model.description.queries:
            raise NotPermitted("votes are labels, and the owner does not offer you labels")
        if model.fronts and model.description.smoothing:
            raise InvalidArgument("the owner smooths this model already; noise must come before any front-end")
        first = voters.inputs(torch.tensor([0]))
        self._voters, self._name, self._sigma = voters, name, sigma
        self._row_bytes = sum(x.nbytes for x in first.values())
        fronts = [
            (key, functools.partial(f, device=device) if isinstance(f, FrontEnd) else f) for key, f in model.fronts
        ]
        self._model = replace(model, fronts=tuple(fronts))
        for key, front in fronts:
            require_independent(front, Noise(key, sigma, torch.tensor([0]), 4).added(first[key])[:, 0])
        self._evaluations = float(_FIRST_EVALUATIONS)

    def quote(self, draws: int, looks: int = 1) -> str:
        """The most that so many `draws` for each row cost. A row travels for each look, or else for each draw."""
        rows, local = len(self._voters), self._model.sends_passes
        traffic = decimal(rows * self._row_bytes * (draws if local else looks))
        why = "each noisy row must travel (the owner can spare that by mounting the plugin)"
        return (
            f"{rows:,} rows take at most {rows * draws:,} evaluations and {traffic} of traffic: "
            f"{why if local else 'the oracle draws the noise'}"
        )

    def groups(self, rows: torch.Tensor, draws: int) -> Iterator[tuple[torch.Tensor, Tensors]]:
        """`rows` and their inputs, in groups for `draws` each, at the pace of the requests so far."""

        def read(rows: torch.Tensor) -> Iterator[tuple[torch.Tensor, Tensors]]:
            while len(rows):
                count = min(int(self._evaluations) // draws, _MOST_VOTES // draws, _MOST_BYTES // self._row_bytes)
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
            began, most = time.monotonic(), min(_MOST_VOTES, int(self._evaluations * _LONGEST_SECONDS / _SECONDS))
            noise = Noise.of(self._name, self._sigma, seeds, min(last - first, max(least, most)), first)
            votes = self._model.ask(Query(inputs, noise=noise)).votes
            assert votes is not None
            pace = votes.numel() * _SECONDS / max(time.monotonic() - began, 1e-3)
            self._evaluations, first = min(pace, 8 * max(self._evaluations, votes.numel())), first + noise.draws
            yield votes
