"""Expands a sweep into its points, from the command line and from the file that `sweep=NAME` names."""

import itertools
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from primus.config import keys
from primus.config.convert import format_value
from primus.config.grammar import MAX_POINTS
from primus.config.groups import Catalog, shipped
from primus.config.override_files import read_yaml, refusals_naming
from primus.config.overrides import Override, Point, axes, expand
from primus.errors import Refusal, did_you_mean


def sweep_files(catalog: Catalog) -> dict[str, Path]:
    """Returns the sweep files by name. A file in the user's config folders replaces a shipped one."""
    folders = [shipped("sweeps"), *(folder / "sweeps" for folder in catalog.user_dirs[::-1])]
    return dict(sorted({path.stem: path for folder in folders for path in folder.glob("*.yaml")}.items()))


def sweep_name(arguments: Sequence[str]) -> str | None:
    named = [each.partition("=")[2] for each in arguments if each.lstrip("+").startswith("sweep=")]
    return named[-1] if named else None


def sweep_points(arguments: Sequence[str], catalog: Catalog) -> list[Point]:
    """Returns the sweep's points, without duplicates.

    The command line beats an entry of the file's `points`, which beats the file's shared `overrides`.
    """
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
    """Returns the values of each key that a search may draw from, and whether the sweep file lists several points.

    The values come from the file's first point, and then from the command line, which beats it.
    """
    found = axes([each for each in arguments if sweep_name([each]) is None], catalog, multirun=True)
    if (name := sweep_name(arguments)) is None:
        return found, False
    first, *others = _lines(path := _find(name, catalog), catalog)
    with refusals_naming(path):
        return [*axes(first, catalog, multirun=True), *found], bool(others)


def _from_file(path: Path, catalog: Catalog) -> list[Point]:
    points: list[Point] = []
    for line in _lines(path, catalog):
        with refusals_naming(path):
            points += expand(line, catalog, multirun=True)
        if len(points) > MAX_POINTS:
            break
    return points


def _lines(path: Path, catalog: Catalog) -> list[list[str]]:
    """Returns the arguments of each entry of a sweep file's `points`, each after the shared `overrides`."""
    tree = read_yaml(path, catalog.files)
    with refusals_naming(path):
        if name := min(tree.keys() - {"overrides", "points"}, default=None):
            raise Refusal(f"{name} is not a section.{did_you_mean(name, ['overrides', 'points'])}")
        shared, listed = _arguments(tree.get("overrides", "")), tree.get("points") or [""]
        if not isinstance(listed, list) or not (shared or listed != [""]):
            raise Refusal("a sweep has `overrides:`, a list of `points:`, or both.")
        return [[*shared, *_arguments(entry)] for entry in listed]


def _arguments(entry: Any) -> list[str]:
    """Returns the arguments in a sweep file's entry, which is a line as one would type it, a list or a mapping."""
    if isinstance(entry, dict):
        return [f"{key}={format_value(value)}" for key, value in keys.flatten(entry).items()]
    if isinstance(entry, list):
        return [word for item in entry for word in ([item] if isinstance(item, str) else _arguments(item))]
    try:
        return shlex.split(entry)
    except ValueError:
        raise Refusal("a line of overrides has a quote that is not closed.") from None
