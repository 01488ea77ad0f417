"""A sweep's folder: `sweep.json` says which overrides each numbered run has."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from primus.errors import Refusal
from primus.runs.files import write_json
from primus.runs.folder import RunFolder
from primus.runs.result import FORMAT_VERSION

# How a point is started or shown, which does not make it another point.
_INCIDENTAL = ("run.dir", "format", "dry_run", "launcher", "wandb", "plan.enforce")


def is_sweep(path: Path) -> bool:
    return os.path.isfile(path / "sweep.json")  # noqa: PTH113


def read_points(path: Path) -> list[list[str]]:
    """The overrides of run 0, run 1, and so on."""
    if not is_sweep(path):
        return []
    try:
        return [list(point) for point in json.loads((path / "sweep.json").read_bytes())["points"]]
    except (ValueError, KeyError, TypeError) as error:
        raise Refusal(f"Cannot read {path / 'sweep.json'} as a sweep's list of points: {error}.") from None


def write_points(path: Path, points: Sequence[Sequence[str]]) -> None:
    write_json(path / "sweep.json", {"format_version": FORMAT_VERSION, "points": points})


def number_points(earlier: Sequence[list[str]], wanted: Sequence[Sequence[str]]) -> tuple[list[list[str]], list[int]]:
    """All the sweep's points, with the new ones at the end; and the number of each that is wanted."""
    points = list(earlier)
    free: dict[frozenset[str], list[int]] = {}  # points may differ in nothing but how they are started
    for number, point in enumerate(points):
        free.setdefault(frozenset(point), []).append(number)
    numbers = []
    for overrides in wanted:
        point = [each for each in overrides if not _is_incidental(each)]
        if alike := free.get(frozenset(point)):
            numbers.append(alike.pop(0))
        else:
            numbers.append(len(points))
            points.append(point)
    return points, numbers


def runs_in(path: Path) -> list[RunFolder]:
    """A run itself, a sweep's runs in order, or the runs and sweeps in any other folder."""
    if (folder := RunFolder(path)).holds_run():
        return [folder]
    if is_sweep(path):
        numbered = (RunFolder(path / str(number)) for number in range(len(read_points(path))))
        return [folder for folder in numbered if folder.holds_run()]
    children = sorted(path.iterdir()) if path.is_dir() else []
    return [run for child in children if RunFolder(child).holds_run() or is_sweep(child) for run in runs_in(child)]


def _is_incidental(override: str) -> bool:
    key = override.partition("=")[0].lstrip("+~")
    return any(key == name or key.startswith(name + ".") for name in _INCIDENTAL)
