"""Draws the part of `report.html` that shows diagnoses: bandwidth plots, tables and verdicts."""

import functools
from collections.abc import Mapping, Sequence
from html import escape

from matplotlib.axes import Axes

from primus.config.schema.machine import Hardware
from primus.reports.comparison import readable_bytes
from primus.reports.page import MAX_RUNS, html_table, legend_beside, svg
from primus.tasks.diagnosis import Document, findings, table

_MARKERS = "osD^v<"


def sections(documents: Mapping[str, Document], hardware: Sequence[Hardware]) -> str:
    """Returns the HTML for the documents, which are keyed by their run's label."""
    timed = [(label, each["rows"]) for label, each in documents.items() if "rows" in each][:MAX_RUNS]
    ops = dict.fromkeys(row["op"] for _, rows in timed for row in rows)
    # One run's operations share a plot; several runs are compared one operation at a time.
    if len(timed) == 1:
        plots = {"Bus bandwidth": {op: [row for row in timed[0][1] if row["op"] == op] for op in ops}}
    else:
        plots = {
            f"Bus bandwidth of {op}": {label: [row for row in rows if row["op"] == op] for label, rows in timed}
            for op in ops
        }
    parts = [
        f"<h2>{title}</h2>{svg(3.8, functools.partial(_bandwidth, series=series, hardware=hardware))}"
        for title, series in plots.items()
    ]
    return "".join(parts + [_section(label, document) for label, document in documents.items()])


def _section(label: str, document: Document) -> str:
    lines = "".join(f"<dt>{name}</dt><dd>{escape(text)}</dd>" for name, text in findings(document))
    style = "dense" if "rows" in document else "prose"
    return f'<h2>{escape(label)}</h2><dl>{lines}</dl><div class="{style}">{html_table(*table(document))}</div>'


def _bandwidth(axes: Axes, series: Mapping[str, list[Document]], hardware: Sequence[Hardware]) -> None:
    curves, labels = [], []
    for number, (label, rows) in enumerate(series.items()):
        kinds = dict.fromkeys((row["dtype"], row["group"], row["ranks"]) for row in rows)
        for place, kind in enumerate(kinds):
            alike = (row for row in rows if (row["dtype"], row["group"], row["ranks"]) == kind)
            sizes, speeds = zip(*sorted((row["bytes"], row["busbw_gb_s"]) for row in alike), strict=True)
            curves += axes.plot(sizes, speeds, color=f"C{number}", marker=_MARKERS[place % len(_MARKERS)], markersize=5)
            labels.append(f"{label} ({kind[0]}, {kind[1] and kind[1] + ' '}{kind[2]} ranks)")
    everything = [row for rows in series.values() for row in rows]
    if bad := [(row["bytes"], row["busbw_gb_s"]) for row in everything if row["verdict"] in ("slow", "wrong")]:
        curves += axes.plot(*zip(*bad, strict=True), "rx", markersize=11)
        labels.append("slow or wrong")
    axes.set_xscale("log", base=2)
    if any(row["reference_gb_s"] for row in everything):
        for name, points in {hw.name: sorted(hw.busbw_reference) for hw in hardware if hw.busbw_reference}.items():
            curves += axes.plot([mib * 2**20 for mib, _ in points], [gb_s for _, gb_s in points], "--", color="grey")
            labels.append(f"a healthy {name} node's all_reduce")
    every_size = [row["bytes"] for row in everything]
    axes.set_xlim(min(every_size) / 2.1, max(every_size) * 2.1)  # so that even one size has a tick on each side
    axes.xaxis.set_major_formatter(lambda size, _: readable_bytes(size))
    axes.set(xlabel="size of the whole buffer", ylabel="busbw, GB/s", ylim=(0, None))
    axes.grid()
    legend_beside(axes, curves, labels)
