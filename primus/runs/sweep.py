"""Reads and writes a sweep's folder, whose `sweep.json` lists the overrides of each numbered run."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from primus.config.keys import effect_of, is_key
from primus.errors import Refusal
from primus.io.files import read_json, write_json
from primus.runs import migrate
from primus.runs.folder import RunFolder

REMOVED = "(removed)"
"""The placeholder for the overrides of a run that is gone. It keeps the run's number, and matches no point."""


def points_file(path: Path) -> Path:
    return path / "sweep.json"


def is_sweep(path: Path) -> bool:
    return any(map(os.path.isfile, (points_file(path), RunFolder(path / "0").point_file)))


def read_points(path: Path) -> list[list[str]]:
    """Returns the overrides of run 0, run 1, and so on. If `sweep.json` is lost, they come from the runs' copies."""
    if not is_sweep(path):
        return []
    stored = read_json(points_file(path)) or {}
    migrate.require_known_version(stored.get("format_version"), path)
    if isinstance(stored.get("points"), list):
        return [migrate.upgrade_overrides(point) for point in stored["points"]]
    copies = {int(run.path.name): read_point(run) for run in numbered_runs(path)}
    if lost := [number for number, point in copies.items() if point is None]:
        raise Refusal(
            f"Cannot read {points_file(path)} as a sweep's list of points, and run {lost[0]} has no copy of its own. "
            "`resume` goes on with the runs that are there; give new points another run.dir."
        )
    return [copies.get(number, [REMOVED]) or [] for number in range(max(copies, default=-1) + 1)]


def read_point(run: RunFolder) -> list[str] | None:
    """Returns a run's copy of its overrides in its sweep, or None if it has none."""
    stored = read_json(run.point_file)
    return migrate.upgrade_overrides(stored.get("overrides", [REMOVED])) if stored else None


def write_point(run: RunFolder, overrides: Sequence[str]) -> None:
    write_json(run.point_file, {"overrides": overrides})


def write_points(path: Path, points: Sequence[Sequence[str]]) -> None:
    write_json(points_file(path), {"format_version": migrate.FORMAT_VERSION, "points": points})


def number_points(earlier: Sequence[list[str]], wanted: Sequence[Sequence[str]]) -> tuple[list[list[str]], list[int]]:
    """Returns all the sweep's points with the new ones at the end, and the number of each wanted point."""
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
    """Returns the run at `path`, or a sweep's runs in order, or all runs up to `levels` folders below it."""
    if (folder := RunFolder(path)).holds_run():
        return [folder]
    if is_sweep(path):
        return numbered_runs(path)
    children = sorted(path.glob("*/")) if levels else []
    return [run for child in children for run in runs_in(child, levels - 1)]


def numbered_runs(path: Path) -> list[RunFolder]:
    numbered = sorted((each for each in path.iterdir() if each.name.isdecimal()), key=lambda each: int(each.name))
    return [folder for folder in map(RunFolder, numbered) if folder.holds_run()]


def is_incidental(override: str) -> bool:
    """Returns whether an override only says how a point is started or shown, and so does not make a new point."""
    key = override.partition("=")[0].lstrip("+~")
    return is_key(key) and not effect_of(key)
