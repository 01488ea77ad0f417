"""Draws the report's charts of a figure by step, as they first appear. `report.js` redraws them on demand."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from html import escape

from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from primus.reports.comparison import ComparedRun
from primus.reports.page import asset, svg
from primus.runs.metrics import far_above

_FIGURES = {"loss": "Loss", "eval_loss": "Evaluation loss", "grad_norm": "Gradient norm", "lr": "Learning rate"}
_COLOURS = (
    "#1f77b4",
    "#ff7f0e",
    "#2ca02c",
    "#d62728",
    "#9467bd",
    "#8c564b",
    "#e377c2",
    "#555555",
    "#bcbd22",
    "#17becf",
)
_DASHES = ((), (5, 3), (1.5, 2), (7, 2, 1.5, 2))
_PARENT, _WIDE_RANGE, _FEW_POINTS = "#999999", 10, 30


@dataclass(frozen=True)
class Line:
    run: int
    steps: list[int]
    values: list[float]
    colour: str
    dashes: tuple[float, ...] = ()
    sets_range: bool = True
    """False for a run that diverged. Its line may leave the chart, or it would flatten the others."""
    has_dots: bool = False
    ends_in_branch: bool = False
    changes: list[int] = field(default_factory=list)
    """The steps from which a resume changed settings."""


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[Line]
    is_log: bool


def style_of(number: int) -> tuple[str, tuple[float, ...]]:
    return _COLOURS[number % len(_COLOURS)], _DASHES[number // len(_COLOURS) % len(_DASHES)]


def swatch(number: int) -> str:
    colour, dashes = style_of(number)
    return f'<i style="border-top: 3px {("solid", "dashed", "dotted", "double")[_DASHES.index(dashes)]} {colour}"></i>'


def has_left_the_range(run: ComparedRun) -> bool:
    has_diverged = run.result.diverged or "training diverged" in (run.result.reason or "")
    return has_diverged or max(line["loss"] for line in run.metrics) > far_above(run.metrics[0]["loss"])


def curves_section(runs: Sequence[ComparedRun]) -> str:
    """Returns the HTML of the charts and their legend. Every run must have taken a step."""
    charts = [chart for name in _FIGURES if (chart := _chart(name, runs)).lines]
    legend = "".join(
        f'<label data-run="{number}"><input type="checkbox" checked>{swatch(number)}'
        f"<span>{escape(run.title)}</span></label>"
        for number, run in enumerate(runs)
    )
    figures = "".join(
        f"<figure><figcaption>{chart.title}</figcaption>{svg(3, partial(_draw, chart=chart), 6)}</figure>"
        for chart in charts
    )
    data = json.dumps(list(map(asdict, charts)), separators=(",", ":"))  # it holds no text from the user
    return (
        f'<h2>Curves by step</h2><p class="help"></p><div class="charts">{figures}</div><p>{escape(_remarks(runs))}</p>'
        f'<div class="legend">{legend}</div><script>const CHARTS = {data};\n{asset("report.js")}</script>'
    )


def _remarks(runs: Sequence[ComparedRun]) -> str:
    wild = [run.name for run in runs if has_left_the_range(run)]
    remarks = (
        [f"The axes are not stretched for the runs that diverged: {', '.join(wild)}."]
        if 0 < len(wild) < len(runs)
        else []
    )
    remarks += ["Dotted upright: a resume changed settings."] if any(map(_changed_at, runs)) else []
    remarks += ["Diamond: a branch leaves its parent."] if any(run.parent_curve for run in runs) else []
    return " ".join(remarks)


def _chart(name: str, runs: Sequence[ComparedRun]) -> Chart:
    lines, drawn = [], {run.result.run_id for run in runs}
    for number, run in enumerate(runs):
        before = run.parent_curve[-1:] if run.result.parent.get("run_id") in drawn else run.parent_curve
        if points := _points(before, name):
            lines.append(Line(number, *points, _PARENT, ends_in_branch=True))
        if points := _points(run.evaluations if name == "eval_loss" else [*before[-1:], *run.metrics], name):
            has_dots = len(points[0]) <= (_FEW_POINTS if name == "eval_loss" else 1)
            sets_range = not has_left_the_range(run)
            lines.append(Line(number, *points, *style_of(number), sets_range, has_dots, changes=_changed_at(run)))
    peaks = [max(line.values) for line in _setting_the_range(lines)]
    if name == "lr":
        is_log = bool(peaks) and max(peaks) > _WIDE_RANGE * min(peaks) > 0
    else:
        is_log = name == "grad_norm" or not any(line.sets_range for line in lines)
    return Chart(_FIGURES[name], lines, is_log and any(peak > 0 for peak in peaks))


def _points(records: Sequence[dict[str, float]], name: str) -> tuple[list[int], list[float]] | None:
    known = [each for each in records if isinstance(each.get(name), int | float) and math.isfinite(each[name])]
    return ([int(each["step"]) for each in known], [float(f"{each[name]:.5g}") for each in known]) if known else None


def _changed_at(run: ComparedRun) -> list[int]:
    return sorted({change["step"] for change in run.result.changes} - {run.config.branch.step + 1})


def _setting_the_range(lines: Sequence[Line]) -> Sequence[Line]:
    return [line for line in lines if line.sets_range] or lines


def _draw(axes: Axes, chart: Chart) -> None:
    """Draws a chart for a viewer that runs no script, such as JupyterLab's until the page is trusted."""
    if chart.is_log:
        axes.set_yscale("log", nonpositive="mask")
        axes.yaxis.set_major_formatter(lambda value, _: f"{value:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
    first = _setting_the_range(chart.lines)
    for line in [*first, *(line for line in chart.lines if line not in first)]:
        marker = {"marker": "D", "markevery": [-1]} if line.ends_in_branch else {"marker": "o" if line.has_dots else ""}
        style = {"color": line.colour, "linestyle": (0, line.dashes) if line.dashes else "-", "markersize": 4, **marker}
        axes.plot(line.steps, line.values, **style)  # type: ignore[arg-type]
        for step in line.changes:
            axes.axvline(step - 0.5, color=line.colour, linestyle=":", linewidth=1)
        if line is first[-1]:
            axes.set_ylim(axes.get_ylim())
    if chart.is_log and axes.get_ylim()[1] < _WIDE_RANGE**2 * axes.get_ylim()[0]:
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid()
