"""Shows runs side by side within the terminal's width. `summary.csv` has the columns that there is no room for."""

from collections.abc import Sequence

from primus.reports.comparison import ComparedRun, comparison_table, footnotes
from primus.terminal import Output, aligned, style_of

_FIRST_TO_GO = ("TFLOP/s", "peak GiB", "steps", "MFU", "scaling", "held out")
_SHORT_NAME = 16


def show_comparison(runs: Sequence[ComparedRun], output: Output) -> None:
    """Shows each run on one line if that fits. Otherwise its settings, and a long name, get lines of their own."""
    table, width = comparison_table(runs), output.console.width
    if not runs[0].usual and _width(table.rows) <= width:
        output.table(*table)
    else:
        rows = [list(row[: table.figures.stop]) for row in table.rows]
        is_long = max(len(run.name) for run in runs) > _SHORT_NAME
        if is_apart := is_long and _width(_narrowed(rows, width, _FIRST_TO_GO[:2])) > width:
            rows = [["", *row[1:]] for row in rows]
        rows = _narrowed(rows, width, _FIRST_TO_GO)
        head, *lines = aligned(rows, range(2, len(rows[0])))
        styled = [(head, "bold")]
        for run, line, status in zip(runs, lines, table.statuses, strict=True):
            styled += output.wrapped(run.name, "") if is_apart else []
            styled += [(line, style_of(status)), *output.wrapped(run.label, "    ", "dim")]
        output.lines(styled)
    output.lines(line for note in footnotes(runs) for line in output.wrapped(note, style="dim"))


def _narrowed(rows: list[list[str]], width: int, headings: Sequence[str]) -> list[list[str]]:
    """Returns the rows without as many of the columns in `headings` as must go for them to fit."""
    for heading in headings:
        if _width(rows) > width:
            rows = [[cell for cell, above in zip(row, rows[0], strict=True) if above != heading] for row in rows]
    return rows


def _width(rows: Sequence[Sequence[str]]) -> int:
    return max(map(len, aligned(rows, range(0))))
