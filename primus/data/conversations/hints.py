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
    lowered,
    structured,
)
from primus.data.readers.documents import explaining_damage, open_reading
from primus.data.readers.files import PLAIN_FORMATS, format_of
from primus.data.readers.records import whole_records
from primus.errors import Refusal


def first_record(file: Path, field: str | None) -> Fields:
    """Returns no columns if no record can be read, which is for the reader of text to explain."""
    if format_of(file) not in PLAIN_FORMATS:
        with suppress(Refusal), open_reading(file, field) as reading, explaining_damage(reading):
            first = next(whole_records(reading, [field or "text", *COLUMNS]), ("", None))[1]
            return lowered(first) if isinstance(first, dict) else {}
    return {}


@contextmanager
def pointing_to_chats(first: Callable[[], Mapping[str, Any]], field: str | None, where: str) -> Iterator[None]:
    """Names the right source where records are refused as plain text, and the first is a conversation."""
    try:
        yield
    except Refusal:
        record = lowered(first())
        turns = (structured(record.get(name)) for name in (*TURNS, column(field)))
        if isinstance(record.get(column(field or "text")), str):  # its text is there, so the fault is another
            raise
        if record.keys() >= set(PAIR):
            raise Refusal(f"{where} holds chosen and rejected answers, not plain text. Use data=preference.") from None
        if any(map(are_turns, turns)) or "role" in record or (first_of(record, PROMPTS) and first_of(record, ANSWERS)):
            raise Refusal(f"{where} holds conversations, not plain text. Use data=chat.") from None
        raise


def lacks_its_prompts(file: Path, field: str | None) -> bool:
    """Returns whether that column holds the answers to another's prompts."""
    return column(field) in ANSWERS and bool(first_of(first_record(file, field), PROMPTS))
