"""What the largest jobs that one key may ask for cost the others: in waiting, and in the oracle's memory."""

import contextlib
import json
import multiprocessing
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import grpc
import psutil
import torch
from torch import nn

from ..client import connect, export
from ..client.backends.channels import Security
from ..core.description import Description, Limits
from ..core.devices import seeded
from ..core.noise import Noise
from ..core.offset import MOST_STEPS, Offset
from ..core.probes import InputDirections, WeightCoordinates, WeightDirections
from ..core.query import Query
from ..oracle.ledger import PERMISSIONS, Database, Keys
from ..protos import codec, errors, oracle_pb2, oracle_pb2_grpc
from . import processes
from .networks import ResNet, digits_cnn
from .speed import standard_mix

_PAUSE_SECONDS = 0.02
_IMAGE, _DIGIT = (3, 32, 32), (1, 8, 8)


@dataclass(frozen=True)
class Waits:
    """The milliseconds that one-row queries took, from asking to the answer."""

    calls: int
    median_ms: float
    p99_ms: float
    most_ms: float


@dataclass(frozen=True)
class Peak:
    """How far the oracle's resident size rose for one request, as a share of its `memory`; and what came of it."""

    share: float
    outcome: str


def _batch(about: Description, rows: int, shape: Sequence[int]) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    return {about.inputs[0].name: torch.rand(rows, *shape)}, torch.zeros(rows, dtype=torch.long)


def _filling(about: Description) -> int:
    """The most images in one request."""
    return about.limits.request_bytes // (4 * torch.Size(_IMAGE).numel() + 9)


def _coordinates(about: Description) -> Query:
    mix = standard_mix(ResNet(), torch.Generator().manual_seed(0))
    repeats = about.limits.probes // sum(map(len, mix.values()))
    probes = WeightCoordinates({name: torch.as_tensor(index).repeat(repeats) for name, index in mix.items()})
    return Query(*_batch(about, 32, _IMAGE), probes=probes, mu=5e-3)


def _directions(about: Description, rows: int, shape: Sequence[int]) -> Query:
    return Query(*_batch(about, rows, shape), probes=WeightDirections(range(about.limits.probes), {}), mu=5e-3)


def _input_probes(about: Description) -> Query:
    probes = InputDirections(about.inputs[0].name, range(about.limits.probes))
    return Query(*_batch(about, 256, _IMAGE), probes=probes, mu=5e-3, per_row=True)


def _votes(about: Description) -> Query:
    noise = Noise.of(about.inputs[0].name, 0.25, range(256), about.limits.probes)
    return Query(_batch(about, 256, _IMAGE)[0], noise=noise)


def _steps(about: Description) -> Query:
    offset = Offset(steps=WeightDirections(range(MOST_STEPS), {}), sizes=[1e-4] * MOST_STEPS)
    return Query(*_batch(about, 1, _IMAGE), offset=offset, want_losses=True)


# For each job, its model and a query at that model's limits. It is sent again as soon as it ends.
JOBS: dict[str, tuple[str, Callable[[Description], Query]]] = {
    "coordinates": ("resnet20", _coordinates),
    "directions": ("resnet20", lambda about: _directions(about, 128, _IMAGE)),
    "input probes": ("resnet20", _input_probes),
    "losses": ("resnet20", lambda about: Query(*_batch(about, _filling(about), _IMAGE), want_losses=True)),
    "votes": ("resnet20", _votes),
    "steps": ("resnet20", _steps),
    "batch statistics": ("resnet20-batch", lambda about: _directions(about, 1024, _IMAGE)),
    "the same model": ("small", lambda about: _directions(about, 4096, _DIGIT)),
}


def waits(seconds: float = 20, jobs: Sequence[str] = ()) -> Iterator[tuple[str, Waits]]:
    """A loss and four probes of one row, by turns, while another key in another process runs each of the `jobs`."""
    if unknown := [job for job in jobs if job not in JOBS]:
        raise errors.InvalidArgument(f"there is no job {unknown[0]!r}; choose from {', '.join(JOBS)}")
    with tempfile.TemporaryDirectory() as folder:
        with seeded(0):
            small, large = digits_cnn().eval(), ResNet().eval()
        export(small, torch.rand(2, *_DIGIT), Path(folder, "small.onnx"))
        export(large, torch.rand(2, *_IMAGE), Path(folder, "resnet20.onnx"))
        export(large.train(), torch.rand(2, *_IMAGE), Path(folder, "resnet20-batch.onnx"), batch_statistics=True)
        names, config = sorted({name for name, _ in JOBS.values()}), Path(folder, "oracle.toml")
        config.write_text("".join(f"[models.{json.dumps(name)}]\nfile = '{name}.onnx'\n" for name in names))
        with Database(str(config.with_suffix(".ledger"))) as database:
            heavy, light = (Keys(database).create(name, names, PERMISSIONS) for name in ("heavy", "light"))
        with (
            processes.oracle(config, keys=True, tunable="*", device="cpu") as (address, _),
            connect(address, model="small", key=light) as model,
        ):
            x, y = torch.rand(1, *_DIGIT), [3]
            calls: list[Callable[[], object]] = [
                lambda: model.loss(x, y),
                lambda: model.differences(x, y, seeds=range(4)),
            ]
            for call in calls:
                call()
            yield "alone", _timed(calls, min(seconds, 5))
            for job in jobs or JOBS:
                with _running(address, heavy, job):
                    yield job, _timed(calls, seconds)


