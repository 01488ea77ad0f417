"""Puts sentinels into a conversation's fields, to see where a chat template writes each field."""

import re
from collections.abc import Callable
from typing import NamedTuple

from primus.data.conversations.values import REASONING, Message

CONTENT_FIELD, REASONING_FIELD, FIRST_CALL = range(3)
Field = tuple[int, int]
"""A turn's index, and which of its fields is meant: its content, its reasoning, or one of its calls."""

_SENTINEL = "Zq7turn{}x{}nrut7qZ"
"""The pattern of a sentinel. It has only letters and digits, which no filter escapes or trims."""
_ANY_SENTINEL = re.compile(_SENTINEL.format(r"(\d+)", r"(\d+)"))
_READ_BY_TEMPLATES = re.compile(r"(</\w+>|/\w+)?$")
"""An ending that a sentinel must stand before.

Templates look for `</tool_response>` or `/nothink` at a question's end.
"""


class Trace(NamedTuple):
    """A rendered conversation without its sentinels, and where they stood."""

    text: str
    offsets: dict[Field, int]
    """The offset in the text at which each field first ends. For a call, that is the end of its name."""


def with_sentinels(message: Message, place: int) -> Message:
    """Returns the turn with index `place`, with a sentinel at the end of each of its fields."""
    message = with_calls(
        message,
        lambda at, function: function | {"name": f"{function['name']}{_SENTINEL.format(place, FIRST_CALL + at)}"},
    )
    for name, which in (("content", CONTENT_FIELD), (REASONING, REASONING_FIELD)):
        if isinstance(text := message.get(name), str) and (end := len(text.rstrip())):
            if message["role"] != "assistant" and (tag := _READ_BY_TEMPLATES.search(text, max(0, end - 40), end)):
                end = tag.start()
            message = message | {name: text[:end] + _SENTINEL.format(place, which) + text[end:]}
    return message


def trace_of(rendered: str) -> Trace:
    """Removes the sentinels from a rendered text, and notes where they were."""
    first, *rest = _ANY_SENTINEL.split(rendered)
    offsets: dict[Field, int] = {}
    at = len(first)
    for place, which, following in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        offsets.setdefault((int(place), int(which)), at)
        at += len(following)
    return Trace("".join([first, *rest[2::3]]), offsets)


def with_calls(message: Message, change: Callable[[int, Message], Message]) -> Message:
    """Returns a message in which `change(number, function)` has replaced the function of each tool call."""
    calls = [call | {"function": change(at, call["function"])} for at, call in enumerate(message.get("tool_calls", ()))]
    return message | {"tool_calls": calls} if calls else message


def shared_length(prompt: str, text: str, at: int) -> int:
    """Returns how many characters of a prompt the text repeats from offset `at` on.

    A tag counts only if all of it is there.
    """
    if text.startswith(prompt, at):
        return len(prompt)
    shared = next(number for number, letter in enumerate(prompt) if letter != text[at + number : at + number + 1])
    # A prompt's `<think>` has nothing in common with an answer's `<table>`.
    return len(re.sub(r"<[^<>]*$", "", prompt[:shared]))
