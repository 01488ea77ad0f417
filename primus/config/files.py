"""Reads the site's file and sweep files as overrides, with text as it was typed.

YAML alone would read `time: 1:30:00` as the number 5400 and `NCCL_DEBUG: on` as true.
"""

import itertools
import os
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from primus.config import keys
from primus.config.convert import spell
from primus.config.groups import Catalog, shipped
from primus.config.limits import check_limits
from primus.config.overrides import CHOICES, MAX_POINTS, Override, expand
from primus.errors import Refusal, did_you_mean

MAX_VALUES = 20_000
"""Twice the points of the largest sweep."""
_NULLS = ("", "~", "null")
Point = tuple[Override, ...]


def read_yaml(path: Path) -> dict[str, Any]:
    """A mapping in which every scalar is still a string."""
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
