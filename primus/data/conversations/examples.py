"""Turns records into conversations. Every field is used, known to be metadata, or refused."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from primus.config.schema.training import Data
from primus.data.conversations import columns, forms, normalise
from primus.data.conversations.forms import Record, are_turns
from primus.data.conversations.metadata import stated_metadata
from primus.data.conversations.unused import UnusedColumns
from primus.data.conversations.values import (
    Example,
    Fields,
    is_filled,
    lowered,
)
from primus.errors import Refusal

_LOOKED_AHEAD = 20_000
"""The records that are read after one with an unused column, so that one refusal names all such columns."""


def examples_of(values: Iterable[tuple[str, object]], data: Data, *, pairs: bool) -> Iterator[Example]:
    """Takes each record of a file with its place."""
    records = records_of(values, data, data.field)

    def example_of(record: Record) -> Example:
        return (columns.pair_example if pairs else columns.chat_example)(normalise.respelt(record, data.field), data)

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
