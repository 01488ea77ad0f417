"""Marks that are put into a conversation's fields, to see where a chat template writes each of them."""

import re
from collections.abc import Callable
from typing import NamedTuple

from primus.data.conversations.values import REASONING, Message

CONTENT, THOUGHT, FIRST_CALL = range(3)
Field = tuple[int, int]
"""A turn's place, and which of its fields: its content, its reasoning, or one of its calls."""

_MARK = "Zq7turn{}x{}nrut7qZ"
"""Plain letters, which no filter escapes or trims."""
_ANY_MARK = re.compile(_MARK.format(r"(\d+)", r"(\d+)"))
_READ_BY_TEMPLATES = re.compile(r"(</\w+>|/\w+)?$")
"""Templates look for a `</tool_response>` or a `/nothink` at the end of a question."""


class Trace(NamedTuple):
    text: str
    marks: dict[Field, int]
    """Where in the text each field first ends. For a call, that is the end of its name."""


def marked(message: Message, place: int) -> Message:
    message = with_calls(
        message, lambda at, own: own | {"name": f"{own['name']}{_MARK.format(place, FIRST_CALL + at)}"}
    )
    for name, which in (("content", CONTENT), (REASONING, THOUGHT)):
        if isinstance(text := message.get(name), str) and (end := len(text.rstrip())):
            if message["role"] != "assistant" and (tag := _READ_BY_TEMPLATES.search(text, max(0, end - 40), end)):
                end = tag.start()
            message = message | {name: text[:end] + _MARK.format(place, which) + text[end:]}
    return message


def traced(marked_text: str) -> Trace:
    first, *rest = _ANY_MARK.split(marked_text)
    marks: dict[Field, int] = {}
    at = len(first)
    for place, which, following in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        marks.setdefault((int(place), int(which)), at)
        at += len(following)
    return Trace("".join([first, *rest[2::3]]), marks)


def with_calls(message: Message, change: Callable[[int, Message], Message]) -> Message:
    """`change` takes each call's number and its function."""
    calls = [call | {"function": change(at, call["function"])} for at, call in enumerate(message.get("tool_calls", ()))]
    return message | {"tool_calls": calls} if calls else message


def shared_length(prompt: str, text: str, at: int) -> int:
    """Returns how much of a prompt the text has from `at` on, without any part of a tag."""
    if text.startswith(prompt, at):
        return len(prompt)
    shared = next(number for number, letter in enumerate(prompt) if letter != text[at + number : at + number + 1])
    # A prompt's `<think>` has nothing in common with an answer's `<table>`.
    return len(re.sub(r"<[^<>]*$", "", prompt[:shared]))
