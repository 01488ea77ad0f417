"""What a conversation is made of, and how the loosely typed values of a record are read."""

import ast
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from primus.data.readers.columns import document
from primus.errors import Refusal, one_of

Message = dict[str, Any]
"""A turn with its `role` and `content` as text. It may have `REASONING`, `tool_calls` and any fields of the user's."""
Fields = dict[str, Any]
"""A record or a turn as the file has it, with its names in lower case."""

REASONING = "reasoning_content"
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "ipython", "observation"), "tool"),
}


class Conversation(NamedTuple):
    """The messages that a chat template renders, and what it needs beside them."""

    messages: list[Message]
    answers: list[int]
    """The indexes of the assistant's turns that may be trained on."""
    tools: list[Any] | None = None
    variables: Mapping[str, Any] = {}
    """The variables that the record gives to the chat template."""


class Example(NamedTuple):
    """What one record holds."""

    where: str
    """The record's file and line, for messages."""
    form: str
    """The name of the record's format, such as Alpaca."""
    conversations: tuple[Conversation, ...]
    """One conversation, or the chosen and the rejected one."""
    is_marked_bad: bool = False


class InlineReasoning(NamedTuple):
    """The text of an answer that begins with its reasoning, cut into the two tags, the reasoning and the rest."""

    opening: str
    reasoning: str
    closing: str
    answer: str


def inline_reasoning(content: str) -> InlineReasoning | None:
    """Finds `<think>...</think>` at the start of an answer.

    The first tag may be missing, since some prompts end with it.
    """
    head, tag, rest = content.partition("</think>")
    opening = found[0] if (found := re.match(r"\s*<think>\n*", head)) else ""
    is_mentioned = "<think>" in head or (head.endswith((" ", "`", "'", '"')) and not rest.startswith("\n"))
    if not tag or (is_mentioned and not opening):
        return None
    reasoning, answer = head[len(opening) :].rstrip("\n"), rest.lstrip("\n")
    return InlineReasoning(
        opening, reasoning, content[len(opening) + len(reasoning) : len(content) - len(answer)], answer
    )


def role_of(turn: Fields, where: str) -> str:
    """Returns a turn's role by its standard name, and refuses an unknown role."""
    if (role := known_role(turn)) is None:
        given = turn.get("role", turn.get("from"))
        raise Refusal(f"{where}: {given!r:.40} is not a role. Use {one_of(dict.fromkeys(_ROLES.values()))}.")
    return role


def known_role(turn: Fields) -> str | None:
    return _ROLES.get(str(turn.get("role", turn.get("from"))).strip().lower())


def text_of(content: object, where: str) -> str:
    """Returns the text of a cell or of a turn's content, which may be a list of parts."""
    if isinstance(content, list):
        if len(content) > 1 and not any(isinstance(part, dict) for part in content):
            raise Refusal(f"{where}: a turn is a list of texts, {content!r:.60}. Keep one, or join them.")
        return "".join(_text_of_part(part, where) if isinstance(part, dict) else str(part) for part in content)
    if isinstance(content, int | float | dict):  # a spreadsheet's number, or a tool's result
        return "" if content != content else json.dumps(content, ensure_ascii=False)  # pandas writes NaN for nothing
    return document(content, where)


def _text_of_part(part: Fields, where: str) -> str:
    if part.get("text") is None:
        raise Refusal(f"{where}: a turn has a part of type {part.get('type')}, and only text is trained on.")
    return str(part["text"])


def list_of(value: object, what: str, where: str) -> list[Any]:
    """Returns a cell as a list, which is empty for a blank cell. `what` names the cell in a refusal."""
    if not is_filled(value):
        return []
    if not isinstance(listed := structured(value), list):
        raise Refusal(f"{where}: {what} must be a list, or the JSON of one, and is {value!r:.60}.")
    return listed


def structured(value: Any) -> Any:
    """Parses a cell that holds a list or an object as JSON or, as pandas writes it, as Python.

    Any other is returned as it is.
    """
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip())
    return value


def leaves(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yields each value within nested lists and objects, with the keys and indexes that lead to it."""
    if isinstance(value, dict | list):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(each, (*path, key))
    elif value is not None:
        yield path, value


def is_filled(value: object) -> bool:
    """Returns false for a null, a NaN and a blank text."""
    return bool(value.strip()) if isinstance(value, str) else value is not None and value == value


def has_content(value: object) -> bool:
    """Returns false for a null, a blank text, and a list or object that holds nothing else."""
    return any(is_filled(leaf) for _, leaf in leaves(structured(value)))


def without_whitespace(text: str) -> str:
    return "".join(text.split())


def lower_keys(fields: Mapping[Any, Any]) -> Fields:
    return {column(str(name)): value for name, value in fields.items()}


def column(name: str | None) -> str:
    """Returns a column's name as records are keyed: stripped, and in lower case."""
    return (name or "").strip().lower()


def first_of(fields: Mapping[str, Any], names: Iterable[str]) -> str | None:
    """Returns the first of the names that is among the fields."""
    return next((name for name in names if name in fields), None)
