"""Finding out how exact the fast ways are, by running a few probes both that way and in float32."""

import bisect
import itertools
import math
import random
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

import torch

from ...core.probes import InputDirections, InputProbes
from ...core.query import Query
from ...core.signs import signs
from ...core.trial import agree
from ..engine import Group
from ..hardware import is_out_of_memory
from .chunk import Chunk, Part, Way

# An audit of 16 bits runs so many probes, and a verdict needs as many differences.
AUDITED = 16
# Audits must have drawn from the tensors of this share of a query's probes.
_COVERED = 0.75
# A verdict that is this close to its limit, either way, is checked on so many differences.
_CLOSE, _AMPLE = 1.5, 96
# Each later audit leaves this much weight to those before it.
_MEMORY = 0.7
# Where 16 bits take this many times as long as float32, the device has no fast code for some product.
_FAR_SLOWER = 1.6
# float16 ends at 65,504: this leaves room for larger probes than those audited, and more still below.
_PEAK = 256.0

# Plain passes are audited on one row, or on a few where rows mix.
_MIXED_ROWS = 4
_LEAST_ROUNDING = 2 * torch.finfo(torch.float32).eps
_PATTERNS = 8


def squares(differences: torch.Tensor, query: Query) -> torch.Tensor:
    """For each probe, the squared norm of what the tolerance holds for: its sides, and with a curvature their sum."""
    held = [differences, differences.sum(1, keepdim=True)] if query.curvature else [differences]
    return torch.stack([some.square().sum((1, 2)) for some in held], 1)


@dataclass
class _Evidence:
    """For one tensor's probes: weighted sums of their `squares`, and of those of their errors in 16 bits."""

    errors: torch.Tensor
    norms: torch.Tensor
    weight: float = 0.0
    differences: int = 0
    peak: float = 0.0


@dataclass(frozen=True)
class Verdict:
    """The scale at which each group's probes go in 16 bits; those with none take float32. A `close` one may change."""

    scales: dict[Hashable, float]
    close: bool = False


@dataclass
class NarrowAudits:
    """What is known about 16 bits, for one kind of query."""

    evidence: dict[Hashable, _Evidence] = field(default_factory=dict)
    # The tensors that audits drew their probes from. A sample speaks for those that it happened to miss, too.
    covered: set[Hashable] = field(default_factory=set)
    count: int = 0
    evaluations: int = 0
    # How many times as long as float32 they took in the last audits.
    slowness: list[float] = field(default_factory=list)

    @property
    def far_slower(self) -> bool:
        # The first run of a product also sets it up.
        return len(self.slowness) > 1 and min(self.slowness) > _FAR_SLOWER

    @property
    def may_be_far_slower(self) -> bool:
        return len(self.slowness) == 1 and self.slowness[0] > _FAR_SLOWER

    def audit(self, chunk: Chunk, groups: Sequence[Group], dtype: torch.dtype, *, afresh: bool) -> None:
        """Run some of the probes both ways. `afresh` lets older evidence fade."""
        query, sample = chunk.plan.query, _spread(groups, AUDITED, random.Random(self.count))
        began = time.perf_counter()
        exact = chunk.differences([Part(sample, Way.FLOAT32)], with_peaks=dtype == torch.float16)
        middle = time.perf_counter()
        for evidence in self.evidence.values() if afresh else ():
            evidence.errors, evidence.norms = _MEMORY * evidence.errors, _MEMORY * evidence.norms
            evidence.weight *= _MEMORY
        norms = squares(exact.differences.nan_to_num(0, 0, 0), query)
        for probe, peak, norm in zip(sample, exact.peaks.tolist(), norms, strict=True):
            evidence = self.evidence.setdefault(probe.names, _Evidence(0 * norm, 0 * norm))
            evidence.peak = max(evidence.peak, peak)

        runs = itertools.groupby(sample, lambda probe: _scale(self.evidence[probe.names].peak))
        narrow = chunk.differences([Part(list(some), Way.NARROW, scale) for scale, some in runs])
        self.slowness = [*self.slowness[-2:], (time.perf_counter() - middle) / (middle - began)]
        errors = squares((narrow.differences - exact.differences).nan_to_num(0, 0, 0), query)
        errors = errors.where(exact.lost[:, None] | ~narrow.lost[:, None], norms)
        for probe, error, norm in zip(sample, errors, norms, strict=True):
            evidence = self.evidence[probe.names]
            evidence.errors, evidence.norms = evidence.errors + error, evidence.norms + norm
            evidence.weight += 1
            evidence.differences += exact.differences.shape[2]
        self.covered.update(group.names for group in groups)
        self.count += 1
        self.evaluations += len(sample) * chunk.rows

    def verdict(self, groups: Sequence[Group], allowed: float) -> Verdict | None:
        """Which of a query's groups may take 16 bits, within the `allowed` error. None: it is too soon to say."""
        known = [(group, self.evidence[group.names]) for group in groups if group.names in self.evidence]
        differences = sum(evidence.differences for _, evidence in known)
        covered = sum(group.count for group in groups if group.names in self.covered)
        if differences < AUDITED or covered < _COVERED * sum(group.count for group in groups):
            return None
        counts = torch.tensor([[group.count] for group, _ in known])
        norms = (counts * torch.stack([evidence.norms / evidence.weight for _, evidence in known])).sum(0)
        if not norms.all():  # zeros prove nothing
            return Verdict({})
        # Each probe's share of the squared error that the query can bear. The worst tensors take float32.
        shares = (torch.stack([e.errors / e.weight for _, e in known]) / (allowed**2 * norms)).amax(1)
        order = shares.argsort()
        spent = (shares * counts[:, 0])[order].cumsum(0)
        passed = [known[place] for place in order[spent <= 1].tolist()]
        scales: dict[Hashable, float] = {group.names: _scale(evidence.peak) for group, evidence in passed}
        if len(passed) == len(known):
            scales = dict.fromkeys((group.names for group in groups), min(scales.values())) | scales
        return Verdict(scales, differences < _AMPLE and 1 / _CLOSE < float(spent[-1].sqrt()) < _CLOSE)


