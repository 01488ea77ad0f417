"""`report.html`: one page that needs no other file and no network."""

from collections.abc import Sequence
from html import escape
from pathlib import Path

from primus.runs.changes import values_over_time
from primus.runs.comparison import Run
from primus.runs.files import write_atomically
from primus.runs.plots import MAX_RUNS, charts
from primus.runs.table import footnotes, readable_rows

_CSS = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; max-width: 1000px; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; overflow-wrap: anywhere } h2 { font-size: 1.1rem; margin: 2rem 0 .25rem }
.scroll { overflow-x: auto } svg { width: 100%; height: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .7rem; text-align: left; border-bottom: 1px solid #d8dee4; white-space: nowrap }
.figure { text-align: right } .failed, .fail { color: #b3261e } .warn { color: #9a6700 }
.skipped, .skip, .stopped, li, p { color: #59636e }
.dense table { font-size: 12px } .dense th, .dense td { padding: .2rem .3rem }
.dense th, .dense td:nth-child(2) { white-space: normal }
.prose td:last-child { white-space: normal }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .2rem 1rem } dt { color: #59636e } dd { margin: 0 }
"""


def write_report(root: Path, runs: Sequence[Run], more: str = "") -> Path:
    """`more` is HTML, which goes after the charts."""
    notes = "".join(f"<li>{escape(note)}</li>" for note in footnotes(runs))
    trained = sum(bool(run.metrics) for run in runs)
    cut = f"<p>The charts show the first {MAX_RUNS} runs that took a step.</p>" if trained > MAX_RUNS else ""
    sections = "".join(f"<h2>{title}</h2>{svg}" for title, svg in charts(runs).items())
    rows = readable_rows(runs)
    table = html_table(rows, [run.result.status for run in runs], range(len(runs[0].settings) + 2, len(rows[0])))
    return write_page(root, root.name, f"<p>{escape(_shared(runs))}</p>{table}<ul>{notes}</ul>{cut}{sections}{more}")


def write_page(root: Path, title: str, body: str) -> Path:
    write_atomically(
        root / "report.html",
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(title)}</title>'
        f'<meta name="viewport" content="width=device-width"><style>{_CSS}</style>'
        f"<h1>{escape(title)}</h1>{body}</html>\n",
    )
    return root / "report.html"


def _shared(runs: Sequence[Run]) -> str:
    histories = [
        {values_over_time(run.result.changes, key, getattr(run.config, key).name) for run in runs if run.has_config}
        for key in ("model", "backend", "hw", "precision")
    ]
    alike = [values.pop() for values in histories if len(values) == 1]
    if all(run.config.task == "preflight" for run in runs):  # it has no model
        alike = [name for name in alike if name == runs[0].config.hw.name]
    return " · ".join([f"{len(runs)} run{'s' * (len(runs) > 1)}", *alike])


def html_table(rows: Sequence[Sequence[str]], statuses: Sequence[str], figures: range) -> str:
    """The first row holds the headings. The columns in `figures` are set to the right."""

    def cells(tag: str, row: Sequence[str]) -> str:
        opening = (f'<{tag} class="figure">' if column in figures else f"<{tag}>" for column in range(len(row)))
        return "".join(f"{start}{escape(cell)}</{tag}>" for start, cell in zip(opening, row, strict=True))

    marked = zip(statuses, rows[1:], strict=True)
    body = "".join(f'<tr class="{escape(status)}">{cells("td", row)}</tr>' for status, row in marked)
    return f'<div class="scroll"><table><tr>{cells("th", rows[0])}</tr>{body}</table></div>'
