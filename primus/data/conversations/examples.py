"""Turns records into conversations. Every field is used, known to be metadata, or refused."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from primus.config.schema.data import Data
from primus.data.conversations import columns, forms, normalise
from primus.data.conversations.forms import Record, are_turns
from primus.data.conversations.metadata import metadata_names
from primus.data.conversations.unused import UnusedColumns
from primus.data.conversations.values import (
    Example,
    Fields,
    is_filled,
    lower_keys,
)
from primus.errors import Refusal

_LOOKED_AHEAD = 20_000
"""How many records are read after one with an unused column, so that one refusal names all such columns."""


def examples_of(values: Iterable[tuple[str, object]], data: Data, *, pairs: bool) -> Iterator[Example]:
    """Yields an example for each record of a file. `values` has each record's place and its value."""
    records = records_of(values, data, data.field)

    def example_of(record: Record) -> Example:
        return (columns.pair_example if pairs else columns.chat_example)(normalise.normalised(record, data.field), data)

    try:
        yield from map(example_of, records)
    except UnusedColumns as first:
        later = {name: value for name, value in _unused(records, example_of).items() if name not in first.columns}
        raise Refusal(str(UnusedColumns(first.where, first.columns, data, later))) from None


def _unused(records: Iterator[Record], example_of: Callable[[Record], Example]) -> Fields:
    """Returns the columns for which the next records would be refused. It stops at a record with another fault."""
    found: Fields = {}
    with suppress(Refusal):
        for record in itertools.islice(records, _LOOKED_AHEAD):
            try:
                example_of(record)
            except UnusedColumns as refusal:
                found |= refusal.columns
    return found


def records_of(values: Iterable[tuple[str, object]], data: Data, field: str | None) -> Iterator[Record]:
    """Yields each record that is not empty, with its names in lower case and without the columns of `data.metadata`."""
    ignored = metadata_names(data)
    for where, value in _with_messages_regrouped(values):
        if isinstance(value, list):
            value = {field or "messages": value}
        if not isinstance(value, dict | None):
            raise Refusal(f"{where}: this is not a conversation but {value!r:.60}. {forms.FORMS}")
        if value and any(map(is_filled, value.values())):
            yield Record({name: each for name, each in lower_keys(value).items() if name not in ignored}, where)


def _with_messages_regrouped(values: Iterable[tuple[str, object]]) -> Iterator[tuple[str, object]]:
    """Joins the messages of a line that is one array of messages, which the JSON reader gives as separate records."""
    for where, group in itertools.groupby(values, lambda each: each[0]):
        items = [value for _, value in group]
        if len(items) == 1:
            yield where, items[0]
        elif are_turns(items):
            yield where, items
        else:
            yield from ((f"{where}, record {number}", value) for number, value in enumerate(items, 1))
