"""Runs as rows of aligned text. A cell is never cut short, since it may be a path to copy."""

from collections.abc import Sequence

from primus.cli.output import Output
from primus.runs.comparison import Run
from primus.runs.table import footnotes, readable_rows

_STYLES = {"completed": "green", "failed": "red", "stopped": "yellow", "skipped": "dim", "running": "cyan"}
_STYLES |= {"fail": "red", "warn": "yellow", "skip": "dim"}


def aligned(rows: Sequence[Sequence[str]], figures: range) -> list[str]:
    """The columns in `figures` are set to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(cell.rjust(widths[at]) if at in figures else cell.ljust(widths[at]) for at, cell in enumerate(row))
        for row in rows
    )
    return [line.rstrip() for line in lines]


def show_table(rows: Sequence[Sequence[str]], statuses: Sequence[str], figures: range, output: Output) -> None:
    """The first row holds the headings."""
    styles = ["bold", *(_STYLES.get(status, "") for status in statuses)]
    output.lines(zip(aligned(rows, figures), styles, strict=True))


def show_comparison(runs: Sequence[Run], output: Output) -> None:
    rows = readable_rows(runs)
    show_table(rows, [run.result.status for run in runs], range(len(runs[0].settings) + 2, len(rows[0])), output)
    output.lines((f"  {note}", "dim") for note in footnotes(runs))
