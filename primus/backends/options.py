"""Checks the value of a backend's native option against the kinds that its `options.yaml` lists."""

from collections.abc import Sequence
from typing import Any

from primus.config.convert import spell
from primus.errors import Refusal, one_of


def check_kind(key: str, value: Any, kinds: Sequence[str]) -> None:
    """A kind is a Python type's name, or `=word` for that word alone."""
    own = {f"={value}", type(value).__name__.removesuffix("Type"), *["float"] * (type(value) is int)}
    if own.isdisjoint(kinds):
        quote = f" For text, quote it: \"'{value}'\"." if "str" in kinds else ""
        wanted = one_of(kind.lstrip("=") for kind in kinds)
        raise Refusal(f"{key}={spell(value)} is not valid: it must be {wanted}.{quote}")


def check_words(key: str, value: Any, words: Sequence[str], *, any_case: bool = False) -> None:
    """Of an option that is typed as any text, or a list of any, and of which the backend knows only some."""
    for each in value if isinstance(value, list | tuple) else [] if value is None else [value]:
        if each not in words and not (any_case and str(each).lower() in map(str.lower, words)):
            raise Refusal(f"{key}={spell(value)} is not valid: it takes {one_of(words)}.")
