"""Turns a record into a conversation, from OpenAI's messages, ShareGPT, Alpaca, or a prompt and its completion."""

import ast
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from primus.data.decoding import document, quoted_names
from primus.data.documents import explaining_damage, open_reading
from primus.data.files import PLAIN_FORMATS, format_of
from primus.data.records import whole_records
from primus.errors import Refusal, one_of

Message = dict[str, Any]
Record = dict[str, Any]
"""With its names in lower case."""

_TURNS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "question", "query", "input")
_ANSWERS = ("completion", "output", "response", "answer")
_MEDIA = ("image", "images", "videos", "audios")
_PAIR = ("chosen", "rejected")
COLUMNS = (*_TURNS, *_PAIR, *_PROMPTS)
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "ipython", "observation"), "tool"),
}
_READ_HERE = ("role", "from", "content", "value", "weight", "tool_calls", "function_call")
_FORMS = (
    'Primus reads {"messages": [...]}, ShareGPT\'s {"conversations": [...]}, Alpaca\'s instruction, input and output, '
    "and prompt with completion. data.field=NAME names another column of messages."
)


class Conversation(NamedTuple):
    messages: list[Message]
    """As chat templates take them."""
    answers: list[int]
    """The places of the assistant's turns that may be trained on."""
    tools: list[Any] | None = None


class Example(NamedTuple):
    where: str
    form: str
    conversations: tuple[Conversation, ...]
    """One; or the chosen and the rejected one."""


def examples_of(records: Iterable[tuple[str, object]], field: str | None, *, pairs: bool) -> Iterator[Example]:
    for where, value in _with_lines_of_messages_joined(records):
        if isinstance(value, list):
            value = {field or "messages": value}
        if not isinstance(value, dict | None):
            raise Refusal(f"{where}: this is not a conversation but {value!r:.60}. {_FORMS}")
        if value and any(map(_is_filled, value.values())):
            record = _lowered(value)
            yield _pair(record, field, where) if pairs else _chat(record, field, where)


def first_record(file: Path, field: str | None) -> Record:
    """Empty if it has none that can be read, which is for the reader of text to explain."""
    if format_of(file) not in PLAIN_FORMATS:
        with suppress(Refusal), open_reading(file, field) as reading, explaining_damage(reading):
            first = next(whole_records(reading, [field or "text", *COLUMNS]), ("", None))[1]
            return _lowered(first) if isinstance(first, dict) else {}
    return {}


@contextmanager
def pointing_to_chats(first: Callable[[], Mapping[str, Any]], field: str | None, where: str) -> Iterator[None]:
    """Where records are refused as plain text, and the first is a conversation."""
    try:
        yield
    except Refusal:
        record = _lowered(first())
        turns = (_structured(record.get(name)) for name in (*_TURNS, _column(field)))
        if isinstance(record.get(_column(field or "text")), str):  # its text is there, so the fault is another
            raise
        if record.keys() >= set(_PAIR):
            raise Refusal(f"{where} holds chosen and rejected answers, not plain text. Use data=preference.") from None
        if (
            any(map(_are_turns, turns))
            or "role" in record
            or (_first_of(record, _PROMPTS) and _first_of(record, _ANSWERS))
        ):
            raise Refusal(f"{where} holds conversations, not plain text. Use data=chat.") from None
        raise


def lacks_its_prompts(file: Path, field: str | None) -> bool:
    """Whether that column holds the answers to another's prompts."""
    return _column(field) in _ANSWERS and bool(_first_of(first_record(file, field), _PROMPTS))


def _with_lines_of_messages_joined(records: Iterable[tuple[str, object]]) -> Iterator[tuple[str, object]]:
    """The reader takes an array on a line for its items."""
    for where, group in itertools.groupby(records, lambda each: each[0]):
        values = [value for _, value in group]
        if len(values) == 1:
            yield where, values[0]
        elif _are_turns(values):
            yield where, values
        else:
            yield from ((f"{where}, record {number}", value) for number, value in enumerate(values, 1))


