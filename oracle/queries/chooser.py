"""The one place that decides how probes are answered: by the fastest way that is exact enough, as measured.

Differences in float32 are the reference. 16 bits and plain passes must first pass an audit against them. A probe that
a way loses goes on to the next: to float32, and then to plain passes in float64.
"""

import functools
import itertools
import logging
import math
import threading
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch

from ...core.probes import WeightCoordinates, WeightDirections
from ...core.query import Answer
from ..difference.engine import DifferencePass
from ..difference.kernels import Kernels
from ..engine import Group, Stack
from . import audits
from .chunk import Chunk, Found, Part, Way

T = TypeVar("T")
log = logging.getLogger(__name__)

# The promised bounds on the norm of the error, relative to that of the differences.
TOLERANCE = {torch.bfloat16: 2e-2, torch.float16: 5e-3, torch.float32: 1e-3}
# Errors are estimated from few probes, so less is allowed than is promised.
_NARROW_MARGIN, _PLAIN_MARGIN = 0.8, 0.5
# A first audit, or a first try of another way, waits until the job is so many times its size.
_FIRST_CHECK = 12
# After that, each recurs once the job has run for so many times as long as it took.
_RECURRENCE = 100
_TRIES = 2
_MOST_RECORDS = 1024
_ALL_IN_FLOAT32 = audits.Verdict({})


@dataclass
class _Timing:
    """The last few seconds that a way took for each row of its unprobed pass, and for each evaluation."""

    setups: deque[float] = field(default_factory=lambda: deque(maxlen=3))
    rates: deque[float] = field(default_factory=lambda: deque(maxlen=3))
    due: float = 0.0


@dataclass
class _Record:
    """What is known about one kind of query. Its clock is `seconds`, the time that has gone on such queries."""

    seconds: float = 0.0
    evaluations: int = 0
    narrow: audits.NarrowAudits = field(default_factory=audits.NarrowAudits)
    narrow_due: float = math.inf
    narrow_rests: float = 0.0  # until when, while plain passes serve
    fragile: bool = False  # of the last pass
    rounding: float | None = None
    rounding_due: float = 0.0
    timings: dict[Way, _Timing] = field(default_factory=dict)
    kernels: int = 0  # how many the model had been given when the timings were taken


class Chooser:
    """For one model. `answered` counts the evaluations that each way gave.

    `narrow` is the type that changes may be carried in. Unless the owner has `fixed` the way, plain passes may stand
    in for differences, and float32 for 16 bits that are slower.
    """

    def __init__(self, narrow: torch.dtype, fixed: bool, agreed: Hashable) -> None:
        """`agreed` is a shape of rows for which the two engines are known to agree."""
        self.narrow, self.fixed = narrow, fixed
        self.answered: Counter[Way] = Counter()
        self._records: OrderedDict[Hashable, _Record] = OrderedDict()
        self._agreed: OrderedDict[Hashable, None] = OrderedDict({agreed: None})
        self._lock = threading.Lock()

    @property
    def shares(self) -> dict[Way, float]:
        return {way: count / self.answered.total() for way, count in self.answered.items() if count}

    def choice(self, chunk: Chunk) -> "Choice":
        plan = chunk.plan
        if plan.engine is not plan.model.difference:
            return Choice(self, chunk, None)
        shapes = tuple(sorted((name, tuple(x.shape[1:])) for name, x in chunk.inputs.items()))
        if shapes not in self._agreed and not audits.engines_agree(chunk):
            # That may be so of these rows alone, so it is not remembered.
            _warn_once(plan.model.description.name, shapes)
            return Choice(self, chunk, None)
        kind = _kind(chunk)
        with self._lock:
            _recalled(self._agreed, shapes, lambda: None)
            record = _recalled(self._records, kind, _Record)
        return Choice(self, chunk, record)


@functools.lru_cache(_MOST_RECORDS)
def _warn_once(model: str, shapes: Hashable) -> None:
    log.warning("torch and ONNX Runtime disagree about %s on rows of %s, which take the general path", model, shapes)


