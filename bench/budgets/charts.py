"""The report's pictures, as SVG to put in a page."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullFormatter, PercentFormatter

from .results import Outcome
from .summary import Metric, curves, metrics

_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # names are the user's
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "0.92",
}
_DASHES = {"published": (0, (4, 1.5)), "ours": (0, (1, 1))}
_COLOURS = [*(f"C{n}" for n in (3, 0, 2, 1, 4, 5, 6, 7, 8, 9)), "navy", "teal", "goldenrod", "crimson", "lime"]
Series = Mapping[str, tuple[Sequence[float], Sequence[float]]]


def styled() -> Any:
    return matplotlib.rc_context(_STYLE)


def task_chart(
    groups: Mapping[tuple[str, int], Sequence[Outcome]], order: Sequence[str], targets: Mapping[Metric, float]
) -> str:
    """Each method's curves under its largest budget, and its end under each budget. Bands span the seeds."""
    groups = {key: runs for key, runs in sorted(groups.items()) if all(run.curve for run in runs)}
    wanted = metrics([run for runs in groups.values() for run in runs])
    figure = Figure(figsize=(11.5, 0.5 + 3.1 * len(wanted)), layout="constrained")
    panels = figure.subplots(len(wanted), 3, squeeze=False, sharey="row")
    methods = [name for name in order if any(method == name for method, _ in groups)]
    for metric, (by_evaluations, by_time, by_budget) in zip(wanted, panels, strict=True):
        lines = []
        for name in methods:
            own = [runs for (method, _), runs in groups.items() if method == name]
            style, values = _style(own[0][0].role, order.index(name)), curves(own[-1], metric)
            lines.append(_band(by_evaluations, curves(own[-1], "evaluations").mean(0), values, style))
            _band(by_time, curves(own[-1], "seconds").mean(0), values, style)
            ends = [curves(runs, metric)[:, -1] for runs in own]
            ranges = np.array([[end.min(), end.mean(), end.max()] for end in ends]).T
            by_budget.vlines(budgets := [runs[0].budget for runs in own], ranges[0], ranges[2], style["color"], lw=1)
            by_budget.plot(budgets, ranges[1], marker="o", markersize=4, **style)
        for panel, label in zip(
            (by_evaluations, by_time, by_budget), ("evaluations", "seconds", "budget"), strict=True
        ):
            panel.set_xlabel(label)
            if metric in targets:
                panel.axhline(targets[metric], color="0.4", linewidth=0.8, linestyle=":")
        by_evaluations.set_ylabel(f"test {metric}")
        by_evaluations.xaxis.set_major_formatter(EngFormatter(sep=""))
        _logarithmic(by_budget, sorted({budget for _, budget in groups}))
        _frame(by_evaluations, metric, [curves(runs, metric).mean(0) for runs in groups.values()])
    figure.legend(lines, methods, loc="outside right upper", frameon=False)
    return _svg(figure)


def _frame(panel: Axes, metric: Metric, means: Sequence[Any]) -> None:
    """From the start to the best, so that a method that blew up cannot flatten the others."""
    start, every = means[0][0], np.concatenate(means)
    best = every.max() if metric == "accuracy" else every.min()
    if metric == "accuracy":
        panel.yaxis.set_major_formatter(PercentFormatter(1))
    if np.isfinite(span := best - start) and span:
        panel.set_ylim(*sorted((start - 0.15 * span, best + 0.08 * span)))


def line_chart(panels: Sequence[tuple[str, str, Series]], log_y: bool = False, percent: bool = False) -> str:
    """Side by side, each with its x label, y label and named lines, over a logarithmic x."""
    figure = Figure(figsize=(5.6 * len(panels), 3.3), layout="constrained")
    for panel, (x_label, y_label, series) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True
    ):
        for name, (x, y) in series.items():
            panel.plot(x, y, "o-" if len(x) > 1 else "*", markersize=4 if len(x) > 1 else 11, label=name)
        panel.set(xlabel=x_label, ylabel=y_label)
        _logarithmic(panel, sorted({value for x, _ in series.values() if len(x) > 1 for value in x}))
        if log_y:
            panel.set_yscale("log")
            panel.yaxis.set_major_formatter(lambda value, _: _short(value))
            panel.yaxis.set_minor_formatter(NullFormatter())
        if percent:
            panel.yaxis.set_major_formatter(PercentFormatter(1))
        panel.legend(frameon=False)
    return _svg(figure)


def _logarithmic(panel: Axes, ticks: Sequence[float]) -> None:
    panel.set_xscale("log")
    panel.minorticks_off()
    panel.set_xticks(ticks, [_short(tick) for tick in ticks])


def _short(value: float) -> str:
    return f"{value:.2g}" if value < 1 else str(EngFormatter(sep="")(float(f"{value:.3g}")))


def _style(role: str, number: int) -> dict[str, Any]:
    if role == "default":
        return {"color": "black", "linewidth": 2.4, "zorder": 3}
    return {"color": _COLOURS[(number - 1) % len(_COLOURS)], "linewidth": 1.4, "linestyle": _DASHES.get(role, "-")}


def _band(panel: Axes, x: Any, values: Any, style: Mapping[str, Any]) -> Any:
    values = np.where(np.isfinite(values), values, np.nan)
    panel.fill_between(x, values.min(0), values.max(0), color=style["color"], alpha=0.1, linewidth=0)
    return panel.plot(x, values.mean(0), **style)[0]


def _svg(figure: Figure) -> str:
    figure.savefig(text := io.StringIO(), format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]
