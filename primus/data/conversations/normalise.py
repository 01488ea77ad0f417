"""Rewrites the records of other programs into the columns and the lists of turns that the forms have."""

import re

from primus.data.conversations import forms
from primus.data.conversations.forms import Record
from primus.data.conversations.values import Fields, column, first_of, lowered, structured
from primus.errors import Refusal

_OPENAI_PAIR = {"preferred_output": "chosen", "non_preferred_output": "rejected"}
_OF_OBJECTS = ("tools", "functions", "documents")
_OPENS_A_LIST = re.compile(r"""\s*\[\s*\{\s*["']""")
_ROLE = re.compile(r"""["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt)["']""", re.IGNORECASE)
_OF_NUMPY = re.compile(
    r"""(?P<text>'(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?)|(?P<gap>(?<=\})\s+(?=\{))|array(?=\()|,\s*dtype=\w+(?=\))"""
)
_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")


def respelt(record: Record, field: str | None) -> Record:
    columns = dict(record)
    for name in columns.keys() & {
        *forms.COLUMNS,
        *forms.ANSWERS,
        *_OPENAI_PAIR,
        *_OF_OBJECTS,
        "history",
        column(field),
    }:
        if isinstance(columns[name], str) and _OPENS_A_LIST.match(columns[name]):
            columns[name] = _list_in_a_cell(columns[name], name, record.where)
    if columns.keys() >= _OPENAI_PAIR.keys() and not first_of(columns, forms.PAIR):
        columns = _of_openai(columns)
    sides = [columns.get(name) for name in forms.PAIR]
    is_transcript = all(isinstance(each, str) and each.startswith("\n\nHuman:") for each in sides)
    if is_transcript and not first_of(columns, (*forms.PROMPTS, *forms.TURNS)):
        columns |= {name: _turns_of_transcript(columns[name]) for name in forms.PAIR}
    return Record(columns, record.where)


def _list_in_a_cell(text: str, name: str, where: str) -> object:
    """Reads what `Dataset.to_csv` writes, which is NumPy's spelling: it has no commas between its objects."""
    if not (name in _OF_OBJECTS or _ROLE.search(text)) or structured(text) is not text:
        return text
    parsed = structured(_OF_NUMPY.sub(lambda found: found["text"] or ("," if found["gap"] else ""), text))
    if not isinstance(parsed, list):
        raise Refusal(
            f"{where}: {name} begins like a list, and is neither JSON nor Python: it ends in {text[-40:]!r}. "
            "Mend it; or, if it is meant as text, make it the content of a turn."
        )
    return parsed


def _of_openai(columns: Fields) -> Fields:
    """OpenAI's pairs have their messages and tools within `input`."""
    if isinstance(request := structured(columns.get("input")), dict):
        columns = lowered(request) | {name: value for name, value in columns.items() if name != "input"}
    return {_OPENAI_PAIR.get(name, name): value for name, value in columns.items()}


def _turns_of_transcript(text: str) -> list[Fields]:
    """Anthropic's pairs are texts in which each turn opens with its speaker."""
    pieces = _SPEAKER.split(text)[1:]
    return [{"role": role, "content": said} for role, said in zip(pieces[::2], pieces[1::2], strict=True)]
