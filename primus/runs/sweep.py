"""A sweep's folder: `sweep.json` says which overrides each numbered run has."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from primus.config.keys import effect_of, is_key
from primus.errors import Refusal
from primus.io.files import read_json, write_json
from primus.runs.folder import RunFolder
from primus.runs.result import FORMAT_VERSION

REMOVED = "(removed)"
"""Holds the number of a run that is gone, and matches no point."""


def points_file(path: Path) -> Path:
    return path / "sweep.json"


def is_sweep(path: Path) -> bool:
    return any(map(os.path.isfile, (points_file(path), RunFolder(path / "0").point_file)))


def read_points(path: Path) -> list[list[str]]:
    """The overrides of run 0, run 1, and so on. A list that is lost is rebuilt from the runs' own."""
    if not is_sweep(path):
        return []
    if isinstance(points := (read_json(points_file(path)) or {}).get("points"), list):
        return [list(point) for point in points]
    own = {int(run.path.name): read_json(run.point_file) for run in _numbered_runs(path)}
    if lost := [number for number, point in own.items() if not point]:
        raise Refusal(
            f"Cannot read {points_file(path)} as a sweep's list of points, and run {lost[0]} has no copy of its own. "
            "`resume` goes on with the runs that are there; give new points another run.dir."
        )
    return [(own.get(number) or {}).get("overrides", [REMOVED]) for number in range(max(own, default=-1) + 1)]


def write_points(path: Path, points: Sequence[Sequence[str]]) -> None:
    write_json(points_file(path), {"format_version": FORMAT_VERSION, "points": points})


def number_points(earlier: Sequence[list[str]], wanted: Sequence[Sequence[str]]) -> tuple[list[list[str]], list[int]]:
    """All the sweep's points, with the new ones at the end; and the number of each that is wanted."""
    points = list(earlier)
    free: dict[frozenset[str], list[int]] = {}  # points may differ in nothing but how they are started
    for number, point in enumerate(points):
        free.setdefault(frozenset(itertools.filterfalse(is_incidental, point)), []).append(number)
    numbers = []
    for overrides in wanted:
        point = [each for each in overrides if not is_incidental(each)]
        if alike := free.get(frozenset(point)):
            numbers.append(alike.pop(0))
        else:
            numbers.append(len(points))
            points.append(point)
    return points, numbers


def runs_in(path: Path, levels: int = 3) -> list[RunFolder]:
    """A run itself, a sweep's runs in order, or the runs and sweeps up to so many levels down any other folder."""
    if (folder := RunFolder(path)).holds_run():
        return [folder]
    if is_sweep(path):
        return _numbered_runs(path)
    children = sorted(path.glob("*/")) if levels else []
    return [run for child in children for run in runs_in(child, levels - 1)]


def _numbered_runs(path: Path) -> list[RunFolder]:
    numbered = sorted((each for each in path.iterdir() if each.name.isdecimal()), key=lambda each: int(each.name))
    return [folder for folder in map(RunFolder, numbered) if folder.holds_run()]


def is_incidental(override: str) -> bool:
    """Returns whether it only says how a point is started or shown, which does not make it another point."""
    key = override.partition("=")[0].lstrip("+~")
    return is_key(key) and not effect_of(key)
