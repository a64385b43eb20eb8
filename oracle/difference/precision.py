"""Finding out where 16 bits are enough.

For each kind of query, the first probes are run both in 16 bits and in float32, and answered from float32. Only if
the two agree do the probes after them travel in 16 bits, until the next such audit.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Protocol

import torch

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
    def __call__(self, probes: slice, carry: torch.dtype, scale: float, peaks: list[float] | None) -> torch.Tensor:
        """Differences, from D times `scale` carried in `carry`. An audit passes `peaks`, to collect the largest D."""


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
        """A power of two, so that scaling rounds nothing."""
        return 2.0 ** max(-40, min(40, math.floor(math.log2(_PEAK / self.peak)))) if 0 < self.peak < math.inf else 1.0


class Precision:
    """Chooses between `narrow` and float32. `carried` counts the probes answered from each."""

    def __init__(self, narrow: torch.dtype) -> None:
        self.narrow = narrow
        self.carried: Counter[torch.dtype] = Counter()
        self._verdicts: OrderedDict[Hashable, _Verdict] = OrderedDict()

    def differences(self, kind: Hashable, probes: slice, walk: Walk) -> torch.Tensor:
        if self.narrow == torch.float32:
            return self._wide(probes, walk)
        verdict = self._verdicts.pop(kind, None) or _Verdict()
        if verdict.answered >= verdict.term:
            verdict = _Verdict(min(2 * verdict.term, _LONGEST_TERM))
        self._verdicts[kind] = verdict
        if len(self._verdicts) > _MOST_VERDICTS:
            self._verdicts.popitem(last=False)

        split = min(probes.stop, probes.start + _AUDITED - verdict.audited)
        parts = [self._audit(verdict, slice(probes.start, split), walk)] if split > probes.start else []
        if split < probes.stop:
            parts.append(self._trusted(verdict, slice(split, probes.stop), walk))
        return torch.cat(parts)

    def _wide(self, probes: slice, walk: Walk, peaks: list[float] | None = None) -> torch.Tensor:
        self.carried[torch.float32] += probes.stop - probes.start
        return walk(probes, torch.float32, 1.0, peaks)

    def _audit(self, verdict: _Verdict, probes: slice, walk: Walk) -> torch.Tensor:
        peaks = [verdict.peak]
        wide = self._wide(probes, walk, peaks)
        verdict.peak = max(peaks)
        narrow = walk(probes, self.narrow, verdict.scale, [])
        verdict.audited += len(wide)
        verdict.squared_error += float((narrow - wide).square().sum())
        verdict.squared_norm += float(wide.square().sum())
        return wide

    def _trusted(self, verdict: _Verdict, probes: slice, walk: Walk) -> torch.Tensor:
        verdict.answered += probes.stop - probes.start
        # Zeros prove nothing, and a NaN fails the comparison.
        if verdict.squared_error < (_MARGIN * TOLERANCE[self.narrow]) ** 2 * verdict.squared_norm:
            narrow = walk(probes, self.narrow, verdict.scale, None)
            if narrow.isfinite().all():
                self.carried[self.narrow] += len(narrow)
                return narrow
            verdict.answered = verdict.term
        return self._wide(probes, walk)
