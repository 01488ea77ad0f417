"""Parses what stands to the right of an override's `=`.

The grammar is Hydra's, except that text arrives as typed: Hydra rejects `café`, `~/x` and `node[01-04]`, and turns
`1.10` into `1.1`.
"""

import functools
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, IntervalSweep, RangeSweep
from hydra.errors import HydraException

from primus.config import keys

MAX_POINTS = 10_000
_QUOTED = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)\"""", re.DOTALL)
_CHOICE = re.compile(r"choice\((.*)\)", re.DOTALL)


@dataclass(frozen=True)
class Interval:
    """Hydra's `interval(low, high)`, which only a search can draw from."""

    low: float
    high: float
    is_log: bool


@functools.cache
def _parser() -> OverridesParser:
    return OverridesParser.create()


def hydra_values(text: str, options: Callable[[], list[str]] = list) -> list[Any]:
    """Parses text by Hydra's grammar into one value, or a sweep's values. A `glob` picks among `options`.

    It returns at most one more than `MAX_POINTS`, which is enough for the caller to refuse the sweep.
    """
    try:
        parsed = _parser().parse_override(f"value={text}")
        value = parsed.value()
        if isinstance(value, Glob):
            return list(value.filter(options()))
        if isinstance(value, IntervalSweep):
            return [Interval(value.start or 0, value.end or 0, "log" in value.tags)]
        if isinstance(value, RangeSweep) and next(itertools.islice(value.range(), MAX_POINTS, None), None) is not None:
            value.shuffle = False  # it would list the whole range, which is about to be refused
        if not parsed.is_sweep_override():
            return [value]
        return list(itertools.islice(parsed.sweep_iterator(_unquote), MAX_POINTS + 1))
    except (HydraException, ArithmeticError, ValueError, RecursionError):
        # The type check, or the list of options, explains this better than the grammar does.
        return [text]


def parse_value(text: str) -> Any:
    """Parses an environment variable's text, such as `false` or `1e-3`, as it would be parsed in an override."""
    values = hydra_values(text)
    return values[0] if len(values) == 1 and not isinstance(values[0], Interval) else text


def text_values(key: str, text: str, *, multirun: bool) -> list[str | list[str] | None]:
    """Returns the values of a key that takes text, as they were typed. Commas make a sweep only under `-m`."""
    if multirun and (choice := _CHOICE.fullmatch(text)):
        return [_text(key, each.strip()) for each in _split(choice[1])]
    return [_text(key, each) for each in (_split(text) if multirun else [text])]


def quoted_if_needed(text: str) -> str:
    return text if re.fullmatch(r"[\w./=-]+", text) else '"' + text.replace('"', '\\"') + '"'


def _unquote(element: Any) -> Any:
    return getattr(element, "text", element)


def _text(key: str, typed: str) -> str | list[str] | None:
    if typed == "null" and keys.is_optional(key):
        return None
    # `[ -f x ]` is shell, and `[INST] Hi [/INST]` a prompt.
    closes_early = "]" in _QUOTED.sub("", typed[1:-1]).partition("[")[0]
    if keys.takes_list(key) and re.fullmatch(r"\[(?! .* ]$).*]", typed, re.DOTALL) and not closes_early:
        return [_without_quotes(item.strip()) for item in _split(typed[1:-1]) if item.strip()]
    return _without_quotes(typed)


def _without_quotes(typed: str) -> str:
    if not _QUOTED.fullmatch(typed):
        return typed
    return typed[1:-1].replace("\\" + typed[0], typed[0])


def _split(text: str) -> Iterator[str]:
    """Splits at the commas outside quotes and brackets. Only a value's first character opens a quote."""
    start = index = depth = 0
    while index < len(text):
        if not text[start:index].strip() and (quoted := _QUOTED.match(text, index)):
            index = quoted.end()
            continue
        depth = max(0, depth + (text[index] in "[{(") - (text[index] in "]})"))
        if text[index] == "," and depth == 0:
            yield text[start:index]
            start = index + 1
        index += 1
    yield text[start:]
