"""Reads one turn, with its parts, reasoning, tool calls and train flag, in any of the forms that they come in."""

import json
from typing import Any, NamedTuple

from primus.config.schema.data import Data
from primus.data.conversations.metadata import (
    EFFORTS,
    TRAIN_FLAGS,
    advice,
    is_flag,
    is_metadata,
    metadata_names,
    train_flag_of,
)
from primus.data.conversations.values import (
    REASONING,
    Fields,
    Message,
    first_of,
    has_content,
    inline_reasoning,
    is_filled,
    lower_keys,
    role_of,
    structured,
    text_of,
    without_whitespace,
)
from primus.data.readers.columns import quoted_names
from primus.errors import Refusal

REASONING_NAMES = (REASONING, "reasoning", "thinking", "thought", "thoughts", "think", "analysis", "cot")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_CALL_PARTS = ("tool_call", "tool_use", "function_call")
_ARGUMENTS = ("arguments", "parameters", "args", "input")


class Turn(NamedTuple):
    message: Message
    train_flag: bool | None
    """Whether the turn says that it is to be trained on. It is None if the turn does not say."""


def read_turn(turn: Fields, data: Data, where: str) -> Turn:
    """Returns a turn as a message. Unknown fields stay in the message, since the chat template may read them."""
    role, ignored = role_of(turn, where), metadata_names(data)
    kept = {"name"} if role == "tool" else set()
    fields = {name: value for name, value in turn.items() if name in kept or name not in ignored}
    given_role, body = fields.pop(first_of(fields, ("role", "from")) or "", ""), first_of(fields, ("content", "value"))
    content, train_flag = fields.pop(body or "", None), train_flag_of(fields, data, where)
    calls = [call for name in ("tool_calls", "function_call") for call in _as_list(fields.pop(name, None))]
    if not (body or calls or role == "assistant"):
        raise Refusal(f"{where}: a turn has no content, only {quoted_names(list(turn))}. Name its text content.")
    if str(given_role).strip().lower() == "function_call" and not calls:
        content, calls = None, _as_list(content)
    thoughts = []
    if role == "assistant":
        given = {name: fields.pop(name) for name in REASONING_NAMES if name in fields}
        thoughts = [_reasoning(value, data, where, may_be_flag=name != REASONING) for name, value in given.items()]
        content = content if is_filled(content) else fields.pop("refusal", None)
    parts = _read_parts(content, role, data, where)
    if train_flag is not False and False in parts.train_flags:
        if not all(each is False for each in parts.train_flags):
            raise Refusal(
                f"{where}: a part of a turn is marked as not to be trained on, and a turn is trained whole. "
                "Mark the whole turn, or move that part into the prompt."
            )
        train_flag = False
    is_cut_off = parts.text.lstrip().startswith("<think>") and "</think>" not in parts.text
    if is_cut_off and role == "assistant" and train_flag is not False:
        raise Refusal(
            f"{where}: an answer opens <think> and never closes it, so it seems to be cut off. "
            "Remove the record, or give that turn weight: 0."
        )
    message: Message = {"role": role, "content": parts.text}
    message |= _with_reasoning(parts.text, [*thoughts, parts.reasoning], data, where) if role == "assistant" else {}
    if calls := [*calls, *parts.calls]:
        message["tool_calls"] = [_tool_call(call, data, where) for call in calls]
    others = {name: value for name, value in fields.items() if name not in TRAIN_FLAGS and has_content(value)}
    if others.keys() & message.keys():
        raise Refusal(f"{where}: a turn has its {min(others.keys() & message.keys())} twice. Keep one.")
    return Turn(message | others, train_flag)


def _with_reasoning(content: str, thoughts: list[str], data: Data, where: str) -> Message:
    """Returns the fields that give an answer its reasoning exactly once, or drop it for `data.reasoning=drop`."""
    inline, given = inline_reasoning(content), {without_whitespace(each): each for each in thoughts if each.strip()}
    if data.reasoning == "drop":
        return {"content": inline.answer} if inline else {}
    if len(given) > 1 or (
        given and inline and inline.opening and without_whitespace(inline.reasoning) not in ("", *given)
    ):
        raise Refusal(f"{where}: an answer has two texts as its reasoning. Keep one, or give data.reasoning=drop.")
    if not given or (inline and without_whitespace(inline.reasoning) in given):
        return {}
    return {REASONING: next(iter(given.values()))} | ({"content": inline.answer} if inline and inline.opening else {})


def _reasoning(value: Any, data: Data, where: str, *, may_be_flag: bool = False) -> str:
    """Returns the text of a field of reasoning. With `may_be_flag`, a value such as `true` or `high` is refused."""
    if data.reasoning == "drop" or not has_content(value):
        return ""
    if isinstance(value, bool | dict) or (may_be_flag and (is_flag(value) or value in EFFORTS)):
        raise Refusal(
            f"{where}: reasoning must be text, and is {value!r:.60}. Correct it, or give data.reasoning=drop."
        )
    parts = _read_parts(value, "assistant", data, where)
    return parts.reasoning + parts.text