def _recalled(cache: OrderedDict[Hashable, T], key: Hashable, make: Callable[[], T]) -> T:
    cache[key] = cache.pop(key) if key in cache else make()
    if len(cache) > _MOST_RECORDS:
        cache.popitem(last=False)
    return cache[key]


def _kind(chunk: Chunk) -> Hashable:
    """Queries of one kind have about the same errors and speeds. No caller's queries vouch for another's.

    Express queries are kinds of their own, so that only one thread at a time works on a record.
    """
    query, probes = chunk.plan.query, chunk.plan.query.probes
    assert probes is not None
    step = query.mu
    moved: Hashable = getattr(probes, "input", None)
    if isinstance(probes, WeightDirections):
        step, moved = step * max(probes.scales.values(), default=1), (*probes.scales, probes.rank)
    floats = [x for x in chunk.inputs.values() if x.is_floating_point()]
    largest = max((max(float(x.amax()), -float(x.amin())) for x in floats), default=0)
    values = sum(x.numel() for x in chunk.inputs.values())
    sizes = _bucket(step, 10), _bucket(largest, 16), _bucket(values, 4)
    asker = chunk.plan.caller, chunk.plan.express
    return asker, type(probes).__name__, moved, query.loss, query.per_row, query.curvature, sizes


def _bucket(size: float, ratio: int) -> int | None:
    return round(math.log(size, ratio)) if size > 0 else None


