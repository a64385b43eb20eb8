"""Running cells, and showing their figures."""

import contextlib
import os
import resource
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ...core.devices import chosen_device
from ...core.progress import Reporter, Watcher
from ...oracle.difference.compiler import compiler
from .cells import STANDARD_MIX, chosen
from .measuring import Trained, measure
from .timing import Timed

_TIMES = "".join(f"{title:>10}" for title in ("oracle", "loop", "runtime", "transfer"))
_HEAD = f"{'cell':31}{'passes':>7}{_TIMES}{'gain':>8}{'error':>8}  loop's"


@dataclass(frozen=True)
class Speed:
    device: str
    cells: list[Timed]
    peak_gigabytes: float

    def table(self) -> str:
        about = f"Seconds on {self.device}, in {self.peak_gigabytes:.1f} GB. The gain is over the better baseline."
        return "\n".join([about, _HEAD, *map(_line, self.cells)])


def speed(
    globs: Sequence[str],
    rows: int | None,
    passes: int | None,
    folder: Path | None,
    trained: Trained | None,
    seed: int,
    progress: Watcher | None,
    options: Mapping[str, Any],
) -> Speed:
    """`options` go to `serve`. `folder` keeps the models' files."""
    device, cells, found = chosen_device(options.get("device") or "auto"), [], []
    for cell in chosen(globs, trained=trained is not None):
        own = sys.maxsize if cell == STANDARD_MIX and device.type == "cuda" else cell.passes
        cells.append(replace(cell, rows=rows or cell.rows, passes=1 if cell.work == "losses" else passes or own))
    with tempfile.TemporaryDirectory() as scratch, _cold_cache(scratch):
        (folder := folder or Path(scratch)).mkdir(parents=True, exist_ok=True)
        (tell := Reporter(progress))("timing", 0, len(cells))
        for timed in measure(cells, folder, trained, seed, options):
            found.append(timed)
            tell.note("timing", _line(timed))
            tell("timing", len(found), len(cells))
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"a CPU, {torch.get_num_threads()} threads"
    return Speed(name, found, _peak_bytes(device) / 1e9)


@contextlib.contextmanager
def _cold_cache(folder: str) -> Iterator[None]:
    """Kernels are compiled into `folder`. torch keeps its compiled headers with the temporary files."""
    names = "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR"
    before = {name: os.environ[name] for name in names if name in os.environ}
    os.environ.update(dict.fromkeys(names, folder))
    try:
        yield
    finally:
        compiler().rest()
        for name in names:
            del os.environ[name]
        os.environ.update(before)


def _line(timed: Timed) -> str:
    seconds = timed.oracle, timed.loop, timed.runtime, timed.transfer
    times = "".join(f"{'-':>10}" if s is None else f"{s:10.3f}" for s in seconds)
    line = f"{timed.cell:31}{timed.passes:7,}{times}{timed.speedup:7.2f}×"
    line += "" if timed.error is None else f"{timed.error:8.0e}{timed.loop_error:8.0e}"
    line += f"  {timed.narrow_share:.0%} in 16 bits" if timed.narrow_share else ""
    line += f"  {timed.plain_share:.0%} by plain passes" if timed.plain_share else ""
    if timed.first is not None and timed.convolutions is not None:
        rates = f"{timed.passes / timed.oracle:,.1f} a second ({timed.passes / timed.first:,.1f} at the 30th second)"
        line += f"  {rates}, {timed.convolutions / timed.oracle:.0%} of the convolutions' limit"
    return line


def _peak_bytes(device: torch.device) -> int:
    """Of the GPU's memory that torch has reserved, or else of the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