def _spread(groups: Sequence[Group], count: int, draw: random.Random) -> list[Group]:
    """One probe from each of `count` equal stretches. At a fixed place in each, they could all meet one column."""
    starts = [0, *itertools.accumulate(group.count for group in groups)]
    count, sample = min(count, starts[-1]), []
    for number in range(count):
        place = draw.randrange(number * starts[-1] // count, (number + 1) * starts[-1] // count)
        which = bisect.bisect(starts, place) - 1
        sample.append(groups[which].part(place - starts[which], place - starts[which] + 1))
    return sample


def _scale(peak: float) -> float:
    """A power of 16: scaling then rounds nothing, and many tensors have the same, and can share their products."""
    return 16.0 ** max(-10, min(10, math.floor(math.log(_PEAK / peak, 16)))) if 0 < peak < math.inf else 1.0


def audited_rows(chunk: Chunk) -> int:
    prepared = chunk.plan.model.prepared
    if prepared.survey.independent_rows:
        return 1
    return chunk.rows if prepared.trial.fixed_rows else min(chunk.rows, _MIXED_ROWS)


def _largest_rows(chunk: Chunk, query: Query) -> Chunk:
    """A chunk of the rows with the largest values, which round the most."""
    sizes = [x.reshape(len(x), -1).abs().amax(1) for x in chunk.inputs.values() if x.is_floating_point()]
    count = audited_rows(chunk)
    rows = torch.stack(sizes).amax(0).topk(count).indices if sizes else torch.arange(count)
    return Chunk(replace(chunk.plan, query=query), chunk.offset, chunk.first_row + rows)


def engines_agree(chunk: Chunk) -> bool:
    """Whether torch gives what ONNX Runtime gives, for rows of this shape."""
    few = _largest_rows(chunk, replace(chunk.plan.query, probes=None))
    expected = few.output(Way.PLAIN).cpu()
    try:
        return agree(few.output(Way.FLOAT32).cpu(), expected, 1e-3)
    except (RuntimeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        return False


def plain_rounding(chunk: Chunk, allowed: float) -> float | None:
    """The error of two subtracted outputs, relative to an output. None where a probe's change is too small."""
    query = chunk.plan.query
    if isinstance(query.probes, InputProbes):
        # This probe moves every value, so it meets all the rounding that any other can.
        query = replace(query, probes=InputDirections(query.probes.input, [0]))
    few = _largest_rows(chunk, query)
    probe = [next(few.plan.groups(0)).part(0, 1)]

    def change(way: Way) -> torch.Tensor:
        return (few.run(way).probed(probe, query.mu)[0, : few.rows].double() - few.output(way)).cpu()

    plain, exact = change(Way.PLAIN), change(Way.FLOAT32)
    if not exact.isfinite().all():
        exact = change(Way.FLOAT64)
    output = few.output(Way.PLAIN).double().cpu()
    # Two libraries round the unprobed pass apart as two probes would, which makes a second sample.
    error = max(
        (plain - exact).norm(), (output - few.output(Way.FLOAT32).cpu()).norm(), _LEAST_ROUNDING * output.norm()
    )
    return float(error / output.norm()) if error < allowed * exact.norm() and output.any() else None


def plain_errors(chunk: Chunk, rounding: float) -> torch.Tensor:
    """The `squares` that rounding adds to one probe's differences. Each row rounds by its own size."""
    query, output = chunk.plan.query, chunk.output(Way.PLAIN).double()
    rows = output.reshape(len(output), -1)
    size = rounding * rows.square().mean(1, keepdim=True).sqrt()
    patterns = math.ceil(_PATTERNS / len(rows))
    noise = signs(range(patterns), "rounding", rows.numel(), device=rows.device).reshape(-1, *rows.shape) * size
    one_side = float(chunk.loss_changes(Way.PLAIN, (rows + noise).view(-1, *output.shape)).square().sum()) / patterns
    # The sum of two sides has the unprobed pass's rounding twice over.
    return one_side * torch.tensor([1 + query.central, 3][: 1 + query.curvature], dtype=torch.float64)
