"""The oracle as a service: the time of a small query, the gain from replicas, and memory over a long run."""

import contextlib
import itertools
import secrets
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
import psutil
import torch
from torch import nn

from ..client import RemoteModel, ZoracleError, connect, export
from ..client.backends.channels import Security
from ..core.devices import seeded
from ..core.offset import Offset
from ..core.probes import InputDirections, WeightCoordinates, WeightDirections
from ..core.query import Query
from ..protos import open_inference_pb2, oracle_pb2_grpc
from ..protos.errors import InvalidArgument
from . import processes
from .networks import ResNet, digits_cnn
from .speed import standard_mix, thinned
from .speed.timing import once

_ROW = (1, 8, 8)
# Contenders take turns, so that a noisy minute falls on all of them.
_ROUNDS = 10


@dataclass(frozen=True)
class Timing:
    """Of one caller, who waits for each answer."""

    median_ms: float
    p99_ms: float
    calls_a_second: float


@dataclass(frozen=True)
class Scaling:
    """Rates are in probes a second, each the median of its rounds. Charges are for one step.

    `other_load` is how many cores other programs kept busy meanwhile.
    """

    replicas: int
    probes: int
    one: float
    all: float
    speedup: float
    charged_by_one: int
    charged_by_all: int
    other_load: float


@dataclass(frozen=True)
class Soak:
    """The oracle's resident megabytes at the end of each tenth of the run, and their growth over its second half."""

    calls: int
    megabytes: list[float]
    late_growth_megabytes: float
    threads: int


