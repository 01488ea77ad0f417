"""Reads overrides from `key=value` arguments, the site's file and sweep files.

The grammar is Hydra's, except that text arrives as typed: Hydra's rejects `café`, `~/x` and `node[01-04]`, and turns
`1.10` into `1.1`.
"""

import functools
import itertools
import math
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, RangeSweep
from hydra.errors import HydraException

from primus.config import keys
from primus.config.convert import spell
from primus.config.groups import GROUPS, Catalog, shipped
from primus.config.limits import check_limits
from primus.errors import Refusal, did_you_mean

MAX_POINTS = 10_000
CHOICES = (*GROUPS, "recipe")

_ARGUMENT = re.compile(r"(?P<sign>\+\+|\+|~|)(?P<key>[\w.-]+)(=(?P<value>.*))?", re.DOTALL)
_QUOTED = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)\"""", re.DOTALL)
MAX_VALUES = 20_000
"""Twice the points of the largest sweep."""
_NULLS = ("", "~", "null")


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


Point = tuple[Override, ...]


def read_yaml(path: Path) -> dict[str, Any]:
    """A mapping in which every scalar is still a string.

    YAML alone would read `time: 1:30:00` as the number 5400 and `NCCL_DEBUG: on` as true.
    """
    try:
        check_limits(path, MAX_VALUES)
        content = path.read_bytes()
        if any(isinstance(token, yaml.AliasToken) for token in yaml.scan(content)):
            raise Refusal(f"{path} uses a YAML alias (*name), which Primus does not read. Write the value out.")
        tree = yaml.load(content, yaml.BaseLoader) or {}
    except OSError as error:
        raise Refusal(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        # The full message quotes the line, which may hold a secret.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise Refusal(f"{path}{line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError):
        raise Refusal(f"{path} is not a YAML file. Save it as plain UTF-8 text.") from None
    if not isinstance(tree, dict):
        raise Refusal(f"{path} must hold `key: value` lines.")
    return tree


def site_overrides(catalog: Catalog) -> list[Override]:
    """The site's settings. `hw: mi300x` chooses an option, and `hw.memory_gib: 180` sets a key."""
    named = os.environ.get("PRIMUS_SITE")
    path = Path(named).expanduser() if named else shipped("conf") / "site.yaml"
    if not named and not path.exists():
        return []
    tree = read_yaml(path)
    try:
        return list(overrides_in(tree, catalog))
    except Refusal as refusal:
        raise Refusal(f"In {path}: {refusal}") from None


def overrides_in(tree: dict[str, Any], catalog: Catalog) -> Iterator[Override]:
    flat = keys.flatten(tree)
    for entry in flat.pop("defaults", []):  # Hydra's own way to choose: `- override /hw: mi300x`
        if isinstance(entry, dict):
            flat = {name.removeprefix("override ").lstrip("/"): option for name, option in entry.items()} | flat
    for key, value in flat.items():
        if value in _NULLS and keys.is_section(key) and (not value or key not in CHOICES):
            continue  # a section with all its lines commented out
        if key.removesuffix(".name") in CHOICES:
            yield Override(key.removesuffix(".name"), str(value))
        elif value in _NULLS and keys.is_optional(key):
            yield Override(key, None)
        elif keys.is_text(key):
            yield Override(key, value)
        else:
            yield from expand([f"{key}={spell(value)}"], catalog, multirun=False)[0]


def sweep_files(catalog: Catalog) -> dict[str, Path]:
    folders = [shipped("sweeps"), *(folder / "sweeps" for folder in catalog.user_dirs[::-1])]
    return dict(sorted({path.stem: path for folder in folders for path in folder.glob("*.yaml")}.items()))


def sweep_name(arguments: Sequence[str]) -> str | None:
    named = [each.partition("=")[2] for each in arguments if each.lstrip("+").startswith("sweep=")]
    return named[-1] if named else None


def sweep_points(arguments: Sequence[str], catalog: Catalog) -> list[Point]:
    """Each point once. The command line beats a file's point, which beats its shared overrides."""
    typed = expand([each for each in arguments if sweep_name([each]) is None], catalog, multirun=True)
    name = sweep_name(arguments)
    listed = [()] if name is None else _from_file(_find(name, catalog), catalog)
    if len(listed) * len(typed) > MAX_POINTS:
        raise Refusal(f"This sweep has more than {MAX_POINTS:,} points. Split it into smaller ones.")
    points = ({each.key: each for each in (*first, *then)} for first, then in itertools.product(listed, typed))
    return list({frozenset(map(str, point.values())): tuple(point.values()) for point in points}.values())


def _find(name: str, catalog: Catalog) -> Path:
    if name.lower().endswith((".yaml", ".yml")):
        return Path(name).expanduser()
    known = sweep_files(catalog)
    if name not in known:
        raise Refusal(
            f"sweep={name} is not a sweep.{did_you_mean(name, known)} "
            f"Use one of {', '.join(known)}, or the path of a .yaml file."
        )
    return known[name]


def _from_file(path: Path, catalog: Catalog) -> list[Point]:
    tree = read_yaml(path)
    try:
        for name in tree.keys() - {"overrides", "points"}:
            raise Refusal(f"{name} is not a section.{did_you_mean(name, ['overrides', 'points'])}")
        shared, listed = _arguments(tree.get("overrides", "")), tree.get("points") or [""]
        if not isinstance(listed, list) or not (shared or listed != [""]):
            raise Refusal("a sweep has `overrides:`, a list of `points:`, or both.")
        points: list[Point] = []
        for entry in listed:
            points += expand([*shared, *_arguments(entry)], catalog, multirun=True)
            if len(points) > MAX_POINTS:
                break
    except Refusal as refusal:
        raise Refusal(f"In {path}: {refusal}") from None
    return points


def _arguments(entry: Any) -> list[str]:
    """Overrides may be a line as one would type it, a list of them, or a mapping."""
    if isinstance(entry, dict):
        return [f"{key}={spell(value)}" for key, value in keys.flatten(entry).items()]
    if isinstance(entry, list):
        return [word for item in entry for word in ([item] if isinstance(item, str) else _arguments(item))]
    try:
        return shlex.split(entry)
    except ValueError:
        raise Refusal("a line of overrides has a quote that is not closed.") from None
