"""Rewrites the records of other programs into the columns and the lists of turns that `forms` reads."""

import re

from primus.data.conversations import forms
from primus.data.conversations.forms import Record
from primus.data.conversations.values import Fields, column, first_of, lower_keys, structured
from primus.errors import Refusal

_OPENAI_PAIR = {"preferred_output": "chosen", "non_preferred_output": "rejected"}
_LISTS_OF_OBJECTS = ("tools", "functions", "documents")
_OPENS_A_LIST = re.compile(r"""\s*\[\s*\{\s*["']""")
_ROLE = re.compile(r"""["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt)["']""", re.IGNORECASE)
_NUMPY_SYNTAX = re.compile(
    r"""(?P<text>'(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?)|(?P<gap>(?<=\})\s+(?=\{))|array(?=\()|,\s*dtype=\w+(?=\))"""
)
_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")


def normalised(record: Record, field: str | None) -> Record:
    """Returns a record with the lists in its cells parsed, and with OpenAI's and Anthropic's pairs in the usual
    columns.
    """
    columns = dict(record)
    for name in columns.keys() & {
        *forms.COLUMNS,
        *forms.ANSWERS,
        *_OPENAI_PAIR,
        *_LISTS_OF_OBJECTS,
        "history",
        column(field),
    }:
        if isinstance(columns[name], str) and _OPENS_A_LIST.match(columns[name]):
            columns[name] = _list_in_a_cell(columns[name], name, record.where)
    if columns.keys() >= _OPENAI_PAIR.keys() and not first_of(columns, forms.PAIR):
        columns = _from_openai_pair(columns)
    sides = [columns.get(name) for name in forms.PAIR]
    is_transcript = all(isinstance(each, str) and each.startswith("\n\nHuman:") for each in sides)
    if is_transcript and not first_of(columns, (*forms.PROMPTS, *forms.TURNS)):
        columns |= {name: _turns_of_transcript(columns[name]) for name in forms.PAIR}
    return Record(columns, record.where)


def _list_in_a_cell(text: str, name: str, where: str) -> object:
    """Parses a list of objects as `Dataset.to_csv` writes it: in NumPy's format, with no commas between them."""
    if not (name in _LISTS_OF_OBJECTS or _ROLE.search(text)) or structured(text) is not text:
        return text
    parsed = structured(_NUMPY_SYNTAX.sub(lambda found: found["text"] or ("," if found["gap"] else ""), text))
    if not isinstance(parsed, list):
        raise Refusal(
            f"{where}: {name} begins like a list, and is neither JSON nor Python: it ends in {text[-40:]!r}. "
            "Mend it; or, if it is meant as text, make it the content of a turn."
        )
    return parsed


def _from_openai_pair(columns: Fields) -> Fields:
    """Returns the usual columns of one of OpenAI's pairs, which has its messages and tools within `input`."""
    if isinstance(request := structured(columns.get("input")), dict):
        columns = lower_keys(request) | {name: value for name, value in columns.items() if name != "input"}
    return {_OPENAI_PAIR.get(name, name): value for name, value in columns.items()}


def _turns_of_transcript(text: str) -> list[Fields]:
    """Returns the turns of one side of Anthropic's pairs, which is a text in which each turn opens with its speaker."""
    pieces = _SPEAKER.split(text)[1:]
    return [{"role": role, "content": content} for role, content in zip(pieces[::2], pieces[1::2], strict=True)]
