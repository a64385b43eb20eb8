"""How a checked query will be run: the engine whose memory it needs, and how many rows go at once."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch

from ...core.offset import with_scales
from ...core.probes import InputProbes, Probes, WeightDirections
from ...core.query import Query
from ...protos.errors import TooLarge, WrongShape
from ..difference.engine import DifferenceEngine
from ..engine import Group, evenly, groups
from ..general import GeneralEngine
from ..model import Model
from ..mounting import Mount

_MOST_ROWS = 16_384


@dataclass
class Effort:
    """The evaluations that have been computed for a query, whether or not they have been sent."""

    evaluations: int = 0


@dataclass(frozen=True)
class Plan:
    """`chunk` is a number of rows. `caller` is the key that asks.

    A `light` query may run beside others, and an `express` one does. While `hurried` says so, short queries are waiting
    for this one's turns, which should therefore be short too. A `tight` one takes most of a CPU's memory setting.
    """

    model: Model
    query: Query
    engine: DifferenceEngine | GeneralEngine
    chunk: int
    mount: Mount
    kept_bytes_a_row: int
    caller: str
    light: bool
    tight: bool
    express: bool = False
    hurried: Callable[[], bool] = bool
    effort: Effort = field(default_factory=Effort)

    @property
    def probes_front_ends(self) -> bool:
        return _probes_front_ends(self.query, self.mount)

    def groups(self, first_row: int) -> Iterator[Group]:
        """The probes by the graph's own names. Seeded signs stay keyed by the name that the caller knows."""
        for group in groups(self.query.probes, first_row) if self.query.probes is not None else ():
            yield _renamed(group, self.model.real_names) if self.model.real_names else group


def _renamed(group: Group, real: Mapping[str, str]) -> Group:
    shown, source = {real.get(name, name): name for name in group.names}, group.source
    renamed = None if source is None else lambda some, name, x: source(some, shown[name], x)
    return replace(group, names=tuple(shown), source=renamed)


def plan(model: Model, query: Query, mount: Mount | None = None, caller: str = "") -> Plan:
    """Choose the engine and the rows to run at once. What cannot be done is refused here, before it is charged."""
    if isinstance(query.probes, WeightDirections):
        query = replace(query, probes=with_scales(query.probes, model.description))
    mount = mount or model.mounts[""]
    plain = query.probes is None or _probes_front_ends(query, mount)
    engine = model.general if plain else model.difference or model.general
    facts, fixed = model.prepared.survey, model.prepared.trial.fixed_rows
    row = facts.row_sizes(query.inputs)
    sizes = row.largest, 0 if plain else math.ceil(model.kept_per_row * row.growth) + row.excess
    fitting = engine.hardware.rows_that_fit(*sizes, probed=query.probes is not None)
    together = 1 if facts.independent_rows else query.rows
    if fixed and together > 1 and query.rows != fixed:
        raise WrongShape(f"the model mixes its rows, and takes exactly {fixed} of them")
    if together > fitting:
        # The exact figure would tell the size of the hidden activations.
        most = f"send at most {1 << fitting.bit_length() - 1:,} rows" if fitting else "send smaller rows"
        why = "the model's rows depend on one another, and this many" if fitting else "rows of this size"
        raise TooLarge(f"{why} do not fit in the oracle's memory; {most}")
    best = engine.hardware.rows(*sizes, *_sharing(model, query.probes))
    chunk = min(best, _MOST_ROWS) if facts.independent_rows else query.rows
    rows = query.rows * max(query.draws, query.label_draws)
    # The rules may keep a copy of each value in 16 bits.
    kept_bytes = sizes[1] * (4 if model.chooser.narrow == torch.float32 else 6)
    chunk = fixed or next(evenly(rows, chunk)).stop
    waits = isinstance(engine, DifferenceEngine) and engine.kernels.waits
    light = not waits and engine.hardware.is_light(_values_touched(model, query, chunk, row.total))
    tight = engine.device.type == "cpu" and 3 * chunk >= fitting
    return Plan(model, query, engine, chunk, mount, kept_bytes, caller, light, tight)


def _values_touched(model: Model, query: Query, chunk: int, values_a_row: int) -> int:
    """A measure of a query's work: about how many values it makes, and how many weights it reads."""
    facts = model.prepared.survey
    evaluations = query.evaluations + (model.prepared.trial.fixed_rows or query.rows)  # with the unprobed pass
    reads = math.ceil(query.rows * max(query.draws, query.label_draws) / chunk)
    if facts.recurrent:
        reads = evaluations * max(max(x.shape[1:], default=1) for x in query.inputs.values())
    elif isinstance(query.probes, WeightDirections):
        reads *= 1 + len(query.probes)
    return evaluations * values_a_row + reads * facts.weights + query.offset.work(model.description)


def _sharing(model: Model, probes: Probes | None) -> tuple[int, int]:
    """How many probes of a group can share their products, and the values that each makes anew for every chunk."""
    if isinstance(probes, WeightDirections):
        return 1, sum(model.description.tunable[name].size for name in probes.scales)
    return 1 if probes is None else len(probes) // max(1, sum(group.count > 0 for group in groups(probes, 0))), 0


def _probes_front_ends(query: Query, mount: Mount) -> bool:
    return isinstance(query.probes, InputProbes) and any(f.input == query.probes.input for f in mount.front_ends)
