"""Finds the turns in a record of OpenAI's messages, ShareGPT, Alpaca, a prompt and its completion, or a pair."""

import itertools
from typing import Any, NamedTuple

from primus.data.conversations.values import (
    Fields,
    column,
    first_of,
    is_filled,
    known_role,
    list_of,
    lower_keys,
    structured,
    text_of,
)
from primus.data.readers.columns import quoted_names
from primus.errors import Refusal

TURNS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "instruction", "question", "query", "input")
ANSWERS = ("completion", "output", "response", "answer")
PAIR = ("chosen", "rejected")
COLUMNS = (*TURNS, *PAIR, *PROMPTS)
FORMS = (
    'Primus reads {"messages": [...]}, ShareGPT\'s {"conversations": [...]}, Alpaca\'s instruction, input and output, '
    "and prompt with completion. data.field=NAME names another column of messages."
)
_MEDIA = ("image", "images", "videos", "audios")


class Record(dict[str, Any]):
    """A record's columns. It remembers which of them have been used, so that the others can be accounted for."""

    def __init__(self, columns: Fields, where: str) -> None:
        super().__init__(columns)
        self.where, self.used = where, set[str]()

    def use(self, name: str) -> Any:
        self.used.add(name)
        return self.get(name)


class Turns(NamedTuple):
    """A record's turns as the file has them, divided into the prompt and what follows it."""

    form: str
    """The name of the record's format."""
    context: list[Fields]
    """The turns of the prompt, which are not trained on."""
    endings: list[list[Fields]]
    """What follows the prompt: one list of turns, or the chosen and the rejected one."""


def chat_turns(record: Record, field: str | None) -> Turns:
    """Returns the turns of a record that holds one conversation."""
    where = record.where
    if any(is_filled(record.get(name)) and structured(record[name]) != [] for name in _MEDIA):
        raise Refusal(
            f"{where} comes with images, video or sound, and only text is trained on. Leave such records out."
        )
    turns, has_prompt = turns_column(record, field), bool(first_of(record, PROMPTS))
    if turns and not (field and has_prompt and not _opens_a_conversation(as_turns(record[turns], "assistant", where))):
        listed = turns_in(record.use(turns), where)
        return Turns("ShareGPT" if listed and "from" in listed[0] else "OpenAI messages", [], [listed])
    if not turns and record.keys() >= set(PAIR):
        raise Refusal(f"{where} has a chosen and a rejected answer. Use data=preference, or data.field=chosen.")
    if not (has_prompt and (answer := turns or first_of(record, ANSWERS))):
        hint = "This is plain text: use data=text." if "text" in record else FORMS
        raise Refusal(f"{where}: there is no conversation in the columns {quoted_names(list(record))}. {hint}")
    form = "Alpaca" if "instruction" in record else "prompt and completion"
    earlier, prompt = history_turns(record), prompt_turns(record)
    completion = as_turns(record.use(answer), "assistant", where)
    return Turns(form, [], [[*earlier, *prompt, *completion]]) if earlier else Turns(form, prompt, [completion])


def pair_turns(record: Record, field: str | None) -> Turns:
    """Returns the turns of a record that holds a chosen and a rejected answer."""
    where = record.where
    if not record.keys() >= set(PAIR):
        labelled = " It leaves out those whose label is false." if "label" in record else ""
        raise Refusal(
            f"{where}: data=preference needs the columns prompt, chosen and rejected, and there are "
            f"{quoted_names(list(record))}. For conversations with one answer, use data=chat.{labelled}"
        )
    sides = [as_turns(record.use(name), "assistant", where) for name in PAIR]
    if all(map(_opens_a_conversation, sides)):  # each side has the prompt in it
        shared = len(list(itertools.takewhile(lambda two: two[0] == two[1], zip(*sides, strict=False))))
        shared = min(shared, len(sides[0]) - 1, len(sides[1]) - 1)
        prompt, sides = sides[0][:shared], [side[shared:] for side in sides]
    elif first_of(record, PROMPTS) and not field:
        prompt = prompt_turns(record)
    else:
        prompt = turns_in(record.use(turns), where) if (turns := turns_column(record, field)) else []
    if not prompt:
        raise Refusal(f"{where}: the answers have no prompt. Add a column named prompt, or begin both with its turns.")
    return Turns("preference pairs", prompt, sides)


def turns_column(record: Record, field: str | None) -> str | None:
    """Returns the name of the column that holds a list of turns, if there is one."""
    if field and column(field) not in record:
        raise Refusal(f"{record.where}: there is no column {field!r}. The columns are: {quoted_names(list(record))}.")
    return column(field) or next((name for name in TURNS if is_filled(record.get(name))), first_of(record, TURNS))


def history_turns(record: Record) -> list[Fields]:
    """Returns Alpaca's earlier exchanges, which are pairs of texts, or turns."""
    history = list_of(record.use("history"), "history", record.where)
    if not all(isinstance(each, list) and len(each) == 2 for each in history):
        return turns_in(history, record.where)
    turns = (zip(("user", "assistant"), exchange, strict=True) for exchange in history)
    return [{"role": role, "content": text} for exchange in turns for role, text in exchange]


def prompt_turns(record: Record) -> list[Fields]:
    """Returns the turns of a record's prompt.

    Alpaca's input and Dolly's context go below the instruction. A `prompt` column beside those only repeats them.
    """
    name = "instruction" if record.keys() >= {"instruction", "output"} else first_of(record, PROMPTS) or ""
    turns = as_turns(record.use(name), "user", record.where)
    if turns[0].get("content") is not record[name]:
        return turns
    parts = [text_of(record.use(each), record.where) for each in dict.fromkeys((name, "input", "context"))]
    return [{"role": "user", "content": "\n\n".join(filter(None, parts))}]


def as_turns(value: object, role: str, where: str) -> list[Fields]:
    """Returns a value that is turns as those turns, and any other as one turn with `role`.

    Text that happens to be JSON stays text, unless each of its items has a known role.
    """
    listed = [value] if isinstance(value, dict) else structured(value)
    if are_turns(listed) and not (isinstance(value, str) and not all(known_role(lower_keys(each)) for each in listed)):
        return turns_in(listed, where)
    return [{"role": role, "content": value}]


def are_turns(value: object) -> bool:
    turns = value if isinstance(value, list) else []
    return bool(turns) and all(
        isinstance(each, dict) and first_of(lower_keys(each), ("role", "from")) for each in turns
    )


def turns_in(value: object, where: str) -> list[Fields]:
    """Returns a cell's list of turns with their names in lower case, and refuses anything else."""
    listed = list_of(value, "the conversation", where)
    if listed and not are_turns(listed):
        raise Refusal(f'{where}: each turn must be like {{"role": "user", "content": "..."}}, not {listed!r:.80}.')
    return list(map(lower_keys, listed))


def _opens_a_conversation(turns: list[Fields]) -> bool:
    return bool(turns) and known_role(turns[0]) in ("system", "user")
