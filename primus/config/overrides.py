"""Reads overrides from `key=value` arguments, the site's file and sweep files."""

import contextlib
import itertools
import math
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from primus.config import hydra_keys, keys
from primus.config.convert import format_value
from primus.config.files import ConfigFiles
from primus.config.grammar import MAX_POINTS, Interval, hydra_values, quoted_if_needed, text_values
from primus.config.groups import EXPERIMENT, GROUPS, Catalog, shipped
from primus.errors import Refusal, did_you_mean

CHOICES = (*GROUPS, "recipe")
NAME_A_FILE = (EXPERIMENT, hydra_keys.LAUNCHER)
"""Groups whose options are read as overrides are, and so beat the recipe and the site."""
MAX_VALUES = 20_000
"""Twice the points of the largest sweep."""

_ARGUMENT = re.compile(r"(?P<sign>\+\+|\+|~|)(?P<key>[\w./-]+)(=(?P<value>.*))?", re.DOTALL)
_NULLS = ("", "~", "null")


@dataclass(frozen=True)
class Override:
    key: str
    value: Any
    remove: bool = False
    """`~key`: back to the schema's default, or out of an open map."""
    file: Path | None = field(default=None, compare=False)
    """The site's or an experiment's, if it was not typed."""

    def __str__(self) -> str:
        if self.remove:
            return f"~{self.key}"
        plus = "+" if self.key == EXPERIMENT or keys.open_map_of(self.key) else ""
        return f"{plus}{self.key}={format_value(self.value)}"

    @property
    def as_typed(self) -> str:
        """With the quotes that the items of a list of text need, to be read back as they are."""
        if not isinstance(self.value, list) or not keys.is_text(self.key):
            return str(self)
        return str(replace(self, value=list(map(quoted_if_needed, self.value))))


Point = tuple[Override, ...]


def expand(arguments: Sequence[str], catalog: Catalog, *, multirun: bool) -> list[Point]:
    """The overrides of each run that the arguments describe: one run, or the product under `-m`."""
    found = axes(arguments, catalog, multirun=multirun)
    for first in (axis[0] for axis in found if isinstance(axis[0].value, Interval)):
        raise Refusal(f"{first.key} is given an interval, which only a search draws from. Add -m search=optuna.")
    if math.prod(map(len, found)) > MAX_POINTS:
        raise Refusal(f"This sweep has more than {MAX_POINTS:,} points. Split it into smaller ones.")
    return list(itertools.product(*found))


def axes(arguments: Sequence[str], catalog: Catalog, *, multirun: bool) -> list[list[Override]]:
    """The values of each argument, under Primus's own keys."""
    matches = [_match(argument) for argument in arguments]
    typed = hydra_keys.in_force([match["key"] for match in matches], multirun=catalog.multirun)
    found = (_axis(match, catalog, multirun) for match in matches if match["key"] in typed)
    return [axis for axis in found if axis]


def _match(argument: str) -> re.Match[str]:
    match = _ARGUMENT.fullmatch(argument)
    if not match or (match["value"] is None and match["sign"] != "~"):
        name = argument.partition("=")[0]
        raise Refusal(f"Cannot read {name!r}. An override is key=value, such as train.steps=100; see --help.")
    return match


def _axis(match: re.Match[str], catalog: Catalog, multirun: bool) -> list[Override]:
    key, text = hydra_keys.our_key(match["key"], match["value"]), match["value"]
    if key is None:
        return []
    _refuse_own_group(key, catalog)
    if key.removesuffix(".name") in CHOICES and key not in CHOICES:
        raise Refusal(f"{key} follows the option that is chosen. Use {key.removesuffix('.name')}=...")
    if match["sign"] == "~":
        if key in CHOICES:
            raise Refusal(f"Every run has a {key}, so ~{key} cannot work. Choose one with {key}=...")
        keys.type_of(key)
        return [Override(key, None, remove=True)]
    is_group = key in (*CHOICES, hydra_keys.LAUNCHER) or (key == EXPERIMENT and text.startswith("glob("))
    if is_group or not keys.is_text(key):
        values = hydra_values(text, lambda: list(catalog.options(key)))
    else:
        values = text_values(key, text, multirun=multirun)
    if len(values) != 1 and not multirun:
        raise Refusal(f"{key}={text} is a sweep. Add -m to run each value.")
    if not values:
        raise Refusal(f"{key}={text} has no values. Give at least one.")
    return [
        Override(*hydra_keys.our_value(match["key"], key, format_value(each) if is_group else each)) for each in values
    ]


def _refuse_own_group(key: str, catalog: Catalog) -> None:
    is_ours = key in (*CHOICES, *NAME_A_FILE) or key in keys.key_types()
    if not is_ours and "." not in key and any((folder / key).is_dir() for folder in catalog.user_dirs):
        raise Refusal(
            f"{key} is not one of Primus's groups, and it takes no others. "
            f"Move those files to experiment/{key}/, and combine them: +experiment=[NAME,{key}/OPTION]."
        )