class _Parts(NamedTuple):
    """A turn's content, sorted by the kind of its parts."""

    text: str
    reasoning: str = ""
    calls: tuple[Any, ...] = ()
    train_flags: tuple[bool | None, ...] = ()


def _read_parts(content: Any, role: str, data: Data, where: str) -> _Parts:
    """Reads a turn's content, which is a text or a list of parts. It refuses a part that cannot be trained on."""
    if isinstance(content, dict) and content.keys() == {"type", "text"}:
        content = [content]
    if not isinstance(content, list):
        return _Parts(text_of(content, where))
    if role == "tool" and not all(isinstance(each, dict) and first_of(each, ("text", "type")) for each in content):
        return _Parts(json.dumps(content, ensure_ascii=False))  # the result is itself a list
    if not any(isinstance(each, dict) for each in content):
        return _Parts(text_of(content, where))
    texts, thoughts, calls, train_flags = list[str](), list[str](), list[Any](), list[bool | None]()
    ignored = metadata_names(data)
    for item in content:
        part = lower_keys(item) if isinstance(item, dict) else {"text": item}
        kind = str(part.pop("type", None) or "text").lower()
        part = {name: value for name, value in part.items() if name not in ignored and value is not None}
        train_flags.append(train_flag_of(part, data, where))
        body = first_of(part, ("text", kind, "value", "content"))
        if role == "assistant" and kind in _CALL_PARTS:
            calls += (
                _as_list(part.pop(body))
                if body
                else [{name: part.pop(name) for name in part.keys() - set(TRAIN_FLAGS)}]
            )
        elif role == "assistant" and kind in REASONING_NAMES:
            thoughts.append(_reasoning(part.pop(body or "", None), data, where))
            if thoughts[-1] and (calls or "".join(texts).strip()):
                raise Refusal(
                    f"{where}: an answer has reasoning after its text or a call, and templates put it first. "
                    "Move it there, or give data.reasoning=drop."
                )
        elif kind in _TEXT_PARTS:
            text = part.pop(body or "", None)
            texts.append(text if isinstance(text, str) else text_of(text, where))
        else:
            raise Refusal(
                f"{where}: a {role} turn has a part of type {kind}, and only text, reasoning and tool calls are "
                "trained on. Leave such records out, or give a tool's result a turn with the role tool."
            )
        _require_metadata(part, f"a part of type {kind}", data, where)
    return _Parts("".join(texts), "".join(thoughts), tuple(calls), tuple(train_flags))


def _tool_call(call: Any, data: Data, where: str) -> Message:
    """Returns a tool call in the form that templates take.

    OpenAI writes its arguments as JSON text, and they need an object.
    """
    outer = lower_keys(call) if isinstance(call := structured(call), dict) else {}
    function = structured(outer.pop("function")) if "function" in outer else outer
    if not isinstance(function, dict) or not is_filled(function.get("name")):
        raise Refusal(f"{where}: a tool call needs a function's name and its arguments, and this is {call!r:.80}.")
    rest, number = outer | function, outer.get("id") or outer.get("call_id")
    name, arguments = str(rest.pop("name")), rest.pop(first_of(rest, _ARGUMENTS) or "", None)
    if train_flag_of(rest, data, where) is False:
        raise Refusal(f"{where}: a tool call is marked as not to be trained on. Mark its whole turn.")
    _require_metadata(rest, "a tool call", data, where)
    arguments = structured(arguments) if is_filled(arguments) else {}
    if isinstance(arguments, str) and arguments.lstrip().startswith("{"):
        raise Refusal(
            f"{where}: the arguments of a call to {name} begin like JSON and are not, {arguments!r:.60}. "
            "Mend them, or remove the record."
        )
    named = {"name": name, "arguments": arguments}
    return {"type": "function", "function": named} | ({"id": number} if number else {})


def _require_metadata(rest: Fields, owner: str, data: Data, where: str) -> None:
    """Refuses the remaining fields of a part or a call, unless they are metadata."""
    known = {*TRAIN_FLAGS, *metadata_names(data)}
    if unknown := {name: value for name, value in rest.items() if name not in known and not is_metadata(name, value)}:
        raise Refusal(
            f"{where}: {owner} has {quoted_names(list(unknown))}, which would not be trained on. "
            + advice(data, unknown, "Move it into the text")
        )


def _as_list(value: Any) -> list[Any]:
    value = structured(value)
    return value if isinstance(value, list) else [value] if is_filled(value) and value != {} else []
