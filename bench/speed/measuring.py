"""Timing cells. Each is warmed up on another batch, and then run with the settings that an owner gets by default."""

import copy
import itertools
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch import nn

from ...client import RemoteModel, connect
from ...client.estimating.shares import root_counts
from ...oracle import serve
from ...oracle.hardware import Hardware
from ...oracle.model import Model
from ..networks import ResNet
from . import private
from .cells import Cell
from .mix import bandwidth_limit, standard_mix, thinned
from .models import MODELS
from .plain import Loop, Plain, Runtime
from .timing import Timed, least_seconds, once
from .work import ByCoordinates, ByDirections, ByInputs, Losses, Votes, Work

_BASELINE_SECONDS, _FEWEST_PASSES = 3.0, 24
_CHECKED = 8
_AUDIT_SECONDS = 60


def measure(cells: Sequence[Cell], folder: Path, seed: int, options: Mapping[str, Any]) -> Iterator[Timed]:
    """`folder` holds the models' files, and `options` go to `serve`."""
    hardware = Hardware.choose(options.get("device") or "auto", None)
    for (name, compiled), some in itertools.groupby(cells, lambda cell: (cell.model, cell.work == "mix")):
        subject = MODELS[name]
        file = subject.file(net := subject.network(), folder / f"{name}.onnx")
        # The mix stands for a job of hours, in which the oracle soon compiles its kernels.
        settings = {"tunable": () if subject.int8 else "*", "compile": "always" if compiled else "auto"}
        settings |= {key: value for key, value in options.items() if value is not None}
        with serve(file, **settings) as server, connect(server.address) as model:
            served = _Served(net, file, server.models[name], model, hardware)
            for cell in some:
                if cell.work == "private":
                    timed = private.timed(cell, hardware, served.hidden.general.device)
                else:
                    timed = served.timed(cell, seed)
                yield replace(timed, transfer=_transfer(subject.batch(cell.rows, 0)[0]))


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
    net: nn.Sequential | ResNet
    file: Path
    hidden: Model
    model: RemoteModel
    hardware: Hardware

    def timed(self, cell: Cell, seed: int) -> Timed:
        subject, work, device = MODELS[cell.model], self._work(cell, seed), self.hardware.device
        (x, y), other = (subject.batch(cell.rows, 2 * seed + number) for number in (1, 2))
        engine = self.hidden.difference
        self._warm_up(work, *other, compiles=cell.work == "mix")
        # Each tensor that can be fed costs the runtime some folding. A session for each would feed only one.
        fed = work.in_one_tensor() if isinstance(work, ByCoordinates) else work
        baselines = [self._baseline(self._runtime(fed), self.hidden.general.device, fed, x, y)]
        if not subject.int8:
            baselines.append(self._baseline(Loop(copy.deepcopy(self.net).to(device)), device, work, x, y))
        carried = engine.precision.carried if engine is not None else Counter()
        carried.clear()
        answers: list[torch.Tensor] = []
        oracle, *sampled = least_seconds(
            lambda: answers.append(work.asked(self.model, x, y)), *(baseline.run for baseline in baselines)
        )
        runtime, *loop = (baseline.whole(seconds) for baseline, seconds in zip(baselines, sampled, strict=True))
        timed = Timed(cell.name, work.count, oracle, loop[0] if loop else None, runtime)
        if carried:
            timed = replace(timed, narrow_share=1 - carried[torch.float32] / carried.total())
        if loop and work.subtracts:
            error, loop_error = self._errors(work, answers[-1], x, y)
            timed = replace(timed, error=error, loop_error=loop_error)
        if cell.work == "mix" and engine is not None:
            assert isinstance(self.net, ResNet) and isinstance(work, ByCoordinates)
            limit = bandwidth_limit(self.net, work.coordinates, cell.rows, engine.precision.narrow, device)
            timed = replace(timed, bandwidth_share=work.count / oracle / limit)
        return timed

    def _warm_up(self, work: Work, x: torch.Tensor, y: torch.Tensor, compiles: bool) -> None:
        """Until kernels are compiled and 16 bits audited. Without either, a few passes are enough."""
        engine = self.hidden.difference
        narrow = engine is not None and engine.precision.narrow != torch.float32 and work.subtracts
        if not narrow and not compiles:
            work.some(min(work.count, _FEWEST_PASSES)).asked(self.model, x, y)
            return
        for _ in range(2):
            work.asked(self.model, x, y)
        # A tensor's first 16 probes are audited, and a query may have only one of them.
        until = time.monotonic() + _AUDIT_SECONDS
        for _ in range(16 * narrow):
            assert engine is not None
            engine.precision.carried.clear()
            work.asked(self.model, x, y)
            if not engine.precision.carried[torch.float32] or time.monotonic() > until:
                break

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
        kinds: dict[str, type[ByDirections | Losses | Votes]] = {"directions": ByDirections, "losses": Losses}
        return kinds.get(cell.work, Votes)(cell.passes)

    def _runtime(self, work: Work) -> Runtime:
        device, fed = self.hidden.general.device, work.moves(dict(self.net.named_parameters()))
        # The runtime's CUDA provider has no batch norm that uses the batch's statistics, so it gets the oracle's.
        rewritten = device.type == "cuda" and self.net.training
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
            return some.passes(Loop(copy.deepcopy(self.net).to(device, dtype)), rows, y.to(device))

        exact, plain = self.hardware.compute(lambda: (loop(torch.float64), loop(torch.float32)))
        found = thinned({"": found}, some.count)[""] if isinstance(work, ByCoordinates) else found[: some.count]
        return float((found - exact).norm() / exact.norm()), float((plain - exact).norm() / exact.norm())
