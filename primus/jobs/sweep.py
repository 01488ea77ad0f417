"""Checks every point of a sweep, gives each its folder, and groups those for Slurm into arrays."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from primus.config.compose import Request
from primus.config.convert import updated
from primus.errors import Refusal
from primus.jobs.claim import is_done, record_skipped
from primus.jobs.status import observe
from primus.launchers.slurm import script
from primus.launchers.slurm.queue import read_ticket
from primus.launchers.slurm.submit import submit
from primus.plan.resolve import Plan, resolve
from primus.runs.folder import RunFolder
from primus.runs.sweep import is_sweep, number_points, read_points

MAX_ARRAY = 1000
"""Slurm's default MaxArraySize allows no more."""


@dataclass(frozen=True)
class Point:
    folder: RunFolder
    label: str
    """The overrides that tell it from the others."""
    request: Request
    plan: Plan | None = None
    refusal: str | None = None


def check_points(
    root: Path, overrides: Sequence[Sequence[str]], requests: Sequence[Request]
) -> tuple[list[Point], list[list[str]]]:
    """Returns the points, and the sweep's list with the new ones added. Nothing is written."""
    if not is_sweep(root):
        if RunFolder(root).holds_run():
            raise Refusal(f"{root} holds a single run, not a sweep. Choose another run.dir.")
        RunFolder(root).check_free()
    listed, numbers = number_points(read_points(root), overrides)
    shared = set.intersection(*map(set, overrides))
    points = []
    for number, own, request in zip(numbers, overrides, requests, strict=True):
        folder, label = RunFolder(root / str(number)), " ".join(each for each in own if each not in shared)
        config = request.config
        names = {"run.name": config.run.name or label or None, "wandb.group": config.wandb.group or root.name}
        request = dataclasses.replace(request, config=updated(config, {"run.dir": str(folder.path), **names}))
        try:
            points.append(Point(folder, label, request, plan=resolve(request)))
        except Refusal as refusal:
            points.append(Point(folder, label, request, refusal=str(refusal)))
    if not any(point.plan for point in points):
        raise Refusal(f"No point of this sweep can run. The first: {points[0].refusal}")
    return points, listed


def unfinished(points: Sequence[Point]) -> list[Point]:
    """Those that are neither complete nor still queued or running. Ask with the sweep's lock held."""
    started = [each.folder for each in points if read_ticket(each.folder) or each.folder.is_locked()]
    busy = {seen.folder for seen in observe([each for each in started if each.holds_run()]) if seen.is_live}
    return [each for each in points if each.folder not in busy and not (each.plan and is_done(each.plan.config))]


def moved(point: Point, root: Path) -> Point:
    """The point in a sweep's folder that may have been renamed."""
    folder = RunFolder(root / point.folder.path.name)
    if folder == point.folder or point.plan is None:
        return dataclasses.replace(point, folder=folder)
    config = updated(point.plan.config, {"run.dir": str(folder.path)})
    return dataclasses.replace(point, folder=folder, plan=dataclasses.replace(point.plan, config=config))


def arrays(plans: Sequence[Plan]) -> list[list[Plan]]:
    """An array's jobs share one script, so each holds the runs that ask Slurm for the same."""
    groups: dict[str, list[Plan]] = {}
    for plan in plans:
        asks = [script.sbatch_options(plan.config), dataclasses.asdict(plan.config.launcher)]
        groups.setdefault(json.dumps(asks), []).append(plan)
    return [group[at : at + MAX_ARRAY] for group in groups.values() for at in range(0, len(group), MAX_ARRAY)]


def submit_array(root: Path, plans: Sequence[Plan]) -> list[str] | Refusal:
    """The job ids. If Slurm will not have them, the runs are skipped and its refusal is returned."""
    folders = [RunFolder(Path(plan.config.run.dir or "")) for plan in plans]
    try:
        return submit(plans[0].config, root, folders)
    except Refusal as refusal:
        for folder, plan in zip(folders, plans, strict=True):
            record_skipped(folder, plan.config, str(refusal))
        return refusal
