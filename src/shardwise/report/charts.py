"""Charts as inline SVG, of a size that does not grow with the run."""

import io
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator
from numpy.typing import NDArray

from shardwise.report.history import Series

COLOURS = ("#2563eb", "#ea580c", "#059669", "#9333ea", "#db2777", "#0891b2", "#a16207", "#dc2626")
GREY = "#9ca3af"

_MOST_POINTS = 400
_MOST_LABELLED_MARKS = 6
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # labels hold users' text
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": "#eef0f3",
    "xtick.color": "#6b7280",
    "ytick.color": "#6b7280",
    "legend.frameon": False,
}


@dataclass(frozen=True)
class Curve:
    steps: NDArray[np.float64]
    values: NDArray[np.float64]
    label: str = ""
    colour: str = COLOURS[0]
    style: str = "-"
    spread: tuple[NDArray[np.float64], NDArray[np.float64]] | None = None  # the least and greatest behind each point

    @classmethod
    def of(cls, series: Series, label: str = "", colour: str = COLOURS[0], style: str = "-") -> Self:
        steps, means, least, greatest = series.points()
        if len(steps) <= _MOST_POINTS:
            return cls(steps, means, label, colour, style)
        spread = thinned(steps, least)[2], thinned(steps, greatest)[3]
        steps, means, *_ = thinned(steps, means)
        return cls(steps, means, label, colour, style, spread)


def thinned(steps: NDArray[np.float64], values: NDArray[np.float64]) -> tuple[NDArray[np.float64], ...]:
    """Step, mean, least and greatest of each bucket, so that a spike survives."""
    starts = np.linspace(0, len(steps), min(len(steps), _MOST_POINTS), endpoint=False).astype(int)
    counts = np.diff(starts, append=len(steps))
    means = (np.add.reduceat(array, starts) / counts for array in (steps, values))
    return *means, np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)


def chart(
    curves: Sequence[Curve],
    marks: Sequence[tuple[int, str]] = (),
    *,
    wide: bool = False,
    half: bool = False,
    from_zero: bool = False,
    percent: bool = False,
) -> Markup:
    """`marks` are steps after which the run began again; a wide chart has room for their labels."""
    with warnings.catch_warnings(), matplotlib.rc_context():
        warnings.simplefilter("ignore")  # glyphs that matplotlib's font lacks: the browser draws the text
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)
        figure = Figure(figsize=(12, 3.1) if wide else (6, 2.5) if half else (4, 2.2))
        left = 0.6 / figure.get_figwidth()
        axes = figure.add_axes((left, 0.1, 0.94, 0.86) if wide else (left, 0.12, 0.96 - left, 0.84))
        for curve in curves:
            _draw(axes, curve)
        for step, label in marks:
            axes.axvline(step + 0.5, color=GREY, linewidth=0.9, linestyle=":")
            if wide and len(marks) <= _MOST_LABELLED_MARKS:
                place: dict[str, Any] = {
                    "transform": axes.get_xaxis_transform(),
                    "ha": "right",
                    "va": "top",
                    "rotation": 90,
                }
                axes.text(step + 0.5, 0.99, label, color="#6b7280", fontsize=8, clip_on=True, **place)
        if from_zero:
            axes.set_ylim(0, 1.08 * axes.get_ylim()[1])
        axes.xaxis.set_major_locator(MaxNLocator(10 if wide else 4, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}"))
        axes.yaxis.set_major_formatter(
            FuncFormatter(lambda value, _: f"{100 * value:g}%" if percent else _short(value))
        )
        if named := [(line, curve.label) for line, curve in zip(axes.lines, curves, strict=False) if curve.label]:
            axes.legend(*zip(*named, strict=True), loc="best")
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return Markup(text.getvalue()[text.getvalue().index("<svg") :])  # matplotlib has escaped the labels


def _draw(axes: Axes, curve: Curve) -> None:
    steps = curve.steps
    if curve.style == "*":
        axes.plot(steps, curve.values, "*", color=curve.colour, markersize=13, clip_on=False)
        return
    style = "o" if len(steps) == 1 else "-" if curve.style == "o-" and len(steps) > 60 else curve.style
    axes.plot(steps, curve.values, style, color=curve.colour, linewidth=1.4, markersize=4)
    if curve.spread:
        axes.fill_between(steps, *curve.spread, color=curve.colour, alpha=0.18, linewidth=0)


def _short(value: float) -> str:
    if abs(value) >= 1e4:
        return f"{value / 1e6:.4g}M" if abs(value) >= 1e6 else f"{value / 1e3:.4g}k"
    return f"{value:.1e}".replace("e-0", "e-").replace(".0e", "e") if 0 < abs(value) < 0.001 else f"{value:.4g}"
