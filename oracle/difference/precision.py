"""Finding out where 16 bits are enough.

For each kind of query, the first probes are run both in 16 bits and in float32, and answered from float32. Only if
the two agree do the probes after them travel in 16 bits, until the next such audit.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from ..engine import Group, Stack

# The promised bounds on the norm of the error, relative to that of the differences.
TOLERANCE = {torch.bfloat16: 2e-2, torch.float16: 5e-3, torch.float32: 1e-3}
# An audit sees few probes, so it asks for less error than is promised.
_MARGIN = 0.7
_AUDITED = 16
_FIRST_TERM, _LONGEST_TERM = 2048, 32768
# float16 ends at 65,504: this leaves room for larger probes than those audited, and more still below.
_PEAK = 256.0
_MOST_VERDICTS = 8192


class Walk(Protocol):
    def __call__(self, stack: Stack, carry: torch.dtype, scale: float, peaks: torch.Tensor | None) -> torch.Tensor:
        """Differences, from D times `scale` carried in `carry`. An audit passes `peaks`, for each probe's largest D."""


@dataclass
class _Verdict:
    term: int = _FIRST_TERM  # how many probes it is good for
    answered: int = 0
    audited: int = 0
    peak: float = 0.0
    squared_error: float = 0.0
    squared_norm: float = 0.0

    @property
    def scale(self) -> float:
        """A power of 16: scaling then rounds nothing, and many tensors have the same, and can share a stack."""
        return 16.0 ** max(-10, min(10, math.floor(math.log(_PEAK / self.peak, 16)))) if 0 < self.peak < math.inf else 1


@dataclass
class _Piece:
    group: Group
    verdict: _Verdict
    found: torch.Tensor | None = None


class Precision:
    """Chooses between `narrow` and float32. `carried` counts the probes answered from each."""

    def __init__(self, narrow: torch.dtype) -> None:
        self.narrow = narrow
        self.carried: Counter[torch.dtype] = Counter()
        self._verdicts: OrderedDict[Hashable, _Verdict] = OrderedDict()

    def differences(self, stack: Stack, kind: Callable[[Group], Hashable], walk: Walk) -> torch.Tensor:
        if self.narrow == torch.float32:
            self.carried[torch.float32] += sum(group.count for group in stack)
            return walk(stack, torch.float32, 1.0, None)
        pairs = []
        for group in stack:
            verdict = self._verdict(kind(group))
            split = max(0, min(group.count, _AUDITED - verdict.audited))
            pairs.append((_Piece(group.part(0, split), verdict), _Piece(group.part(split, group.count), verdict)))
        audited, later = ([pair[side] for pair in pairs if pair[side].group.count] for side in (0, 1))
        self._audit(audited, walk)
        self._trusted(later, walk)
        self._wide([piece for piece in later if piece.found is None], walk, None)
        return torch.cat([piece.found for pair in pairs for piece in pair if piece.found is not None])

    def _verdict(self, kind: Hashable) -> _Verdict:
        verdict = self._verdicts.pop(kind, None) or _Verdict()
        if verdict.answered >= verdict.term:
            verdict = _Verdict(min(2 * verdict.term, _LONGEST_TERM))
        self._verdicts[kind] = verdict
        if len(self._verdicts) > _MOST_VERDICTS:
            self._verdicts.popitem(last=False)
        return verdict

    def _wide(self, pieces: Sequence[_Piece], walk: Walk, peaks: torch.Tensor | None) -> None:
        for piece, found in _walked(pieces, walk, torch.float32, 1.0, peaks):
            piece.found = found
            self.carried[torch.float32] += len(found)

    def _narrow(self, pieces: Sequence[_Piece], walk: Walk, auditing: bool) -> Iterator[tuple[_Piece, torch.Tensor]]:
        alike: dict[float, list[_Piece]] = {}
        for piece in pieces:
            # bfloat16 has the range of float32.
            alike.setdefault(piece.verdict.scale if self.narrow == torch.float16 else 1, []).append(piece)
        for scale, some in alike.items():
            yield from _walked(some, walk, self.narrow, scale, torch.zeros(sum(_counts(some))) if auditing else None)

    def _audit(self, pieces: Sequence[_Piece], walk: Walk) -> None:
        self._wide(pieces, walk, peaks := torch.zeros(sum(_counts(pieces))))
        for piece, own in zip(pieces, peaks.split(_counts(pieces)), strict=True):
            piece.verdict.peak = max(piece.verdict.peak, float(own.max()))
        for piece, narrow in self._narrow(pieces, walk, auditing=True):
            assert piece.found is not None
            piece.verdict.audited += len(narrow)
            piece.verdict.squared_error += float((narrow - piece.found).square().sum())
            piece.verdict.squared_norm += float(piece.found.square().sum())

    def _trusted(self, pieces: Sequence[_Piece], walk: Walk) -> None:
        for piece in pieces:
            piece.verdict.answered += piece.group.count
        # Zeros prove nothing, and a NaN fails the comparison.
        allowed = (_MARGIN * TOLERANCE[self.narrow]) ** 2
        passed = [piece for piece in pieces if piece.verdict.squared_error < allowed * piece.verdict.squared_norm]
        for piece, narrow in self._narrow(passed, walk, auditing=False):
            if narrow.isfinite().all():
                piece.found = narrow
                self.carried[self.narrow] += len(narrow)
            else:
                piece.verdict.answered = piece.verdict.term


def _counts(pieces: Sequence[_Piece]) -> list[int]:
    return [piece.group.count for piece in pieces]


def _walked(
    pieces: Sequence[_Piece], walk: Walk, carry: torch.dtype, scale: float, peaks: torch.Tensor | None
) -> Iterator[tuple[_Piece, torch.Tensor]]:
    if pieces:
        found = walk([piece.group for piece in pieces], carry, scale, peaks)
        yield from zip(pieces, found.split(_counts(pieces)), strict=True)
