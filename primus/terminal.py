"""Prints text and tables. A user's text is printed as it is: it is never read as markup, and never cut short."""

import contextlib
import json
import sys
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console
from rich.text import Text

DONE, FAILED, REFUSED = 0, 1, 2
_STYLES = {"completed": "green", "failed": "red", "stopped": "yellow", "skipped": "dim", "running": "cyan"}
_STYLES |= {"fail": "red", "warn": "yellow", "skip": "dim", "diverged": "yellow", "pass": "green", "unjudged": "dim"}

LINE_SECONDS = 10
"""The longest time between progress lines in a log, which otherwise gets only every tenth step."""

PROGRAM = "python launch.py" if Path(sys.argv[0]).name == "launch.py" else "primus"


class Table(NamedTuple):
    rows: Sequence[Sequence[str]]
    """The cells of each row. The first row holds the headings."""
    statuses: Sequence[str]
    """The status of each row after the first, which decides its colour."""
    figures: range
    """The columns that hold numbers, and are aligned to the right."""


class Output:
    """Where a command prints. With `as_json`, stdout is kept for one document and everything else goes to stderr."""

    def __init__(self, *, as_json: bool = False) -> None:
        self.as_json = as_json
        self.console, self._errors = (
            Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
            for stderr in (as_json, True)
        )

    def say(self, text: str = "", style: str = "") -> None:
        _print(self.console, Text(_printable(text), style))

    def warn(self, text: str) -> None:
        _print(self._errors, Text(f"Warning: {_printable(text)}", "yellow"))

    def error(self, text: str) -> None:
        _print(self._errors, Text(_printable(text), "red"))

    def rows(self, rows: Iterable[tuple[str, str]]) -> None:
        """Prints labelled lines. Only the terminal wraps them, so that a command in one can be copied whole."""
        for label, value in rows:
            _print(self.console, Text.assemble((f"  {label:<12} ", "dim"), _printable(value)))

    def lines(self, styled: Iterable[tuple[str, str]]) -> None:
        """Prints many lines, each with its style, in one write."""
        if lines := [Text(_printable(text), style) for text, style in styled]:
            _print(self.console, Text("\n").join(lines))

    def highlighted(self, runs: Iterable[tuple[str, bool]]) -> None:
        """Prints pieces of text on one line. The marked ones are coloured, and bracketed for logs without colour."""
        parts = ((f"[[{text}]]", "bold green") if is_marked else (text, "dim") for text, is_marked in runs)
        _print(self.console, Text.assemble(*((_printable(text), style) for text, style in parts)))

    def table(self, rows: Sequence[Sequence[str]], statuses: Sequence[str], figures: range) -> None:
        self.lines(zip(aligned(rows, figures), ["bold", *map(style_of, statuses)], strict=True))

    def wrapped(self, text: str, indent: str = "  ", style: str = "") -> list[tuple[str, str]]:
        """Breaks text at spaces to the terminal's width, with a hanging indent, and returns the lines for `lines`."""
        options = {"initial_indent": indent, "subsequent_indent": " " * (len(indent) + 2), "break_on_hyphens": False}
        return [(line, style) for line in textwrap.wrap(text, self.console.width, **options)]  # type: ignore[arg-type]

    def document(self, document: Any) -> None:
        if self.as_json:
            print(json.dumps(document, indent=2), file=sys.stdout, flush=True)


@contextlib.contextmanager
def tokenising(output: Output) -> Iterator[Callable[[int, int], None]]:
    """Yields a function that shows how many bytes are tokenised: as a bar in a terminal, or as lines in a log."""
    from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn

    columns = (TextColumn("tokenising"), BarColumn(), DownloadColumn())
    bar = Progress(*columns, console=output.console, transient=True, disable=not output.console.is_terminal)
    task, last_line = bar.add_task("", visible=False), time.monotonic()

    def on_progress(done: int, total: int) -> None:
        nonlocal last_line
        bar.update(task, completed=done, total=total, visible=True)
        if bar.disable and total and time.monotonic() - last_line > LINE_SECONDS:
            last_line = time.monotonic()
            output.say(f"tokenised {done / total:.0%} of {total / 1e6:,.0f} MB")

    with contextlib.nullcontext() if bar.disable else bar:
        yield on_progress


def style_of(status: str) -> str:
    return _STYLES.get(status, "")


def _printable(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return text.replace("\x1b", "\\x1b").encode(encoding, "backslashreplace").decode(encoding)


def _print(console: Console, text: Text) -> None:
    # A closed pipe or terminal must not end the launcher, since the ranks would go with it.
    console.on_broken_pipe = lambda: setattr(console, "quiet", True)  # type: ignore[method-assign]
    with contextlib.suppress(OSError):
        console.print(text)


def aligned(rows: Sequence[Sequence[str]], figures: range) -> list[str]:
    """Returns the rows as lines of aligned columns. The columns in `figures` are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(cell.rjust(widths[at]) if at in figures else cell.ljust(widths[at]) for at, cell in enumerate(row))
        for row in rows
    )
    return [line.rstrip() for line in lines]
