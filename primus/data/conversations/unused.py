"""Refuses the columns that a conversation does not use, unless they only describe or repeat it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from primus.config.schema.data import Data
from primus.data.conversations import forms
from primus.data.conversations.forms import Record
from primus.data.conversations.metadata import advice, is_metadata, is_never_input, is_verdict
from primus.data.conversations.values import (
    Conversation,
    Fields,
    first_of,
    inline_reasoning,
    known_role,
    leaves,
    lower_keys,
    structured,
    without_whitespace,
)
from primus.data.readers.columns import quoted_names
from primus.errors import Refusal

_OTHER_ANSWERS = ("generations", "responses", "completions", "candidates", "solutions")
_BY_PRODUCTS = re.compile(
    rf"(^|_)({'|'.join(_OTHER_ANSWERS)}|solution|reference|target|chosen|rejected|explanation|intent|knowledge"
    r"|constraints|configs?|guard(_\d)?)$|^original_"
)
"""The names of what is left over from making a conversation: other answers, annotations and the generator's settings.
"""


class UnusedColumns(Refusal):
    """The refusal of a record that has columns which the model would not see."""

    def __init__(self, where: str, columns: Fields, data: Data, later: Fields | None = None) -> None:
        """Takes the record's unused columns, and as `later` those for which the next records would be refused."""
        self.where, self.columns = where, columns
        more = f", nor, in later records, in {quoted_names(list(later))}" if later else ""
        super().__init__(
            f"{where}: the model would not see what is in {quoted_names(list(columns))}{more}. "
            + advice(data, columns | (later or {}), "Move what it needs into the conversation")
        )


def require_all_used(record: Record, sides: Sequence[Conversation], data: Data, known: Iterable[str]) -> None:
    """Refuses a record with a column that is not used, is not metadata, and does not repeat the conversation.

    `known` are the columns that the caller honours or holds back.
    """
    ignored = {*record.used, *known, *_earlier_wordings(record)}
    rest = {name: each for name, each in record.items() if name not in ignored and not is_never_input(name, each)}
    if rest and any(_has_a_question(record.get(name)) for name in record.used):
        by_products = set(_by_products(record)) if sides[0].answers else set()
        rest = {name: each for name, each in rest.items() if name not in by_products and not is_metadata(name, each)}
    if not rest:
        return
    messages = [message for side in sides for message in side.messages]
    conversation_text = _plain("".join(leaf for _, leaf in leaves(messages) if isinstance(leaf, str)))
    asked = [each["content"] for each in messages if each["role"] == "user"][:1]
    if record.used >= {"instruction", "input"} and isinstance(record["instruction"], str):
        asked = [record["instruction"]]  # a layout has a heading between the two
    answered = [each["content"] for each in messages if each["role"] == "assistant"][:1]
    answered = answered or [str(record[name]) for name in filter(None, [first_of(record, forms.ANSWERS)])]

    def repeats(name: str) -> bool:
        """Returns whether a column only repeats the conversation.

        `prompt` and `text` often hold the question, or the whole exchange, in the layout of some other template.
        """
        parts = {"prompt": asked, "text": asked + answered}.get(name) if any(asked) else None
        if parts and isinstance(rest[name], str) and not forms.are_turns(structured(rest[name])):
            in_order = _plain(rest[name]).partition(_plain(parts[0]) or " ")
            if in_order[1] and all(_plain(each) in in_order[2] for each in parts[1:]):
                return True
        return is_within(rest[name], conversation_text)

    if lost := {name: each for name, each in rest.items() if is_verdict(name, each) or not repeats(name)}:
        raise UnusedColumns(record.where, lost, data)


def is_within(value: Any, whole: str) -> bool:
    """Returns whether each text in a value occurs in `whole`, which is in lower case and has no white space."""
    texts = (leaf for path, leaf in leaves(structured(value)) if path[-1:] not in (("role",), ("from",), ("type",)))
    return all(
        isinstance(text, str) and text.lower() not in ("true", "false") and _occurs(text, whole) for text in texts
    )


def _occurs(text: str, whole: str) -> bool:
    thought = inline_reasoning(text)
    return _plain(text) in whole or bool(thought and _plain(thought.answer) in whole)


def _plain(text: str) -> str:
    return without_whitespace(text).lower()


def _has_a_question(value: Any) -> bool:
    turns = structured(value)
    return forms.are_turns(turns) and any(known_role(lower_keys(each)) == "user" for each in turns)


def _earlier_wordings(record: Record) -> list[str]:
    """Returns the names, such as `original_question`, of columns that hold an earlier wording of the question.

    Beside an instruction there are none, since such a column may be the text to work on.
    """
    return [] if "instruction" in record else [f"original_{name}" for name in ("question", "query", "prompt")]


def _by_products(record: Record) -> Iterator[str]:
    """Yields the names of the columns that are left over from making the conversation.

    A list of words or numbers counts too if it is as long as a list of other answers, since it then describes each of
    them.
    """
    counts = {len(each) for name in _OTHER_ANSWERS if isinstance(each := structured(record.get(name)), list)}
    for name, value in record.items():
        is_per_answer = bool(counts) and isinstance(items := structured(value), list) and len(items) in counts
        is_per_answer = is_per_answer and all(len(str(each).split()) == 1 for each in items)
        if is_per_answer or (_BY_PRODUCTS.search(name) and not is_verdict(name, value)):
            yield name