def _chat(record: Record, field: str | None, where: str) -> Example:
    if any(_is_filled(record.get(name)) and _structured(record[name]) != [] for name in _MEDIA):
        raise Refusal(
            f"{where} comes with images, video or sound, and only text is trained on. Leave such records out."
        )
    turns, has_prompt = _turns_column(record, field, where), bool(_first_of(record, _PROMPTS))
    if turns and not (field and has_prompt and not _opens_a_conversation(_as_turns(record[turns], "assistant", where))):
        listed = _turns(record[turns], where)
        form = "ShareGPT" if listed and "from" in listed[0] else "OpenAI messages"
        return Example(where, form, (_conversation(record, [], listed, where),))
    if not turns and record.keys() >= set(_PAIR):
        raise Refusal(f"{where} has a chosen and a rejected answer. Use data=preference, or data.field=chosen.")
    if not (has_prompt and (answer := turns or _first_of(record, _ANSWERS))):
        hint = "This is plain text: use data=text." if "text" in record else _FORMS
        raise Refusal(f"{where}: there is no conversation in the columns {quoted_names(list(record))}. {hint}")
    form = "Alpaca" if "instruction" in record else "prompt and completion"
    earlier, prompt = _history(record, where), _prompt(record, where)
    completion = _as_turns(record[answer], "assistant", where)
    context, trained = ([], [*earlier, *prompt, *completion]) if earlier else (prompt, completion)
    return Example(where, form, (_conversation(record, context, trained, where),))


def _history(record: Record, where: str) -> list[Record]:
    """Alpaca's earlier exchanges: pairs of texts, or turns."""
    history = _listed(record.get("history"), "history", where)
    if not all(isinstance(each, list) and len(each) == 2 for each in history):
        return _turns(history, where)
    turns = (zip(("user", "assistant"), exchange, strict=True) for exchange in history)
    return [{"role": role, "content": text} for exchange in turns for role, text in exchange]


def _opens_a_conversation(turns: list[Record]) -> bool:
    return bool(turns) and _known_role(turns[0]) in ("system", "user")


def _pair(record: Record, field: str | None, where: str) -> Example:
    if not record.keys() >= set(_PAIR):
        raise Refusal(
            f"{where}: data=preference needs the columns prompt, chosen and rejected, and there are "
            f"{quoted_names(list(record))}. For conversations with one answer, use data=chat."
        )
    sides = [_as_turns(record[name], "assistant", where) for name in _PAIR]
    if all(map(_opens_a_conversation, sides)):  # each has the prompt in it
        shared = len(list(itertools.takewhile(lambda two: two[0] == two[1], zip(*sides, strict=False))))
        shared = min(shared, len(sides[0]) - 1, len(sides[1]) - 1)
        prompt, sides = sides[0][:shared], [side[shared:] for side in sides]
    elif _first_of(record, _PROMPTS) and not field:
        prompt = _prompt(record, where)
    else:
        prompt = _turns(record[turns], where) if (turns := _turns_column(record, field, where)) else []
    if not prompt:
        raise Refusal(f"{where}: the answers have no prompt. Add a column named prompt, or begin both with its turns.")
    return Example(where, "preference pairs", tuple(_conversation(record, prompt, side, where) for side in sides))


def _turns_column(record: Record, field: str | None, where: str) -> str | None:
    if field and _column(field) not in record:
        raise Refusal(f"{where}: there is no column {field!r}. The columns are: {quoted_names(list(record))}.")
    return _column(field) or next((name for name in _TURNS if _is_filled(record.get(name))), _first_of(record, _TURNS))


def _prompt(record: Record, where: str) -> list[Record]:
    """Alpaca's input, and Dolly's context, go below the instruction. A `prompt` beside those only repeats them."""
    name = "instruction" if record.keys() >= {"instruction", "output"} else _first_of(record, _PROMPTS) or ""
    turns = _as_turns(record[name], "user", where)
    if turns[0].get("content") is not record[name]:
        return turns
    parts = [_text(record.get(each), where) for each in dict.fromkeys((name, "input", "context"))]
    return [{"role": "user", "content": "\n\n".join(filter(None, parts))}]


def _as_turns(value: object, role: str, where: str) -> list[Record]:
    """Text that happens to be JSON stays text, unless each item has a role that is one."""
    listed = [value] if isinstance(value, dict) else _structured(value)
    if _are_turns(listed) and not (isinstance(value, str) and not all(_known_role(_lowered(each)) for each in listed)):
        return _turns(listed, where)
    return [{"role": role, "content": value}]


def _are_turns(value: object) -> bool:
    turns = value if isinstance(value, list) else []
    return bool(turns) and all(isinstance(each, dict) and _first_of(_lowered(each), ("role", "from")) for each in turns)


