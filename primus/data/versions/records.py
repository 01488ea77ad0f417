"""Turns records into conversations as reader versions 1 and 2 did. What it does must not change."""

from collections.abc import Iterable, Iterator
from typing import Any

from primus.config.schema.data import Data
from primus.data.conversations import forms
from primus.data.conversations.examples import records_of
from primus.data.conversations.forms import Record
from primus.data.conversations.values import (
    Conversation,
    Example,
    Fields,
    Message,
    list_of,
    role_of,
    structured,
    text_of,
)

_READ_HERE = ("role", "from", "content", "value", "weight", "tool_calls", "function_call")


def examples_of(values: Iterable[tuple[str, object]], data: Data, *, pairs: bool) -> Iterator[Example]:
    """Yields an example for each record. Fields that it does not know are ignored, not refused."""
    turns_of = forms.pair_turns if pairs else forms.chat_turns
    for record in records_of(values, data, data.field):
        turns = turns_of(record, data.field)
        sides = tuple(_conversation(record, turns.context, ending) for ending in turns.endings)
        yield Example(record.where, turns.form, sides)


def cache_key(data: Data, render_limit: int) -> object:
    """Returns a constant, since these versions read none of the settings that the key of a later one holds."""
    return 1


def _conversation(record: Record, context: list[Fields], ending: list[Fields]) -> Conversation:
    where = record.where
    turns, system = [*context, *ending], text_of(record.get("system", record.get("system_prompt")), where)
    if system and not (turns and role_of(turns[0], where) == "system"):
        turns.insert(0, {"role": "system", "content": system})
    messages = [_message(turn, where) for turn in turns]
    answers = [
        place
        for place, (turn, message) in enumerate(zip(turns, messages, strict=True))
        if place >= len(turns) - len(ending) and message["role"] == "assistant" and turn.get("weight") != 0
        if message["content"] or "tool_calls" in message
    ]
    return Conversation(messages, answers, list_of(record.get("tools"), "tools", where) or None)


def _message(turn: Fields, where: str) -> Message:
    content, calls = turn.get("content", turn.get("value")), turn.get("tool_calls") or turn.get("function_call")
    if str(turn.get("from")).lower() == "function_call":
        content, calls = None, content
    message = {name: value for name, value in turn.items() if name not in _READ_HERE and value is not None}
    message = {"role": role_of(turn, where), "content": text_of(content, where)} | message
    if calls:
        calls = structured(calls)
        message["tool_calls"] = list(map(_tool_call, calls if isinstance(calls, list) else [calls]))
    return message


def _tool_call(call: Any) -> Message:
    """Returns a tool call in the form that templates take.

    It refuses nothing: the run's first start has checked these records, so one that is malformed was edited since.
    """
    call = call if isinstance(call, dict) else {}
    function = call["function"] if isinstance(call.get("function"), dict) else call
    named = {"name": function.get("name"), "arguments": structured(function.get("arguments") or {})}
    return {"type": "function", "function": named} | ({"id": call["id"]} if call.get("id") else {})
