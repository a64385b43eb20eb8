"""Timing cells, with the settings that an owner gets by default. Each first runs as a job would, on another batch."""

import contextlib
import copy
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch import nn

from ...client import DataOptions, RemoteModel, connect
from ...client.data import Data, labelled_rows
from ...client.estimating.shares import root_counts
from ...oracle import serve
from ...oracle.difference.compiler import compiler
from ...oracle.hardware import Hardware
from ...oracle.model import Model
from ...oracle.queries.chunk import Way
from ...protos.errors import InvalidArgument, TimedOut
from ..networks import ResNet
from . import private
from .cells import TRAINED, Cell
from .mix import convolutions_alone, standard_mix, thinned
from .models import MODELS
from .plain import Graph, Loop, Plain, Runtime
from .timing import Timed, least_seconds, once
from .work import ByCentralDirections, ByCoordinates, ByDirections, ByInputs, Losses, Votes, Work

_BASELINE_SECONDS, _FEWEST_PASSES = 3.0, 24
_CHECKED = 8
# A job is timed from its 30th second, or sooner once it has had time to ask for kernels and to try them.
WARM_SECONDS, _SETTLING_SECONDS = 30.0, 2.0

# From a number of rows and a seed, to inputs and labels.
Batches = Callable[[int, int], tuple[torch.Tensor, torch.Tensor]]


