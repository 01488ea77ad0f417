"""Turns records into conversations. Every field is used, known to be metadata, or refused."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from primus.config.schema import Config
from primus.config.schema.launch import listed
from primus.config.schema.training import Data
from primus.data.conversations import columns, forms, spellings
from primus.data.conversations.forms import ANSWERS, COLUMNS, PAIR, PROMPTS, TURNS, Record, are_turns
from primus.data.conversations.metadata import stated_metadata
from primus.data.conversations.unused import UnusedColumns
from primus.data.conversations.values import (
    Conversation,
    Example,
    Fields,
    column,
    first_of,
    is_filled,
    lowered,
    structured,
)
from primus.data.readers.documents import explaining_damage, open_reading, read_lines
from primus.data.readers.files import PLAIN_FORMATS, format_of
from primus.data.readers.records import whole_records
from primus.errors import Refusal

_LOOKED_AHEAD = 20_000
"""The records that are read after one with an unused column, so that one refusal names all such columns."""


def examples_of(values: Iterable[tuple[str, object]], data: Data, *, pairs: bool) -> Iterator[Example]:
    """Takes each record of a file with its place."""
    records = records_of(values, data, data.field)

    def example_of(record: Record) -> Example:
        return (columns.pair_example if pairs else columns.chat_example)(spellings.respelt(record, data.field), data)

    try:
        yield from map(example_of, records)
    except UnusedColumns as first:
        later = {name: value for name, value in _unused(records, example_of).items() if name not in first.columns}
        raise Refusal(str(UnusedColumns(first.where, first.columns, data, later))) from None


def _unused(records: Iterator[Record], example_of: Callable[[Record], Example]) -> Fields:
    """Returns the columns for which the next records would be refused, up to one with another fault."""
    found: Fields = {}
    with suppress(Refusal):
        for record in itertools.islice(records, _LOOKED_AHEAD):
            try:
                example_of(record)
            except UnusedColumns as refusal:
                found |= refusal.columns
    return found


def stated_prompts(config: Config) -> list[str | Conversation]:
    """Returns `generate.prompt`, and each line of `generate.prompts` or each of its records without its answer."""
    file = config.generate.prompts
    return [*listed(config.generate.prompt or ()), *(_read_prompts(Path(file), config.data) if file else ())]


def as_text(prompt: str | Conversation) -> str:
    """Returns a prompt for a model that has no chat template."""
    if not isinstance(prompt, str) and (len(prompt.messages) > 1 or prompt.tools or prompt.variables):
        raise Refusal(
            "generate.prompts has conversations, and the model has no chat template for them. "
            "Give each record a prompt alone, or name a template with data.chat_template."
        )
    return prompt if isinstance(prompt, str) else prompt.messages[0]["content"]


def _read_prompts(file: Path, data: Data) -> list[str | Conversation]:
    names = [*COLUMNS, *columns.OTHER_PROMPTS]
    if format_of(file) in (None, *PLAIN_FORMATS):
        lines = [(f"{file}, line {number}", line) for number, line in enumerate(read_lines(file), 1) if line]
        values = [(where, structured(line)) for where, line in lines]
        if not any(
            are_turns(each) or (isinstance(each, dict) and first_of(lowered(each), names)) for _, each in values
        ):
            return [line for _, line in lines]
    else:
        with open_reading(file, None) as reading, explaining_damage(reading):
            values = list(whole_records(reading, names))
    named = ((where, {"prompt": value} if isinstance(value, str) else value) for where, value in values)
    return [columns.question_of(spellings.respelt(record, None), data) for record in records_of(named, data, None)]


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


def records_of(values: Iterable[tuple[str, object]], data: Data, field: str | None) -> Iterator[Record]:
    passed_over = stated_metadata(data)
    for where, value in _with_lines_of_messages_joined(values):
        if isinstance(value, list):
            value = {field or "messages": value}
        if not isinstance(value, dict | None):
            raise Refusal(f"{where}: this is not a conversation but {value!r:.60}. {forms.FORMS}")
        if value and any(map(is_filled, value.values())):
            yield Record({name: each for name, each in lowered(value).items() if name not in passed_over}, where)


def _with_lines_of_messages_joined(values: Iterable[tuple[str, object]]) -> Iterator[tuple[str, object]]:
    """The reader takes an array on a line for its items."""
    for where, group in itertools.groupby(values, lambda each: each[0]):
        items = [value for _, value in group]
        if len(items) == 1:
            yield where, items[0]
        elif are_turns(items):
            yield where, items
        else:
            yield from ((f"{where}, record {number}", value) for number, value in enumerate(items, 1))