def latency(calls: int = 3000, mlserver: Path | None = None, runtime: Path | None = None) -> dict[str, Timing]:
    """One row through a small CNN, with a key and a SQLite ledger: by `connect`, and by a bare gRPC stub."""
    x, y = torch.rand(1, *_ROW), torch.tensor([3])
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(_exported(digits_cnn, x))
        options, key = processes.keyed(file)
        address, _ = stack.enter_context(processes.oracle(file, device="cpu", **options))
        model, security = stack.enter_context(connect(address, key=key)), Security(key)
        stub, metadata = oracle_pb2_grpc.OracleStub(stack.enter_context(security.channel(address))), security.metadata
        name = model.description.inputs[0].name
        request = Query({name: x}, y, want_losses=True).to_proto()

        def by_stub() -> None:
            request.request_id = secrets.token_hex(12)
            stub.QuickQuery(request, metadata=metadata)

        contenders: dict[str, Callable[[], Any]] = {"oracle": lambda: model.loss(x, y), "oracle_by_stub": by_stub}
        if mlserver and runtime:
            other = stack.enter_context(processes.mlserver(mlserver, runtime, file, {name: _ROW}))
            theirs = connect(other, model=file.stem, key="", input_shape={name: _ROW}, output_kind="logits")
            stack.enter_context(theirs)
            contenders["mlserver"] = lambda: theirs.loss(x, y)
            contenders["mlserver_by_stub"] = _inference(stack.enter_context(Security("").channel(other)), file, name, x)
        seconds: dict[str, list[float]] = {contender: [] for contender in contenders}
        for number, (contender, call) in itertools.product(range(1 + _ROUNDS), contenders.items()):
            taken = [once(call) for _ in range(max(1, calls // _ROUNDS))]
            seconds[contender] += taken if number else []  # the first round warms up
    return {
        contender: Timing(1e3 * statistics.median(s), 1e3 * statistics.quantiles(s, n=100)[-1], len(s) / sum(s))
        for contender, s in seconds.items()
    }


def scaling(replicas: int = 2, rows: int = 32, probes: int = 600, rounds: int = 3) -> Scaling:
    """A step of the standard mix on ResNet-20, on one replica and on several, each pinned to a core of its own."""
    cores = psutil.Process().cpu_affinity() if hasattr(psutil.Process, "cpu_affinity") else []
    if len(cores or []) < replicas:
        raise InvalidArgument(f"{replicas} replicas need as many cores to be pinned to; there are {len(cores or [])}")
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(rows, 3, 32, 32, generator=generator), torch.randint(10, (rows,), generator=generator)
    mix = thinned(standard_mix(ResNet(), generator), probes)
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(_exported(ResNet, x))
        options, key = processes.keyed(file)
        # Compiling would begin at different moments in different replicas.
        options |= {"tunable": "*", "device": "cpu", "compile": "never"}
        addresses = [stack.enter_context(processes.oracle(file, core, **options))[0] for core in cores[:replicas]]
        models = [stack.enter_context(connect(",".join(some), key=key)) for some in (addresses[:1], addresses)]
        steps = [lambda model=model: model.differences(x, y, coordinates=mix) for model in models]
        began, others = time.monotonic(), _others_seconds()
        seconds = [[*map(once, steps)] for _ in range(1 + rounds)][1:]
        load = max(0, _others_seconds() - others) / (time.monotonic() - began)
    count = sum(map(len, mix.values()))
    one, every = (count / statistics.median(column) for column in zip(*seconds, strict=True))
    by_one, by_all = (model.spent // (1 + rounds) for model in models)
    return Scaling(replicas, count, one, every, every / one, by_one, by_all, load)


def soak(seconds: float = 600, calls_a_second: float = 20) -> Soak:
    """A paced mix of queries of many sizes, new offsets, refusals, cancelled calls and new connections."""
    generator, sizes, calls = torch.Generator().manual_seed(0), list[float](), 0
    with _exported(digits_cnn, torch.rand(2, *_ROW)) as file:
        options, key = processes.keyed(file)
        with processes.oracle(file, tunable="*", device="cpu", compile="never", **options) as (address, process):
            began = time.monotonic()
            while len(sizes) < 10:
                with connect(address, key=key) as model:
                    for call in _mixed_calls(model, address, key, generator):
                        time.sleep(max(0, began + (calls := calls + 1) / calls_a_second - time.monotonic()))
                        call()
                if time.monotonic() - began >= (len(sizes) + 1) * seconds / 10:
                    sizes.append(round(process.memory_info().rss / 1e6, 1))
            return Soak(calls, sizes, round(sizes[-1] - sizes[4], 1), process.num_threads())


def _mixed_calls(model: RemoteModel, address: str, key: str, generator: torch.Generator) -> list[Callable[[], Any]]:
    rows, seed = (
        int(torch.randint(1, 33, (), generator=generator)),
        int(torch.randint(1 << 40, (), generator=generator)),
    )
    x, y = torch.rand(rows, *_ROW, generator=generator), torch.randint(10, (rows,), generator=generator)
    about, seeds = model.description, list(range(seed, seed + 4))
    name, tensor = about.inputs[0].name, list(about.tunable.values())[seed % len(about.tunable)]
    moved = model.at({tensor.name: 0.01 * torch.randn(tensor.shape, generator=generator)})
    stepped = model.at(Offset(steps=WeightDirections(seeds, {}), sizes=[0.01] * len(seeds)))

    def cancelled() -> None:
        last = list(about.tunable)[-1]
        endless = Query({name: x[:1]}, y[:1], probes=WeightCoordinates({last: torch.zeros(50_000).long()}), mu=0.01)
        with Security(key).channel(address) as channel:
            call = oracle_pb2_grpc.OracleStub(channel).Query(iter([endless.to_proto()]), None, Security(key).metadata)
            next(call)
            call.cancel()

    def refused(key: str, name: str) -> None:
        with contextlib.suppress(ZoracleError):
            connect(address, key=key, model=name).close()

    return [
        lambda: model.loss(x, y),
        lambda: moved.predict(x),
        lambda: stepped.loss(x, y),
        lambda: moved.differences(x, y, coordinates={tensor.name: range(8)}),
        lambda: stepped.differences(x, y, seeds=seeds, central=True),
        lambda: model.differences(x, y, probes=InputDirections(name, seeds), per_row=True),
        lambda: model.remaining,
        lambda: refused(str(seed), ""),
        lambda: refused(key, str(seed)),
        cancelled,
    ]


def _inference(channel: grpc.Channel, file: Path, name: str, x: torch.Tensor) -> Callable[[], Any]:
    asked, answer = open_inference_pb2.ModelInferRequest, open_inference_pb2.ModelInferResponse
    request = asked(model_name=file.stem, raw_input_contents=[x.numpy().tobytes()])
    request.inputs.add(name=name, datatype="FP32", shape=x.shape)
    path = "/inference.GRPCInferenceService/ModelInfer"
    infer = channel.unary_unary(path, asked.SerializeToString, answer.FromString)
    return lambda: infer(request)


@contextlib.contextmanager
def _exported(build: Callable[[], nn.Module], example: torch.Tensor) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        with seeded(0):
            net = build().eval()
        yield export(net, torch.cat([example[:1]] * 2), Path(folder, "model.onnx"))


def _others_seconds() -> float:
    """The processor time of all but this process and its servers."""
    own, total = psutil.Process(), psutil.cpu_times()
    return total.user + total.system + total.nice - sum(sum(p.cpu_times()[:2]) for p in (own, *own.children()))
