"""The cells as a picture."""

from pathlib import Path

from matplotlib.figure import Figure

from ...core.storage import replacing
from ..budgets.charts import styled
from .report import Speed

_COLOURS = {"mix": "C0", "coordinates": "C0", "directions": "C1", "central": "C1", "inputs": "C2"}


def draw(speed: Speed, path: Path) -> None:
    """A bar for each cell, from 1 to its gain over the better baseline."""
    cells = sorted(speed.cells, key=lambda timed: timed.speedup)
    gains, colours = [timed.speedup for timed in cells], [_COLOURS.get(t.cell.split("/")[1], "0.6") for t in cells]
    with styled(), replacing(path) as partial:
        figure = Figure(figsize=(6.5, 1 + 0.17 * len(cells)), layout="constrained")
        axes = figure.subplots()
        bars = axes.barh([timed.cell for timed in cells], [gain - 1 for gain in gains], left=1, color=colours)
        axes.bar_label(bars, [f"{gain:.2f}×" for gain in gains], padding=2, fontsize=7)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}×")
        axes.set(xlim=(min(1, *gains) / 1.5, max(1, *gains) * 1.5), ylim=(-0.7, len(cells) - 0.3), axisbelow=True)
        axes.set_xlabel(f"Through gRPC, against the better of a PyTorch loop and\nONNX Runtime, on {speed.device}")
        axes.tick_params("y", labelsize=7.5, length=0)
        axes.grid(False, axis="y")
        figure.savefig(partial, format="png", dpi=110, metadata={"Software": None})