@dataclass(frozen=True)
class Trained:
    """A trained classifier with one input, and labelled data for it."""

    file: Path
    data: Data
    reading: DataOptions

    def batches(self, model: RemoteModel) -> Batches:
        if len(model.description.inputs) > 1 or not model.description.classes:
            raise InvalidArgument(f"{self.file} must be a classifier with one input; `bench model` takes any other")
        rows = labelled_rows(self.data, model.description, self.reading)

        def batch(count: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
            taken = rows.take(torch.randint(len(rows), (count,), generator=torch.Generator().manual_seed(seed)))
            assert taken.targets is not None
            return next(iter(taken.inputs.values())), taken.targets

        return batch


def measure(
    cells: Sequence[Cell], folder: Path, trained: Trained | None, seed: int, options: Mapping[str, Any]
) -> Iterator[Timed]:
    """`folder` holds the models' files, and `options` go to `serve`."""
    hardware = Hardware.choose(options.get("device") or "auto", None)
    for name, some in itertools.groupby(cells, lambda cell: cell.model):
        own = trained if name == TRAINED else None
        if own:
            net, file = None, own.file
        else:
            file = MODELS[name].file(net := MODELS[name].network(), folder / f"{name}.onnx")
        settings = {"tunable": () if not own and MODELS[name].int8 else "*"}
        settings |= {key: value for key, value in options.items() if value is not None}
        with serve(file, **settings) as server, connect(server.address) as model:
            batches = own.batches(model) if own else MODELS[name].batch
            served = _Served(net, file, batches, server.address, next(iter(server.models.values())), model, hardware)
            for cell in some:
                if cell.work == "private":
                    timed = private.timed(cell, hardware, served.hidden.general.device)
                else:
                    timed = served.timed(cell, seed)
                yield replace(timed, transfer=_transfer(batches(cell.rows, 0)[0]))


def _transfer(x: torch.Tensor) -> float:
    declared = f"{'float' if x.is_floating_point() else 'int64'}[n, {', '.join(map(str, x.shape[1:]))}]"
    first = "f = Flatten(x) i = Constant<value_ints = [0, 1]>() g = Gather<axis = 1>(f, i) y = Cast<to = 1>(g)"
    text = f'<ir_version: 9, opset_import: ["" : 20]> g ({declared} x) => (float[n, 2] y) {{ {first} }}'
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(onnx.parser.parse_model(text), file := Path(folder, "idle.onnx"))
        with serve(file, output_kind="logits", device="cpu") as server, connect(server.address) as model:
            return least_seconds(lambda: model.predict(x))[0]


@dataclass(frozen=True)
class _Sample:
    """A baseline's time is linear in its passes, so a long one is `run` on evenly spaced ones."""

    run: Callable[[], object]
    unprobed_seconds: float
    times: float

    def whole(self, seconds: float) -> float:
        return self.unprobed_seconds + (seconds - self.unprobed_seconds) * self.times


@dataclass(frozen=True)
class _Served:
    net: nn.Sequential | ResNet | None
    file: Path
    batches: Batches
    address: str
    hidden: Model
    model: RemoteModel
    hardware: Hardware

    def timed(self, cell: Cell, seed: int) -> Timed:
        work, chooser = self._work(cell, seed), self.hidden.chooser
        (x, y), other = (self.batches(cell.rows, 2 * seed + number) for number in (1, 2))
        answers: list[torch.Tensor] = []

        def ask() -> None:
            chooser.answered.clear()
            answers.append(work.asked(self.model, x, y))

        self._warm_up(work, *other, whole=cell.work == "mix")
        first = once(ask)
        # A baseline that shared the cores with the compiler would look slow.
        while compiler().busy:
            time.sleep(0.1)
        # Each tensor that can be fed costs the runtime some folding. A session for each would feed only one.
        fed = work.in_one_tensor() if isinstance(work, ByCoordinates) else work
        samples = {"runtime": self._baseline(self._runtime(fed), self.hidden.general.device, fed, x, y)}
        if self.hidden.difference is not None:
            samples["loop"] = self._baseline(self._loop(torch.float32), self.hardware.device, work, x, y)
        if cell.work == "mix":
            assert isinstance(self.net, ResNet) and isinstance(work, ByCoordinates)
            run, probes = convolutions_alone(self.net, work.coordinates, cell.rows, chooser.narrow, self.hardware)
            samples["convolutions"] = _Sample(run, 0.0, work.count / probes)
        oracle, *sampled = least_seconds(ask, *(sample.run for sample in samples.values()))
        seconds = {name: sample.whole(own) for (name, sample), own in zip(samples.items(), sampled, strict=True)}
        errors = self._errors(work, answers[-1], x, y) if "loop" in samples and work.subtracts else (None, None)
        return Timed(
            cell=cell.name,
            passes=work.count,
            oracle=min(oracle, first),
            loop=seconds.get("loop"),
            runtime=seconds["runtime"],
            error=errors[0],
            loop_error=errors[1],
            narrow_share=chooser.shares.get(Way.NARROW, 0.0),
            plain_share=chooser.shares.get(Way.PLAIN, 0.0) if work.subtracts else 0.0,
            first=first if cell.work == "mix" else None,
            convolutions=seconds.get("convolutions"),
        )

    def _warm_up(self, work: Work, x: torch.Tensor, y: torch.Tensor, whole: bool) -> None:
        """Ask again and again, until the job's 30th second cuts a query short. Unless `whole`, it may end sooner."""
        if not work.subtracts or self.hidden.difference is None:
            work.some(min(work.count, _FEWEST_PASSES)).asked(self.model, x, y)
            return
        began = compiling = time.monotonic()
        with contextlib.suppress(TimedOut):
            while (now := time.monotonic()) < began + WARM_SECONDS:
                compiling = now if compiler().busy else compiling
                if not whole and now > compiling + _SETTLING_SECONDS:
                    break
                with connect(self.address, deadline=max(0.5, began + WARM_SECONDS - now)) as model:
                    work.asked(model, x, y)

    def _work(self, cell: Cell, seed: int) -> Work:
        generator = torch.Generator().manual_seed(seed)
        if cell.work == "mix":
            assert isinstance(self.net, ResNet)
            return ByCoordinates(thinned(standard_mix(self.net, generator), cell.passes))
        if cell.work == "coordinates":
            sizes = {name: tensor.size for name, tensor in self.model.description.tunable.items()}
            counts = root_counts(sizes, max(cell.passes, 8 * len(sizes)), sizes)
            drawn = {name: torch.randperm(size, generator=generator)[: counts[name]] for name, size in sizes.items()}
            return ByCoordinates(thinned(drawn, cell.passes))
        if cell.work == "inputs":
            return ByInputs(cell.passes, self.model.description.inputs[0].name)
        kinds: dict[str, Callable[[int], Work]] = {"directions": ByDirections, "central": ByCentralDirections}
        kinds |= {"losses": Losses, "votes": Votes}
        return kinds[cell.work](cell.passes)

    def _loop(self, dtype: torch.dtype) -> Plain:
        if self.net is not None:
            return Loop(copy.deepcopy(self.net).to(self.hardware.device, dtype))
        assert self.hidden.difference is not None
        return Graph(self.hidden.difference.program, dtype)

    def _runtime(self, work: Work) -> Runtime:
        device, fed = self.hidden.general.device, work.moves(self.model.description.tunable)
        # The runtime's CUDA provider has no batch norm that uses the batch's statistics, so it gets the oracle's.
        rewritten = device.type == "cuda" and self.net is not None and self.net.training
        graph = ir.serde.serialize_model(self.hidden.prepared.runtime) if rewritten else onnx.load(self.file)
        return Runtime(graph, fed, device)

    def _baseline(self, plain: Plain, device: torch.device, work: Work, x: torch.Tensor, y: torch.Tensor) -> _Sample:
        def running(count: int) -> Callable[[], object]:
            """On the oracle's own thread, so that both have its settings of malloc and TF32."""
            some = work.some(count)
            return lambda: self.hardware.compute(
                torch.no_grad()(lambda: some.passes(plain, x.to(device), y.to(device)))
            )

        few = min(work.count, 2)
        each = min(once(running(few)) for _ in range(2)) / (few + 1)
        count = min(work.count, max(_FEWEST_PASSES, int(_BASELINE_SECONDS / each)))
        fixed = min(once(running(0)) for _ in range(3)) if count < work.count else 0.0
        return _Sample(running(count), fixed, work.count / count)

    def _errors(self, work: Work, found: torch.Tensor, x: torch.Tensor, y: torch.Tensor) -> tuple[float, float]:
        """The oracle's and the loop's, on a few of the probes."""
        device, some = self.hardware.device, work.some(min(work.count, _CHECKED))

        @torch.no_grad()
        def loop(dtype: torch.dtype) -> torch.Tensor:
            rows = x.to(device, dtype if x.is_floating_point() else x.dtype)
            return some.passes(self._loop(dtype), rows, y.to(device))

        exact, plain = self.hardware.compute(lambda: (loop(torch.float64), loop(torch.float32)))
        found = thinned({"": found}, some.count)[""] if isinstance(work, ByCoordinates) else found[: some.count]
        return float((found - exact).norm() / exact.norm()), float((plain - exact).norm() / exact.norm())
