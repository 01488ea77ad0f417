"""Recognises conversations in files that were given as plain text, so that a message can name the right source."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from primus.data.conversations.forms import ANSWERS, COLUMNS, PAIR, PROMPTS, TURNS, are_turns
from primus.data.conversations.values import (
    Fields,
    column,
    first_of,
    lower_keys,
    structured,
)
from primus.data.readers.documents import explaining_damage, open_reading
from primus.data.readers.files import PLAIN_FORMATS, format_of
from primus.data.readers.records import read_records
from primus.errors import Refusal


def first_record(file: Path, field: str | None) -> Fields:
    """Returns the columns of a file's first record, or none if it cannot be read, which the reader of text explains."""
    if format_of(file) not in PLAIN_FORMATS:
        with suppress(Refusal), open_reading(file, field) as reading, explaining_damage(reading):
            first = next(read_records(reading, [field or "text", *COLUMNS]), ("", None))[1]
            return lower_keys(first) if isinstance(first, dict) else {}
    return {}


@contextmanager
def suggesting_chat_source(first: Callable[[], Mapping[str, Any]], field: str | None, where: str) -> Iterator[None]:
    """Makes a refusal of records as plain text name the right source, if the first record is a conversation."""
    try:
        yield
    except Refusal:
        record = lower_keys(first())
        turns = (structured(record.get(name)) for name in (*TURNS, column(field)))
        if isinstance(record.get(column(field or "text")), str):  # the text is there, so the fault lies elsewhere
            raise
        if record.keys() >= set(PAIR):
            raise Refusal(f"{where} holds chosen and rejected answers, not plain text. Use data=preference.") from None
        if any(map(are_turns, turns)) or "role" in record or (first_of(record, PROMPTS) and first_of(record, ANSWERS)):
            raise Refusal(f"{where} holds conversations, not plain text. Use data=chat.") from None
        raise


def lacks_its_prompts(file: Path, field: str | None) -> bool:
    """Returns whether `field` names a column of answers whose prompts are in another column."""
    return column(field) in ANSWERS and bool(first_of(first_record(file, field), PROMPTS))
