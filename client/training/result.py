"""What a run gives, and its learning curve as a table and a picture."""

from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Literal

from ...core.cells import write_csv
from ...core.checkpoint import Checkpoint
from ...core.pictures import Plotted
from ...core.plugin import Plugin
from ...core.storage import PathLike
from .plans import Plan
from .record import Point

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Status = Literal["finished", "interrupted", "out of budget", "server lost", "diverged", "failed"]


@dataclass(frozen=True)
class Trained(Plotted):
    """`plugin` is the best by the held-out rows, from the point `best`. That is `before` if nothing was surely better.

    Unless `status` is "finished", `reason` says why the run stopped; pass this result as `resume` to go on.
    `retreats` counts the times that it diverged, went back to its best point, and went on with shorter steps.
    """

    plugin: Plugin = field(repr=False)
    status: Status
    reason: str
    plan: Plan = field(repr=False)
    evaluations: int
    before: Point | None
    best: Point | None
    history: list[Point] = field(repr=False)
    checkpoint: Checkpoint = field(repr=False)
    retreats: int

    def write_csv(self, path: PathLike) -> None:
        write_csv(path, [[column.name for column in fields(Point)], *(vars(point).values() for point in self.history)])

    def plot(self) -> "Figure":
        from matplotlib.figure import Figure

        def series(name: str) -> tuple[list[int], list[float]]:
            points = [point for point in self.history if getattr(point, name) is not None]
            return [point.evaluations for point in points], [getattr(point, name) for point in points]

        accuracy = series("held_out_accuracy")
        figure = Figure(figsize=(9 if accuracy[0] else 5, 3.4), layout="constrained")
        panels = figure.subplots(1, 2 if accuracy[0] else 1, squeeze=False)[0]
        panels[0].plot(*series("loss"), color="0.75", linewidth=0.8, label="training batch")
        panels[0].plot(*series("held_out_loss"), "o-", markersize=3, label="held out")
        panels[0].set_ylabel("loss")
        if accuracy[0]:
            panels[1].plot(*accuracy, "o-", markersize=3)
            panels[1].set_ylabel("held-out accuracy")
        for panel in panels:
            panel.set_xlabel("evaluations")
            if self.best is not None:
                panel.axvline(self.best.evaluations, color="tab:green", linestyle=":", label="kept")
        panels[0].legend(frameon=False)
        return figure
