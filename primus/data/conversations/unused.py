"""Refuses the columns that a conversation does not use, unless they only describe or repeat it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from primus.config.schema.training import Data
from primus.data.conversations import forms
from primus.data.conversations.forms import Record
from primus.data.conversations.metadata import advice, is_metadata, is_never_input, is_verdict
from primus.data.conversations.values import (
    Conversation,
    Fields,
    first_of,
    inline_thought,
    known_role,
    leaves,
    lowered,
    squeezed,
    structured,
)
from primus.data.readers.columns import quoted_names
from primus.errors import Refusal

_OTHER_ANSWERS = ("generations", "responses", "completions", "candidates", "solutions")
_BY_PRODUCTS = re.compile(
    rf"(^|_)({'|'.join(_OTHER_ANSWERS)}|solution|reference|target|chosen|rejected|explanation|intent|knowledge"
    r"|constraints|configs?|guard(_\d)?)$|^original_"
)
"""What is left over from making a conversation: other answers, its annotations, and its generator's settings."""


class UnusedColumns(Refusal):
    def __init__(self, where: str, columns: Fields, data: Data, later: Fields | None = None) -> None:
        """`later` are the columns for which the records after this one would be refused."""
        self.where, self.columns = where, columns
        more = f", nor, in later records, in {quoted_names(list(later))}" if later else ""
        super().__init__(
            f"{where}: the model would not see what is in {quoted_names(list(columns))}{more}. "
            + advice(data, columns | (later or {}), "Move what it needs into the conversation")
        )


def require_no_loss(record: Record, sides: Sequence[Conversation], data: Data, known: Iterable[str]) -> None:
    """`known` are the columns that the caller honours, or holds back."""
    passed_over = {*record.used, *known, *_earlier_wordings(record)}
    rest = {name: each for name, each in record.items() if name not in passed_over and not is_never_input(name, each)}
    if rest and any(_has_a_question(record.get(name)) for name in record.used):
        by_products = set(_by_products(record)) if sides[0].answers else set()
        rest = {name: each for name, each in rest.items() if name not in by_products and not is_metadata(name, each)}
    if not rest:
        return
    messages = [message for side in sides for message in side.messages]
    said = _plain("".join(leaf for _, leaf in leaves(messages) if isinstance(leaf, str)))
    asked = [each["content"] for each in messages if each["role"] == "user"][:1]
    if record.used >= {"instruction", "input"} and isinstance(record["instruction"], str):
        asked = [record["instruction"]]  # a layout has a heading between the two
    answered = [each["content"] for each in messages if each["role"] == "assistant"][:1]
    answered = answered or [str(record[name]) for name in filter(None, [first_of(record, forms.ANSWERS)])]

    def repeats(name: str) -> bool:
        """These two often hold the question, or the whole exchange, in the layout of some other template."""
        parts = {"prompt": asked, "text": asked + answered}.get(name) if any(asked) else None
        if parts and isinstance(rest[name], str) and not forms.are_turns(structured(rest[name])):
            in_order = _plain(rest[name]).partition(_plain(parts[0]) or " ")
            if in_order[1] and all(_plain(each) in in_order[2] for each in parts[1:]):
                return True
        return is_within(rest[name], said)

    if lost := {name: each for name, each in rest.items() if is_verdict(name, each) or not repeats(name)}:
        raise UnusedColumns(record.where, lost, data)


def is_within(value: Any, said: str) -> bool:
    """Returns whether each text of a value occurs in `said`, which is in lower case and has no white space."""
    texts = (leaf for path, leaf in leaves(structured(value)) if path[-1:] not in (("role",), ("from",), ("type",)))
    return all(
        isinstance(text, str) and text.lower() not in ("true", "false") and _occurs(text, said) for text in texts
    )


def _occurs(text: str, said: str) -> bool:
    thought = inline_thought(text)
    return _plain(text) in said or bool(thought and _plain(thought.answer) in said)


def _plain(text: str) -> str:
    return squeezed(text).lower()


def _has_a_question(value: Any) -> bool:
    turns = structured(value)
    return forms.are_turns(turns) and any(known_role(lowered(each)) == "user" for each in turns)


def _earlier_wordings(record: Record) -> list[str]:
    """Returns names such as `original_question`. Beside an instruction, that may be the text to work on."""
    return [] if "instruction" in record else [f"original_{name}" for name in ("question", "query", "prompt")]


def _by_products(record: Record) -> Iterator[str]:
    """A list of words or numbers, as long as that of the other answers, says something of each of those."""
    counts = {len(each) for name in _OTHER_ANSWERS if isinstance(each := structured(record.get(name)), list)}
    for name, value in record.items():
        is_of_each = bool(counts) and isinstance(items := structured(value), list) and len(items) in counts
        is_of_each = is_of_each and all(len(str(each).split()) == 1 for each in items)
        if is_of_each or (_BY_PRODUCTS.search(name) and not is_verdict(name, value)):
            yield name
