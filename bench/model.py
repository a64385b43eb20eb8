"""How exact and how fast the oracle is on one model file, against one pass for each probe."""

import dataclasses
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..client import DataOptions, MeZO, RemoteModel, SparseCGE, connect, root_shares
from ..client.data import Batch, Data, labelled_rows
from ..client.training import Setting
from ..core.probes import WeightCoordinates
from ..core.progress import Reporter, Watcher
from ..core.storage import PathLike
from ..core.validation.moves import MU_RANGE
from ..oracle import serve
from ..oracle.model import Model
from ..oracle.queries.chunk import Way
from ..protos.errors import InvalidArgument
from .speed import Coordinates, thinned
from .speed.plain import Graph
from .speed.work import places

WAYS = ("auto", "float32", "float16", "bfloat16", "general")


@dataclass(frozen=True)
class Row:
    """`error` is the norm of the error over all probes, relative to that of the float64 differences."""

    way: str
    mu: float
    error: float
    probes_a_second: float
    narrow_share: float = 0.0


@dataclass(frozen=True)
class Measured:
    device: str
    probes: int
    rows: list[Row]
    mezo_step_bytes: int
    batch_bytes: int


def measure(
    source: PathLike,
    data: Data,
    options: DataOptions,
    rows: int,
    probes: int,
    mus: Sequence[float],
    ways: Sequence[str],
    progress: Watcher | None,
    settings: Mapping[str, Any],
) -> Measured:
    """A way is a precision of the difference path, or "general". Each is timed from cold, with default compiling."""
    tell = Reporter(progress)
    if unknown := [way for way in ways if way not in WAYS]:
        raise InvalidArgument(f"there is no way {unknown[0]!r}; there are {', '.join(WAYS)}")
    if not all(MU_RANGE[0] <= mu <= MU_RANGE[1] for mu in mus):
        raise InvalidArgument(f"mu must lie from {MU_RANGE[0]:g} to {MU_RANGE[1]:g}")
    with serve(source, path="difference", **settings) as server, connect(server.address) as model:
        served, about = next(iter(server.models.values())), model.description
        all_rows = labelled_rows(data, about, options)
        batch = all_rows.take(torch.linspace(0, len(all_rows) - 1, rows).long())
        sizes = {name: tensor.size for name, tensor in about.tunable.items()}
        chosen = SparseCGE(model.zero_offset(), shares=root_shares(sizes, 2 * probes)).choose(0)
        assert isinstance(chosen, WeightCoordinates) and batch.targets is not None
        coordinates = thinned(dict(chosen.indices), probes)
        tell("one pass a probe, in float64")
        exact = {mu: passes(served, batch, coordinates, mu, torch.float64) for mu in mus}
        tell("the loop")
        loop = functools.partial(passes, served, batch, coordinates, dtype=torch.float32)
        found, step_bytes = [_row("loop", mus[0], exact, loop)], _mezo_step_bytes(model, batch)
        del loop, served

    for way in ways:
        tell(f"through gRPC: {way}")
        chosen_way = {"path": "general"} if way == "general" else {"path": "difference", "precision": way}
        with serve(source, **chosen_way, **settings) as server, connect(server.address) as model:
            chooser = next(iter(server.models.values())).chooser
            for mu in mus:
                chooser.answered.clear()
                row = _row(way, mu, exact, functools.partial(_asked, model, batch, coordinates))
                found.append(dataclasses.replace(row, narrow_share=chooser.shares.get(Way.NARROW, 0.0)))
    batch_bytes = sum(x.nbytes for x in (*batch.inputs.values(), batch.targets))
    return Measured(about.device, len(exact[mus[0]]), found, step_bytes, batch_bytes)


def _asked(model: RemoteModel, batch: Batch, coordinates: Coordinates, mu: float) -> torch.Tensor:
    assert batch.targets is not None
    return torch.cat([*model.differences(batch.inputs, batch.targets, coordinates=coordinates, mu=mu).values()])


def passes(model: Model, batch: Batch, coordinates: Coordinates, mu: float, dtype: torch.dtype) -> torch.Tensor:
    """Mean differences, by subtracting the losses of two passes."""
    engine = model.difference
    assert engine is not None and batch.targets is not None

    loss = functools.partial(next(iter(model.losses.values())), model.prepared.head)

    def run() -> torch.Tensor:
        assert batch.targets is not None
        graph, targets = Graph(engine.program, dtype), batch.targets.to(engine.device)
        inputs = {n: x.to(engine.device, dtype if x.is_floating_point() else x.dtype) for n, x in batch.inputs.items()}
        (output, again), losses = graph.restarting(inputs), []
        for name, indices in coordinates.items():
            weight = graph.weights[name]
            for index in places(indices, weight):
                kept = weight[index].clone()
                weight[index] += mu
                losses.append(loss(again(name), targets).mean())
                weight[index] = kept
        return (torch.stack(losses) - loss(output, targets).mean()).cpu()

    return engine.hardware.compute(run)


def _row(way: str, mu: float, exact: Mapping[float, torch.Tensor], run: Callable[[float], torch.Tensor]) -> Row:
    began = time.perf_counter()
    differences = run(mu)
    rate = len(differences) / (time.perf_counter() - began)
    return Row(way, mu, float((differences - exact[mu]).norm() / exact[mu].norm()), rate)


def _mezo_step_bytes(model: RemoteModel, batch: Batch) -> int:
    """Of the third step, which like all later ones refers to an offset that the oracle holds."""
    rows = len(next(iter(batch.inputs.values())))
    learner = MeZO(rows=rows, directions=1).learner(Setting(model, "", None, rows, lambda *_: batch, 0))
    for step in range(3):
        before = model.backend.meter.bytes_sent
        learner.measure(model, batch, step)
        learner.update(step, 1000)
    return model.backend.meter.bytes_sent - before