class Choice:
    """The ways that one chunk's probes take. With no `record`, there is only the plain one."""

    def __init__(self, chooser: Chooser, chunk: Chunk, record: _Record | None) -> None:
        self._chooser, self._chunk, self._plan = chooser, chunk, chunk.plan
        self._query = chunk.plan.query
        self._record, self._only_plain = record or _Record(), record is None
        self._tolerance = self._query.tolerance or TOLERANCE[chooser.narrow]
        # A few audited probes cannot show that 16 bits do better than they are promised to.
        self._may_be_narrow = chooser.narrow != torch.float32 and self._tolerance >= TOLERANCE[chooser.narrow]
        self._left = len(self._query.probes or ())
        self._verdict: audits.Verdict | None = None
        self._audited = False
        self._rounding = 0.0
        self._plain_errors: torch.Tensor | None = None
        self._slack = torch.zeros((), dtype=torch.float64)
        self._way = Way.PLAIN if self._only_plain else self._choose() if self._left else Way.FLOAT32

    def unprobed(self) -> Answer:
        return self._chunk.unprobed(self._way)

    def stack(self, group: Group) -> int:
        """The most probes in a stack that has some of this group's."""
        return self._chunk.run(self._way).stack(group)

    def differences(self, stack: Stack) -> torch.Tensor:
        """float64 [probes, sides, rows], or their sums over the rows."""
        count = sum(group.count for group in stack)
        if self._only_plain:
            self._chooser.answered[Way.PLAIN] += count * self._chunk.rows
            return self._chunk.differences([Part(stack, Way.PLAIN)]).differences
        self._chunk.run(self._way)
        began = time.perf_counter()
        found, ways = self._by_plain_passes(stack) if self._way is Way.PLAIN else self._by_rules(stack)
        for way in (Way.FLOAT32, Way.FLOAT64):
            self._repair(stack, found, ways, way)
        self._note(count, time.perf_counter() - began)
        for way, probes in Counter(ways).items():
            self._chooser.answered[way] += probes * self._chunk.rows
        self._left -= count
        if self._left > 0:
            self._way = self._choose()
        return found.differences

    def _choose(self) -> Way:
        may_be_plain = self._may_be_plain
        plain_first = may_be_plain and self._prefers_plain()
        if plain_first and self._plain_is_exact():
            return Way.PLAIN
        verdict = self._narrow_verdict()
        if verdict is None and may_be_plain and not plain_first and self._plain_is_exact():
            return Way.PLAIN
        return Way.NARROW if verdict and verdict.scales else Way.FLOAT32

    @functools.cached_property
    def _may_be_plain(self) -> bool:
        """A coordinate costs the rules only a fraction of a pass. A runtime on the CPU is no rival to a GPU."""
        is_elsewhere = self._plan.model.general.device != self._plan.engine.device
        return not (self._chooser.fixed or is_elsewhere or isinstance(self._query.probes, WeightCoordinates))

    @property
    def _kernels(self) -> Kernels:
        assert self._plan.model.difference is not None
        return self._plan.model.difference.kernels

    @functools.cached_property
    def _groups(self) -> list[Group]:
        return [group for group in self._plan.groups(self._chunk.first_row) if group.count]

    def _affords(self, evaluations: int) -> bool:
        """Whether the job, with this query, is large enough for a first check of this size."""
        return self._record.evaluations + self._query.rows * len(self._query.probes or ()) >= _FIRST_CHECK * evaluations

    def _prefers_plain(self) -> bool:
        record, chunk = self._record, self._chunk
        if record.kernels != self._kernels.delivered:
            record.kernels, record.timings = self._kernels.delivered, {}
        rival = Way.NARROW if (verdict := self._known_verdict()) is None or verdict.scales else Way.FLOAT32
        timings = {way: record.timings.setdefault(way, _Timing()) for way in (Way.PLAIN, rival)}
        if len(timings[Way.PLAIN].rates) < _TRIES:
            return True
        if len(timings[rival].rates) < _TRIES:
            return not self._affords(chunk.rows * min(self._left, audits.AUDITED) // 2)
        # The way that is not in use is tried again now and then.
        if due := [way for way, timing in timings.items() if timing.due <= record.seconds]:
            return due[0] is Way.PLAIN

        def seconds(way: Way) -> float:
            setup = 0 if chunk.has_pass(way) else min(timings[way].setups, default=0)
            return setup + min(timings[way].rates) * self._left

        return seconds(Way.PLAIN) <= seconds(rival)

    def _plain_is_exact(self) -> bool:
        record = self._record
        if record.rounding_due <= record.seconds and self._affords(audits.audited_rows(self._chunk)):
            # The first audit also opens the runtime's session, so it says little about the next one's time.
            began, factor = time.perf_counter(), _RECURRENCE if record.rounding_due else _FIRST_CHECK
            with self._kernels.uncounted():
                record.rounding = audits.plain_rounding(self._chunk, _PLAIN_MARGIN * self._tolerance)
            record.rounding_due = record.seconds + factor * (time.perf_counter() - began)
        self._rounding = record.rounding or 0.0
        return record.rounding is not None

    def _known_verdict(self) -> audits.Verdict | None:
        narrow = self._record.narrow
        is_slower = narrow.far_slower and not self._chooser.fixed
        if not self._may_be_narrow or self._record.fragile or is_slower:
            return _ALL_IN_FLOAT32
        if narrow.may_be_far_slower and not self._chooser.fixed:
            return None
        self._verdict = self._verdict or narrow.verdict(self._groups, _NARROW_MARGIN * self._tolerance)
        return self._verdict

    def _is_fragile(self) -> bool:
        run = self._chunk.run(Way.FLOAT32)
        self._record.fragile = isinstance(run, DifferencePass) and run.fragile
        return self._record.fragile

    def _narrow_verdict(self) -> audits.Verdict | None:
        """After an audit, if one is due. None: it is too soon to say."""
        if not self._may_be_narrow:
            return _ALL_IN_FLOAT32
        record, verdict = self._record, self._known_verdict()
        probes = len(self._query.probes or ())
        # Beside plain passes, an audit may take far longer than its evaluations suggest.
        is_resting = record.rounding is not None and record.seconds < record.narrow_rests
        is_open = (verdict is None or verdict.close) and not is_resting
        is_wanted = is_open and self._affords(
            record.narrow.evaluations + min(probes, audits.AUDITED) * self._chunk.rows
        )
        # A second audit of so few probes would only repeat the first.
        is_new = not self._audited or probes > audits.AUDITED
        is_due = is_new and (is_wanted or record.narrow_due <= record.seconds)
        # Plain passes may answer meanwhile, so the rules' own unprobed pass is not run before it is needed.
        if verdict is None and not is_due:
            return None
        if self._is_fragile():
            return _ALL_IN_FLOAT32
        if is_due:
            began = time.perf_counter()
            with self._kernels.uncounted():
                record.narrow.audit(self._chunk, self._groups, self._chooser.narrow, afresh=not is_wanted)
            seconds = time.perf_counter() - began
            record.narrow_due = record.seconds + _RECURRENCE * seconds
            record.narrow_rests = record.seconds + _FIRST_CHECK * seconds
            self._audited, self._verdict = True, None
        return self._known_verdict()

    def _by_plain_passes(self, stack: Stack) -> tuple[Found, list[Way]]:
        """The differences stand only while they are large beside their rounding. Else all count as lost."""
        began, record = time.perf_counter(), self._record
        found = self._chunk.differences([Part(stack, Way.PLAIN)])
        bearable = (_PLAIN_MARGIN * self._tolerance) ** 2 * audits.squares(found.differences, self._query)
        if self._plain_errors is None:
            self._plain_errors = audits.plain_errors(self._chunk, self._rounding)
        slack = self._slack + (bearable - self._plain_errors).sum(0)
        if (slack >= 0).all():  # which a NaN fails
            self._slack = slack
        else:
            found.lost.fill_(True)
            record.rounding, record.rounding_due = None, record.seconds + _FIRST_CHECK * (time.perf_counter() - began)
        return found, [Way.PLAIN] * len(found.lost)

    def _by_rules(self, stack: Stack) -> tuple[Found, list[Way]]:
        scales = self._verdict.scales if self._verdict and self._way is Way.NARROW else {}
        starts = itertools.accumulate((group.count for group in stack), initial=0)
        alike: dict[float | None, list[tuple[Group, int]]] = {}
        for group, start in zip(stack, starts, strict=False):
            alike.setdefault(scales.get(group.names), []).append((group, start))
        parts = [
            Part([group for group, _ in some], Way.NARROW if scale else Way.FLOAT32, scale or 1.0)
            for scale, some in alike.items()
        ]
        found = self._chunk.differences(parts)
        if len(parts) > 1:
            order = torch.cat([torch.arange(start, start + g.count) for some in alike.values() for g, start in some])
            found = Found(*(column[order.argsort()] for column in found))
        ways = [Way.NARROW if group.names in scales else Way.FLOAT32 for group in stack for _ in range(group.count)]
        return found, ways

    def _repair(self, stack: Stack, found: Found, ways: list[Way], way: Way) -> None:
        """Answer the lost probes again by this way, unless it has just lost them."""
        places = [place for place in found.lost.nonzero()[:, 0].tolist() if ways[place] is not way]
        if places:
            again = self._chunk.differences([Part(stack if len(places) == len(ways) else _picked(stack, places), way)])
            found.differences[places], found.lost[places] = again.differences, again.lost
            for place in places:
                ways[place] = way

    def _note(self, probes: int, seconds: float) -> None:
        record, chunk = self._record, self._chunk
        timing = record.timings.setdefault(self._way, _Timing())
        timing.rates.append(seconds / (probes * chunk.rows))
        if setup := chunk.setup.pop(Way.PLAIN if self._way is Way.PLAIN else Way.FLOAT32, 0.0):
            timing.setups.append(setup / chunk.rows)
        record.seconds += seconds + setup
        record.evaluations += probes * chunk.rows
        timing.due = record.seconds + _RECURRENCE * (seconds + chunk.rows * min(timing.setups, default=0))
        self._kernels.spent(seconds + setup)


def _picked(stack: Stack, places: Sequence[int]) -> Stack:
    singles = [(group, number) for group in stack for number in range(group.count)]
    return [group.part(number, number + 1) for group, number in (singles[place] for place in places)]