def _turns(value: object, where: str) -> list[Record]:
    listed = _listed(value, "the conversation", where)
    if listed and not _are_turns(listed):
        raise Refusal(f'{where}: each turn must be like {{"role": "user", "content": "..."}}, not {listed!r:.80}.')
    return list(map(_lowered, listed))


def _conversation(record: Record, context: list[Record], rest: list[Record], where: str) -> Conversation:
    """Only the turns of `rest` may be trained on."""
    turns, system = [*context, *rest], _text(record.get("system", record.get("system_prompt")), where)
    if system and not (turns and _role(turns[0], where) == "system"):
        turns.insert(0, {"role": "system", "content": system})
    messages = [_message(turn, where) for turn in turns]
    answers = [
        place
        for place, (turn, message) in enumerate(zip(turns, messages, strict=True))
        if place >= len(turns) - len(rest) and message["role"] == "assistant" and turn.get("weight") != 0
        if message["content"] or "tool_calls" in message
    ]
    return Conversation(messages, answers, _listed(record.get("tools"), "tools", where) or None)


def _message(turn: Record, where: str) -> Message:
    """Other fields, such as `reasoning_content`, are there for the template."""
    content, calls = turn.get("content", turn.get("value")), turn.get("tool_calls") or turn.get("function_call")
    if str(turn.get("from")).lower() == "function_call":
        content, calls = None, content
    message = {name: value for name, value in turn.items() if name not in _READ_HERE and value is not None}
    message = {"role": _role(turn, where), "content": _text(content, where)} | message
    if not (_first_of(turn, ("content", "value")) or calls or message["role"] == "assistant"):
        raise Refusal(f"{where}: a turn has no content, only {quoted_names(list(turn))}. Name its text content.")
    if calls:
        calls = _structured(calls)
        message["tool_calls"] = [_tool_call(call, where) for call in (calls if isinstance(calls, list) else [calls])]
    return message


def _role(turn: Record, where: str) -> str:
    if (role := _known_role(turn)) is None:
        stated = turn.get("role", turn.get("from"))
        raise Refusal(f"{where}: {stated!r:.40} is not a role. Use {one_of(dict.fromkeys(_ROLES.values()))}.")
    return role


def _known_role(turn: Record) -> str | None:
    return _ROLES.get(str(turn.get("role", turn.get("from"))).strip().lower())


def _tool_call(call: Any, where: str) -> Message:
    """OpenAI writes the arguments as JSON text, and templates take them as an object."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        raise Refusal(f"{where}: a tool call needs a function's name and its arguments, and this is {call!r:.80}.")
    named = {"name": function["name"], "arguments": _structured(function.get("arguments") or {})}
    return {"type": "function", "function": named} | ({"id": call["id"]} if call.get("id") else {})


def _text(content: object, where: str) -> str:
    if isinstance(content, list):
        if len(content) > 1 and not any(isinstance(part, dict) for part in content):
            raise Refusal(f"{where}: a turn is a list of texts, {content!r:.60}. Keep one, or join them.")
        parts = [part if isinstance(part, dict) else {"text": part} for part in content]
        for part in (part for part in parts if part.get("text") is None):
            raise Refusal(f"{where}: a turn has a part of type {part.get('type')}, and only text is trained on.")
        return "".join(str(part["text"]) for part in parts)
    if isinstance(content, int | float | dict):  # a spreadsheet's number, or a tool's result
        return "" if content != content else json.dumps(content, ensure_ascii=False)  # pandas writes NaN for nothing
    return document(content, where)


def _listed(value: object, what: str, where: str) -> list[Any]:
    if not _is_filled(value):
        return []
    if not isinstance(listed := _structured(value), list):
        raise Refusal(f"{where}: {what} must be a list, or the JSON of one, and is {value!r:.60}.")
    return listed


def _structured(value: Any) -> Any:
    """A table's cell holds a list as JSON or, if pandas wrote it, as Python."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip())
    return value


def _is_filled(value: object) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value is not None and value == value


def _lowered(record: Mapping[Any, Any]) -> Record:
    return {_column(str(name)): value for name, value in record.items()}


def _column(name: str | None) -> str:
    return (name or "").strip().lower()


def _first_of(record: Record, names: Iterable[str]) -> str | None:
    return next((name for name in names if name in record), None)