def read_yaml(path: Path, files: ConfigFiles = Catalog.files) -> dict[str, Any]:
    """A mapping in which every scalar is still a string.

    YAML alone would read `time: 1:30:00` as the number 5400 and `NCCL_DEBUG: on` as true.
    """
    try:
        content = files.read(path, MAX_VALUES)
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
    if not (path := catalog.files.site_file(shipped("conf") / "site.yaml")):
        return []
    found = overrides_of_file(path, read_yaml(path, catalog.files), catalog)
    for each in (each for each in found if each.key in NAME_A_FILE):
        raise Refusal(f"In {path}: the site's file names no other file. Give {each} on the command line.")
    return found


def overrides_of_file(path: Path, tree: dict[str, Any], catalog: Catalog) -> list[Override]:
    with _naming(path):
        return [replace(each, file=path) for each in overrides_in(tree, catalog)]


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise Refusal(f"In {path}: {refusal}") from None


def overrides_in(tree: dict[str, Any], catalog: Catalog) -> Iterator[Override]:
    flat = keys.flatten(tree)
    flat = choices_in(flat.pop("defaults", [])) | flat
    if flat.get("model.hf.source") not in (None, *_NULLS):  # as `--cfg job` prints a model that was named
        flat["model.name"] = flat["model.hf.source"]
    for name, value in flat.items():
        if value in _NULLS and (name.startswith("hydra") or name in ("objective", "recipe") or keys.is_section(name)):
            continue  # a section with all its lines commented out, or what is left to its default
        if name == "recipe" and "/" in value:
            continue  # a saved config names the recipe that applied, and holds its values
        if name.startswith(hydra_keys.PARAMS):
            yield Override(name, value)
            continue
        if name in hydra_keys.not_in_force(multirun=catalog.multirun):
            continue
        if (key := hydra_keys.our_key(name, format_value(value))) is None:
            continue
        _refuse_own_group(key, catalog)
        if key.removesuffix(".name") in (*CHOICES, hydra_keys.LAUNCHER):
            yield Override(*hydra_keys.our_value(name, key.removesuffix(".name"), str(value)))
        elif value in _NULLS and keys.is_optional(key):
            yield Override(key, None)
        elif keys.is_text(key) or value == "???":
            yield Override(*hydra_keys.our_value(name, key, value))
        else:
            yield from expand([f"{key}={format_value(value)}"], catalog, multirun=False)[0]


def choices_in(defaults: Any) -> dict[str, Any]:
    """Hydra's own way to choose, in a defaults list: `- override /hw: mi300x`."""
    if not isinstance(defaults, list) and defaults not in _NULLS:
        raise Refusal("defaults must be a list, with lines such as `- override /model: llama3_8b`.")
    pairs = (pair for entry in defaults if isinstance(entry, dict) for pair in entry.items())
    chosen = {name.split()[-1].lstrip("/"): (name, option) for name, option in pairs if name.strip()}
    return {
        group: option.removesuffix(".yaml") if isinstance(option, str) else option
        for group, (name, option) in chosen.items()
        if option not in _NULLS and (group in (*CHOICES, EXPERIMENT) or not name.startswith("optional "))
    }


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


def sweep_axes(arguments: Sequence[str], catalog: Catalog) -> tuple[list[list[Override]], bool]:
    """Those of the command line over those of a sweep file's first point, and whether the file has further points."""
    found = axes([each for each in arguments if sweep_name([each]) is None], catalog, multirun=True)
    if (name := sweep_name(arguments)) is None:
        return found, False
    first, *others = _lines(path := _find(name, catalog), catalog)
    with _naming(path):
        return [*axes(first, catalog, multirun=True), *found], bool(others)


def _from_file(path: Path, catalog: Catalog) -> list[Point]:
    points: list[Point] = []
    for line in _lines(path, catalog):
        with _naming(path):
            points += expand(line, catalog, multirun=True)
        if len(points) > MAX_POINTS:
            break
    return points


def _lines(path: Path, catalog: Catalog) -> list[list[str]]:
    """The arguments of each entry of `points`."""
    tree = read_yaml(path, catalog.files)
    with _naming(path):
        for name in tree.keys() - {"overrides", "points"}:
            raise Refusal(f"{name} is not a section.{did_you_mean(name, ['overrides', 'points'])}")
        shared, listed = _arguments(tree.get("overrides", "")), tree.get("points") or [""]
        if not isinstance(listed, list) or not (shared or listed != [""]):
            raise Refusal("a sweep has `overrides:`, a list of `points:`, or both.")
        return [[*shared, *_arguments(entry)] for entry in listed]


def _arguments(entry: Any) -> list[str]:
    """Overrides may be a line as one would type it, a list of them, or a mapping."""
    if isinstance(entry, dict):
        return [f"{key}={format_value(value)}" for key, value in keys.flatten(entry).items()]
    if isinstance(entry, list):
        return [word for item in entry for word in ([item] if isinstance(item, str) else _arguments(item))]
    try:
        return shlex.split(entry)
    except ValueError:
        raise Refusal("a line of overrides has a quote that is not closed.") from None
