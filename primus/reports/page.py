"""Builds the parts of `report.html`, which is one page that needs no other file and no network."""

import io
import re
import textwrap
from collections.abc import Callable, Sequence
from html import escape
from pathlib import Path
from typing import cast

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from primus.io.files import write_atomically

MAX_RUNS = 40
"""The most runs that a chart shows. More lines cannot be told apart."""
_STYLE = {
    "text.parse_math": False,  # a `$` in a run's name is a dollar sign
    "svg.fonttype": "none",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.alpha": 0.3,
    "legend.frameon": False,
}
_LEGEND_COLUMNS = 50


def asset(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def write_page(root: Path, title: str, body: str) -> Path:
    write_atomically(
        root / "report.html",
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(title)}</title>'
        f'<meta name="viewport" content="width=device-width"><style>{asset("report.css")}</style>'
        f"<h1>{escape(title)}</h1>{body}</html>\n",
    )
    return root / "report.html"


def html_table(rows: Sequence[Sequence[str]], statuses: Sequence[str], figures: range) -> str:
    def cells(tag: str, row: Sequence[str]) -> str:
        opening = (f'<{tag} class="figure">' if column in figures else f"<{tag}>" for column in range(len(row)))
        texts = (re.sub(r"(?<=[/.])(?=\w{4})", "<wbr>", escape(cell)) if tag == "th" else escape(cell) for cell in row)
        return "".join(f"{start}{text}</{tag}>" for start, text in zip(opening, texts, strict=True))

    marked = zip(statuses, rows[1:], strict=True)
    body = "".join(f'<tr class="{escape(status)}">{cells("td", row)}</tr>' for status, row in marked)
    return f'<div class="scroll"><table><tr>{cells("th", rows[0])}</tr>{body}</table></div>'


def svg(height_inches: float, draw: Callable[[Axes], None], width_inches: float = 10) -> str:
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure, text = Figure(figsize=(width_inches, height_inches), layout="constrained"), io.StringIO()
        draw(figure.subplots())
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]


def legend_beside(axes: Axes, curves: Sequence[Artist], labels: Sequence[str]) -> None:
    """Adds a legend to the right of a chart. Labels are wrapped, never cut, and the figure grows to hold them."""
    wrapped = [textwrap.fill("".join(filter(str.isprintable, each)), _LEGEND_COLUMNS) for each in labels]
    axes.legend(curves, wrapped, loc="upper left", bbox_to_anchor=(1, 1))
    figure, lines = cast(Figure, axes.figure), sum(each.count("\n") + 1.5 for each in wrapped)
    figure.set_figheight(max(figure.get_figheight(), 0.16 * lines + 0.6))
