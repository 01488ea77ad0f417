"""CSV files in which users' text stays text."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from primus.runs.files import write_atomically


def write_csv(path: Path, rows: Sequence[dict[str, Any]]) -> Path:
    """A column for each key that any row has."""
    text, names = io.StringIO(), dict.fromkeys(name for row in rows for name in row)
    csv.writer(text).writerows([map(as_text, names), *([as_text(row.get(name)) for name in names] for row in rows)])
    write_atomically(path, text.getvalue())
    return path


def as_text(cell: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("=", "+", "-", "@")):
        return cell
    return cell if cell.removeprefix("-").isdecimal() else f"'{cell}"