def _timed(calls: Sequence[Callable[[], object]], seconds: float) -> Waits:
    """A query that is held up counts once for each pause that it lasts, as those who came meanwhile would."""
    taken, count, until = list[float](), 0, time.monotonic() + seconds
    while time.monotonic() < until or count < 2:
        began = time.perf_counter()
        calls[count % len(calls)]()
        count, waited = count + 1, time.perf_counter() - began
        taken += [1e3 * (waited - late * _PAUSE_SECONDS) for late in range(1 + int(waited / _PAUSE_SECONDS))]
        time.sleep(_PAUSE_SECONDS)
    return Waits(
        count, statistics.median(taken), statistics.quantiles(taken, n=100, method="inclusive")[-1], max(taken)
    )


@contextlib.contextmanager
def _running(address: str, key: str, job: str) -> Iterator[None]:
    """From just before the job's first request is sent."""
    context = multiprocessing.get_context("spawn")
    ready = context.Event()
    process = context.Process(target=_repeat, args=(address, key, job, ready))
    process.start()
    try:
        while process.is_alive() and not ready.wait(1):
            pass
        yield
        if not process.is_alive():
            raise errors.ZoracleError(f"the job {job!r} failed")
    finally:
        process.kill()
        process.join()


def _repeat(address: str, key: str, job: str, ready: threading.Event) -> None:
    name, build = JOBS[job]
    with connect(address, model=name, key=key) as model:
        request = build(model.description).to_proto()
    request.model, request.request_id = name, job
    messages, security = [*codec.fragments(request)], Security(key)
    stub = oracle_pb2_grpc.OracleStub(security.channel(address))
    ready.set()
    while True:
        for _ in stub.Query(iter(messages), None, security.metadata):
            pass


class _Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.head = nn.Linear(16, 48), nn.Linear(16, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x).chunk(3, 2)
        logits: torch.Tensor = self.head(((q @ k.mT / 4).softmax(2) @ v).mean(1))
        return logits


def peaks(memory: int) -> Iterator[tuple[str, Peak]]:
    """For sequences and images, the worst of ever smaller rows, from a huge one to the first that is taken."""
    with tempfile.TemporaryDirectory() as folder:
        with seeded(0):
            attention, network = _Attention().eval(), ResNet().eval()
        free = torch.export.Dim.DYNAMIC
        for name, net, example, axes, shape, sizes in (
            ("sequences", attention, (9, 16), (1,), lambda size: (size, 16), (18_000, 64)),
            ("images", network, _IMAGE, (2, 3), lambda size: (3, size, size), (2000, 32)),
        ):
            file, shapes = Path(folder, f"{name}.onnx"), [dict.fromkeys((0, *axes), free)]
            torch.onnx.export(net, (torch.rand(2, *example),), file, dynamic_shapes=shapes, verbose=False)
            for probed in (False, True):
                yield f"{name}, {'probed' if probed else 'plain'}", _largest_row(file, memory, shape, *sizes, probed)
        with _watched(file, memory) as (about, peak):
            for name, request in _oversized(about):
                yield name, peak(request)


def _largest_row(
    file: Path, memory: int, shape: Callable[[int], Sequence[int]], size: int, least: int, probed: bool
) -> Peak:
    with _watched(file, memory) as (about, peak):

        def asked(size: int) -> Peak:
            probes = WeightDirections(range(4), {}) if probed else None
            return peak(Query(*_batch(about, 1, shape(size)), want_losses=True, probes=probes, mu=5e-3).to_proto())

        found = [asked(size)]
        while found[-1].outcome != "answered" and size > least:
            found.append(asked(size := int(0.97 * size)))
    return Peak(max(one.share for one in found), f"{found[-1].outcome} at a size of {size:,}")


def _oversized(about: Description) -> Iterator[tuple[str, oracle_pb2.QueryRequest]]:
    room = about.limits.request_bytes - (1 << 16)
    for name, count in (
        ("32 million seeds", Limits.request_bytes // 8 - 4096),
        ("seeds that fill a request", room // 8),
    ):
        request = Query(*_batch(about, 1, _IMAGE), mu=5e-3).to_proto()
        request.weight_directions.seeds.extend(range(count))
        yield name, request
    yield "empty tensors that fill a request", oracle_pb2.QueryRequest.FromString(b"\x2a\x00" * (room // 2))
    yield "rows that fill a request", Query(*_batch(about, _filling(about), _IMAGE), want_losses=True).to_proto()


@contextlib.contextmanager
def _watched(file: Path, memory: int) -> Iterator[tuple[Description, Callable[[oracle_pb2.QueryRequest], Peak]]]:
    """An oracle that has answered a small query, and a function that sends it a request.

    Where the system can cap the oracle's memory, that is done at twice the setting.
    """
    with contextlib.ExitStack() as stack:
        address, process = stack.enter_context(processes.oracle(file, tunable="*", device="cpu", memory=memory))
        model = stack.enter_context(connect(address))
        row = [size if size > 0 else 32 for size in model.description.inputs[0].shape]
        model.differences(torch.rand(1, *row), [0], seeds=range(4))
        stub = oracle_pb2_grpc.OracleStub(stack.enter_context(Security("").channel(address)))
        idle = process.memory_info()
        if hasattr(process, "rlimit"):
            process.rlimit(psutil.RLIMIT_DATA, (idle.data + 2 * memory,) * 2)

        def peak(request: oracle_pb2.QueryRequest) -> Peak:
            call, most = stub.Query(codec.fragments(request)), idle.rss
            (reader := threading.Thread(target=_drain, args=(call,))).start()
            while reader.is_alive():
                most = max(most, process.memory_info().rss)
                reader.join(0.002)
            outcome = "answered" if call.code() == grpc.StatusCode.OK else f"refused ({call.details()})"
            return Peak((most - idle.rss) / memory, outcome)

        yield model.description, peak


def _drain(call: Iterator[object]) -> None:
    with contextlib.suppress(grpc.RpcError):
        for _ in call:
            pass
