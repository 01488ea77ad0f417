"""Finds the column of a record that holds its text, and checks that text."""

import re
from collections.abc import Sequence

from primus.data.readers.text_files import MAX_DOCUMENT_CHARS, too_long
from primus.errors import Refusal, did_you_mean

MOST_COLUMNS_SHOWN = 20
HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")


def named_columns(columns: Sequence[str], field: str | None) -> list[str]:
    """Returns the columns that are called `field`, or by default `text`, in any letter case.

    If some match `field` exactly, only those are returned.
    """
    if field in columns:
        return [column for column in columns if column == field]
    wanted = (field or "text").strip().casefold()
    return [column for column in columns if column.strip().casefold() == wanted]


def text_column(columns: Sequence[str], field: str | None, where: str) -> str:
    """Returns the one column that holds the text, and refuses a record with none or several."""
    named = named_columns(columns, field)
    if len(named) == 1:
        return named[0]
    if named:
        raise Refusal(
            f"{where}: {len(named)} columns could be the text: {quoted_names(named)}. "
            "Name one exactly with data.field, or rename the others."
        )
    raise no_text_column(columns, field, where)


def text_or_only_column(columns: Sequence[str], field: str | None, where: str, remarks: list[str]) -> str:
    """Returns the column that holds the text. Without `field`, a record's only column counts under any name."""
    if len(columns) == 1 and not field and not named_columns(columns, field):
        remarks.append(f"the text is taken from the only column, {columns[0]!r}")
        return columns[0]
    return text_column(columns, field, where)


def no_text_column(columns: Sequence[str], field: str | None, where: str) -> Refusal:
    return Refusal(
        f"{where}: there is no column {field or 'text'!r}. The columns are: {quoted_names(columns) or 'none'}. "
        f"Name the one that holds the text with data.field=NAME.{did_you_mean(field or 'text', columns)}"
    )


def document(value: object, where: str) -> str:
    """Returns a cell's text, which is empty for a null or blank cell. It refuses a value that is not valid text."""
    if value is None:
        return ""
    if not isinstance(value, str):
        raise Refusal(
            f"{where}: the text is not a string but {value!r:.60}. "
            "Make it one, or name a column of strings with data.field."
        )
    if len(value) > MAX_DOCUMENT_CHARS:
        raise too_long(where)
    if half := HALF_A_CHARACTER.search(value):
        raise Refusal(f"{where}: {half[0]!a} is half of a surrogate pair, not a character. Remove it.")
    return "" if value.isspace() else value


def quoted_names(columns: Sequence[str]) -> str:
    """Formats names for a message, and cuts a long list short."""
    shown = ", ".join(f"{column!r:.40}" for column in columns[:MOST_COLUMNS_SHOWN])
    return shown + (", ..." if len(columns) > MOST_COLUMNS_SHOWN else "")
