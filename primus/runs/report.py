"""`report.html`: one page that needs no other file and no network."""

from collections.abc import Sequence
from html import escape
from pathlib import Path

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
.figure { text-align: right } .failed { color: #b3261e } .skipped, .stopped, li, p { color: #59636e }
"""


def write_report(root: Path, runs: Sequence[Run]) -> Path:
    notes = "".join(f"<li>{escape(note)}</li>" for note in footnotes(runs))
    cut = f"<p>The charts show the first {MAX_RUNS} runs that took a step.</p>" if len(runs) > MAX_RUNS else ""
    sections = "".join(f"<h2>{title}</h2>{svg}" for title, svg in charts(runs).items())
    write_atomically(
        root / "report.html",
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(root.name)}</title>'
        f'<meta name="viewport" content="width=device-width"><style>{_CSS}</style>'
        f"<h1>{escape(root.name)}</h1><p>{escape(_shared(runs))}</p>{_table(runs)}<ul>{notes}</ul>{cut}{sections}</html>\n",
    )
    return root / "report.html"


def _shared(runs: Sequence[Run]) -> str:
    facts = [
        (each.model.name, each.backend.name, each.hw.name, each.precision.name) for each in (run.config for run in runs)
    ]
    alike = [values[0] for values in zip(*facts, strict=True) if len(set(values)) == 1]
    return " · ".join([f"{len(runs)} run{'s' * (len(runs) > 1)}", *alike])


def _table(runs: Sequence[Run]) -> str:
    headings, *rows = readable_rows(runs)
    first_figure = len(runs[0].settings) + 2

    def cells(tag: str, row: list[str]) -> str:
        opening = (f'<{tag} class="figure">' if column >= first_figure else f"<{tag}>" for column in range(len(row)))
        return "".join(f"{start}{escape(cell)}</{tag}>" for start, cell in zip(opening, row, strict=True))

    body = (
        f'<tr class="{escape(run.result.status)}">{cells("td", row)}</tr>' for run, row in zip(runs, rows, strict=True)
    )
    return f'<div class="scroll"><table><tr>{cells("th", headings)}</tr>{"".join(body)}</table></div>'
