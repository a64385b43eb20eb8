"""Probes a second through gRPC, beside a plain PyTorch loop on the same probes.

The task is DeepZero's: ResNet-20 with batch statistics, and the coordinates that ZO-GraSP keeps at 90% sparsity.
"""

import copy
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from ..client import connect, export
from ..core.devices import seeded
from ..oracle import serve
from ..oracle.hardware import Hardware
from .networks import ResNet

MU = 5e-3
# The standard mix: the share of each convolution that is probed, then that of the dense layer. Norms are probed whole.
_CONVOLUTION_SHARES = (0.85, *[0.51] * 6, 0.41, *[0.215] * 5, 0.13, *[0.025] * 5)
_HEAD_SHARE = 0.76
# By default: on a CPU the whole mix would take the loop half an hour.
_PROBES = {"cpu": 600, "cuda": None}
_MOST_IN_LOOP, _CHECKED = 2400, 64

Coordinates = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Speed:
    """Rates are in probes a second. `error` is relative to float64; `narrow_share` of the probes took 16 bits."""

    device: str
    precision: str
    narrow_share: float
    rows: int
    probes: int
    oracle: float
    loop: float
    speedup: float
    error: float
    loop_error: float
    warm_up_seconds: float
    peak_gigabytes: float


def standard_mix(net: ResNet, generator: torch.Generator) -> Coordinates:
    shares = {f"convs.{number}.weight": share for number, share in enumerate(_CONVOLUTION_SHARES)}
    shares["head.weight"] = _HEAD_SHARE
    ordered = sorted(net.named_parameters(), key=lambda item: _block_of(item[0], net))
    return {
        n: torch.randperm(w.numel(), generator=generator)[: round(shares.get(n, 1) * w.numel())] for n, w in ordered
    }


def thinned(mix: Coordinates, count: int | None) -> Coordinates:
    """Evenly spaced probes of a mix, so that each layer keeps its share."""
    sizes = [len(indices) for indices in mix.values()]
    total = sum(sizes)
    count = min(count or total, total)
    taken = torch.zeros(total, dtype=torch.bool).index_fill(
        0, (2 * torch.arange(count) + 1) * total // (2 * count), True
    )
    return {name: mix[name][part] for name, part in zip(mix, taken.split(sizes), strict=True) if part.any()}


@torch.no_grad()
def loop(net: ResNet, x: torch.Tensor, y: torch.Tensor, coordinates: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """The baseline: one pass for each probe, restarted from the cached input of its block."""
    inputs = [x]
    for number in range(net.blocks):
        inputs.append(net.block(number, inputs[-1]))
    losses = []
    for name, indices in coordinates.items():
        weight, first = net.get_parameter(name).view(-1), _block_of(name, net)
        for index in indices.tolist():
            kept = weight[index].clone()
            weight[index] += MU
            value = inputs[first]
            for number in range(first, net.blocks):
                value = net.block(number, value)
            losses.append(F.cross_entropy(value, y))
            weight[index] = kept
    return (torch.stack(losses) - F.cross_entropy(inputs[-1], y)).cpu()


def speed(
    *,
    rows: int = 128,
    probes: int | None = None,
    seed: int = 0,
    say: Callable[[str], None] = lambda _: None,
    **options: Any,
) -> Speed:
    """`options` go to `serve`. Kernels are compiled beforehand, as they would be early in one step of DeepZero."""
    generator = torch.Generator().manual_seed(seed)
    with seeded(seed):
        net = ResNet()
    x, y = torch.randn(rows, 3, 32, 32, generator=generator), torch.randint(10, (rows,), generator=generator)
    hardware = Hardware.choose(options.get("device") or "auto", None)
    device = hardware.device
    mix = thinned(standard_mix(net, generator), probes or _PROBES[device.type])
    count = sum(map(len, mix.values()))

    with tempfile.TemporaryDirectory() as folder:
        file = export(net, x, Path(folder, "resnet20.onnx"), batch_statistics=True)
        server = serve(
            file, tunable="*", path="difference", **options | {"compile": options.get("compile") or "always"}
        )
    with server, connect(server.address) as model:
        say("warming up: compiling, and auditing the precision")
        began = time.perf_counter()
        for _ in range(2):
            model.differences(x.roll(1, 0), y, coordinates=mix, mu=MU)
        warm_up = time.perf_counter() - began
        say(f"timing {count:,} probes through gRPC")
        engine = server.models["resnet20"].difference
        assert engine is not None
        engine.precision.carried.clear()
        began = time.perf_counter()
        found = model.differences(x, y, coordinates=mix, mu=MU)
        oracle, peak = count / (time.perf_counter() - began), _peak_bytes(device)

    say("timing the loop")
    net, x, y, in_loop = net.to(device), x.to(device), y.to(device), thinned(mix, _MOST_IN_LOOP)
    hardware.compute(lambda: loop(net, x, y, thinned(mix, 32)))
    began = time.perf_counter()
    rate = len(hardware.compute(lambda: loop(net, x, y, in_loop))) / (time.perf_counter() - began)

    say("comparing both with float64")
    some = thinned(mix, _CHECKED)
    exact = loop(copy.deepcopy(net).double(), x.double(), y, some)
    ours = torch.cat(list(thinned(found, _CHECKED).values()))
    theirs = hardware.compute(lambda: loop(net, x, y, some))
    narrow = engine.precision.narrow
    return Speed(
        device=torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"cpu, {torch.get_num_threads()} threads",
        precision=str(narrow).removeprefix("torch."),
        narrow_share=0.0 if narrow == torch.float32 else engine.precision.carried[narrow] / count,
        rows=rows,
        probes=count,
        oracle=oracle,
        loop=rate,
        speedup=oracle / rate,
        error=float((ours - exact).norm() / exact.norm()),
        loop_error=float((theirs - exact).norm() / exact.norm()),
        warm_up_seconds=warm_up,
        peak_gigabytes=peak / 1e9,
    )


def _block_of(name: str, net: ResNet) -> int:
    return net.blocks - 1 if name.startswith("head") else (int(name.split(".")[1]) + 1) // 2


def _peak_bytes(device: torch.device) -> int:
    """Of the GPU's memory that torch has reserved, or else of the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
