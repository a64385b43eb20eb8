"""What ten times the data costs, in each kind of file. The model is linear, so the time is that of handling rows."""

import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from PIL import Image

from ..client import RemoteModel, connect, evaluate
from ..client.data import as_rows
from ..client.data.rows import Array
from ..core.progress import Reporter, Watcher
from ..oracle import serve

_SIDE, _CLASSES, _ROUNDS = 8, 10, 3


@dataclass(frozen=True)
class Growth:
    """Seconds to open and score so many `rows` through gRPC, and ten times as many; each the least of three."""

    kind: str
    rows: int
    seconds: float
    tenfold_seconds: float
    ratio: float


def _npz(path: Path, pixels: Array, labels: Array) -> Path:
    np.savez(file := path.with_suffix(".npz"), x=pixels, y=labels)
    return file


def _csv(path: Path, pixels: Array, labels: Array) -> Path:
    header = ",".join([*(f"p{column}" for column in range(_SIDE**2)), "label"])
    table, formats = np.column_stack([pixels.reshape(len(pixels), -1) / 255, labels]), ["%.3f"] * _SIDE**2 + ["%d"]
    np.savetxt(file := path.with_suffix(".csv"), table, formats, ",", header=header, comments="")
    return file


def _folder(path: Path, pixels: Array, labels: Array) -> Path:
    for label in range(_CLASSES):
        (path / str(label)).mkdir(parents=True)
    for row, label in enumerate(labels):
        Image.fromarray(pixels[row]).save(path / str(label) / f"{row}.png")
    return path


# How to write each, and what share of the rows it gets, so that all take about as long.
_KINDS: dict[str, tuple[Callable[[Path, Array, Array], Path], float]] = {
    "npz": (_npz, 1),
    "csv": (_csv, 0.1),
    "images": (_folder, 0.02),
}


def growth(rows: int = 50_000, progress: Watcher | None = None) -> Iterator[Growth]:
    """For an archive of so many 8×8 images, a CSV file of a tenth as many, and a folder of a fiftieth."""
    random, report = np.random.default_rng(0), Reporter(progress)
    with (
        tempfile.TemporaryDirectory() as folder,
        serve(_linear(Path(folder))) as server,
        connect(server.address) as model,
    ):
        for kind, (write, share) in _KINDS.items():
            report(kind)
            fewer, paths = max(_CLASSES, round(share * rows)), []
            for count in (fewer, 10 * fewer):
                pixels = random.integers(256, size=(count, _SIDE, _SIDE), dtype=np.uint8)
                paths.append(write(Path(folder, f"{kind}-{count}"), pixels, np.arange(count) % _CLASSES))
            small, large = np.min([[_seconds(model, path) for path in paths] for _ in range(_ROUNDS)], 0).tolist()
            yield Growth(kind, fewer, small, large, large / small)


def _seconds(model: RemoteModel, path: Path) -> float:
    began = time.perf_counter()
    rows = as_rows(path, model.description)
    assert rows.fingerprint  # as a run takes for its checkpoint
    evaluate(model, rows)
    return time.perf_counter() - began


def _linear(folder: Path) -> Path:
    graph = f"g (float[n, 1, {_SIDE}, {_SIDE}] x) => (float[n, {_CLASSES}] y) {{ f = Flatten(x) y = MatMul(f, w) }}"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 20]> {graph}')
    weights = np.random.default_rng(0).standard_normal((_SIDE**2, _CLASSES), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, file := folder / "linear.onnx")
    return file
