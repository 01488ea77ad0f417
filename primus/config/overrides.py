"""Reads `key=value` arguments: Hydra's grammar, except that text arrives as typed.

Hydra's grammar rejects `café`, `~/x` and `node[01-04]`, and turns `1.10` into `1.1`.
"""

import functools
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, RangeSweep
from hydra.errors import HydraException

from primus.config import keys
from primus.config.convert import spell
from primus.config.groups import GROUPS, Catalog
from primus.errors import Refusal

MAX_POINTS = 10_000
CHOICES = (*GROUPS, "recipe")

_ARGUMENT = re.compile(r"(?P<sign>\+\+|\+|~|)(?P<key>[\w.-]+)(=(?P<value>.*))?", re.DOTALL)
_QUOTED = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)\"""", re.DOTALL)


@dataclass(frozen=True)
class Override:
    key: str
    value: Any
    remove: bool = False
    """`~key`: back to the schema's default, or out of an open map."""

    def __str__(self) -> str:
        if self.remove:
            return f"~{self.key}"
        return f"{'+' if keys.open_map_of(self.key) else ''}{self.key}={spell(self.value)}"


def expand(arguments: Sequence[str], catalog: Catalog, *, multirun: bool) -> list[tuple[Override, ...]]:
    """The overrides of each run that the arguments describe: one run, or the product under `-m`."""
    axes = [_axis(argument, catalog, multirun) for argument in arguments]
    if math.prod(map(len, axes)) > MAX_POINTS:
        raise Refusal(f"This sweep has more than {MAX_POINTS:,} points. Split it into smaller ones.")
    return list(itertools.product(*axes))


def _axis(argument: str, catalog: Catalog, multirun: bool) -> list[Override]:
    match = _ARGUMENT.fullmatch(argument)
    if not match or (match["value"] is None and match["sign"] != "~"):
        name = argument.partition("=")[0]
        raise Refusal(f"Cannot read {name!r}. An override is key=value, such as train.steps=100; see --help.")
    key, text = match["key"], match["value"]
    if key.removesuffix(".name") in CHOICES and key not in CHOICES:
        raise Refusal(f"{key} follows the option that is chosen. Use {key.removesuffix('.name')}=...")
    if match["sign"] == "~":
        if key in CHOICES:
            raise Refusal(f"Every run has a {key}, so ~{key} cannot work. Choose one with {key}=...")
        keys.type_of(key)
        return [Override(key, None, remove=True)]
    if key not in CHOICES and keys.is_text(key):
        return [Override(key, _text(key, each)) for each in (_split(text) if multirun else [text])]
    values = _hydra_values(key, text, catalog)
    if len(values) != 1 and not multirun:
        raise Refusal(f"{key}={text} is a sweep. Add -m to run each value.")
    if not values:
        raise Refusal(f"{key}={text} has no values. Give at least one.")
    return [Override(key, spell(value) if key in CHOICES else value) for value in values]


@functools.cache
def _parser() -> OverridesParser:
    return OverridesParser.create()


def _hydra_values(key: str, text: str, catalog: Catalog) -> list[Any]:
    try:
        parsed = _parser().parse_override(f"value={text}")
        value = parsed.value()
        if isinstance(value, Glob):
            return list(value.filter(list(catalog.options(key))))
        if isinstance(value, RangeSweep) and next(itertools.islice(value.range(), MAX_POINTS, None), None) is not None:
            value.shuffle = False  # it would list the whole range, which is about to be refused
        if not parsed.is_sweep_override():
            return [value]
        return list(itertools.islice(parsed.sweep_iterator(_unquote), MAX_POINTS + 1))
    except (HydraException, ArithmeticError, ValueError, RecursionError):
        # The type check, or the list of options, explains this better than the grammar does.
        return [text]


def _unquote(element: Any) -> Any:
    return getattr(element, "text", element)


def _text(key: str, typed: str) -> str | list[str] | None:
    if typed == "null" and keys.is_optional(key):
        return None
    if keys.takes_list(key) and re.fullmatch(r"\[(?! .* ]$).*]", typed, re.DOTALL):  # `[ -f x ]` is shell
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
