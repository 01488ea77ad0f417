"""Runs a sweep: checks every point, gives each its folder, submits job arrays, and runs the other points here."""

import contextlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from primus.config.convert import updated
from primus.config.keys import affects
from primus.config.places import absolute, short_path
from primus.config.schema import Config, Request
from primus.config.schema.effects import HELD, PLANNED
from primus.errors import Refusal, RunFailure, counted
from primus.jobs.claim import claim_folder, record_skipped
from primus.jobs.pins import Pins
from primus.jobs.run import Observer, makes_no_folder, prepare_here, run, submit
from primus.jobs.status import observe
from primus.jobs.undo import Undo
from primus.launchers import read_ticket
from primus.plan.continuation import deciding_settings, finished_differences, is_done, require_same_as_finished
from primus.plan.estimate import Plan
from primus.plan.tunable import FUSED, untuned
from primus.plugins import launcher_of
from primus.runs.folder import FollowedFolder, RunFolder, create_new, default_dir
from primus.runs.result import conclude, read_result
from primus.runs.search import is_search
from primus.runs.sweep import is_sweep, number_points, points_file, read_points, runs_in, write_point, write_points
from primus.weights.downloads import Downloads

MAX_ARRAY = 1000
"""The most jobs in one array. Slurm's default MaxArraySize allows no more."""


@dataclass(frozen=True)
class Point:
    """One run of a sweep, with either its plan or the reason that it cannot run."""

    folder: RunFolder
    label: str
    """The overrides that tell this point from the others."""
    request: Request
    plan: Plan | None = None
    refusal: str | None = None


@dataclass(frozen=True)
class Sweep:
    root: Path
    points: list[Point]
    listed: list[list[str]] | None = None
    """The overrides of every point, including those that the folder already has. It is None for a resume."""
    requests: Sequence[Request] = ()

    @property
    def makes_no_folder(self) -> bool:
        return any(makes_no_folder(point.request.config) for point in self.points)


def check_sweep(requests: Sequence[Request], name: str | None) -> Sweep:
    """Plans every point of a sweep, and writes nothing."""
    if any(request.config.searches for request in requests):
        raise Refusal("A search cannot be one of a sweep's points. Give search=optuna once, for the whole command.")
    dirs = {request.config.run.dir for request in requests}
    if len(dirs) > 1 and all(request.origins.get("run.dir") != "" for request in requests):  # files set them
        requests, dirs = [replace(each, config=updated(each.config, {"run.dir": None})) for each in requests], {None}
    if len(dirs) > 1:
        raise Refusal("run.dir is the folder of the whole sweep, and cannot be swept. Give one.")
    chosen = dirs.pop()
    sweep = check_points(Path(absolute(chosen)) if chosen else default_dir(Path(name or "sweep").stem), requests)
    if len({makes_no_folder(request.config) for request in requests}) > 1:
        raise Refusal("This sweep mixes runs with plans, dry runs or rehearsals. Give each a command of its own.")
    return sweep


def check_point(folder: RunFolder, label: str, request: Request, pins: Pins) -> Point:
    try:
        plan = pins.resolve(request)
        if is_done(plan.config):
            require_same_as_finished(plan.config, plan.given)
    except Refusal as refusal:
        return Point(folder, label, request, refusal=str(refusal))
    return Point(folder, label, request, plan=plan)


def run_sweep(sweep: Sweep, observer: Observer) -> list[RunFolder]:
    """Starts the points that are unfinished. Returns every point's folder, once those that run here have ended."""
    with contextlib.ExitStack() as held:
        with Undo() as undo:
            if sweep.requests and sweep.requests[0].config.run.dir is None:
                undo.note_new_folders(sweep.root.parent)
                undo.note_made(created := create_new(sweep.root))
                if created != sweep.root:  # another sweep took the name this second
                    sweep = check_points(created, sweep.requests)
            undo.make_folder(sweep.root)
            root = FollowedFolder(sweep.root)
            held.enter_context(undo.lock(root))
            here = _record(sweep, observer, undo)
        observer.sweep_recorded([point.folder for point in sweep.points])
        _run_here(root, here, observer)
    return [RunFolder(root.path / point.folder.path.name) for point in sweep.points]


def check_points(root: Path, requests: Sequence[Request]) -> Sweep:
    """Plans the requests as points of the sweep in `root`. A point that is there already keeps its number."""
    overrides = [request.overrides for request in requests]
    if is_search(root):
        raise Refusal(f"{root} holds a search. `resume` goes on with it; give a sweep another run.dir.")
    if not is_sweep(root):
        check_root(root)
    stored, shared, pins = read_points(root), set.intersection(*map(set, overrides)), Pins(runs_in(root, 0))
    listed, numbers = number_points(stored, overrides)
    free = set(range(len(stored))) - set(numbers)
    unclaimed = _Unclaimed(each for each in runs_in(root, 0) if int(each.path.name) in free)
    points, listed, new = [], listed[: len(stored)], listed

    def checked(number: int, request: Request) -> Point:
        folder, label = (
            RunFolder(root / str(number)),
            " ".join(each for each in request.overrides if each not in shared),
        )
        return check_point(folder, label, in_folder(request, folder, label), pins)

    for number, request in zip(numbers, requests, strict=True):
        point = checked(number if number < len(stored) else len(listed), request)
        if number >= len(stored):
            if (same := unclaimed.take(point)) is None:
                listed.append(new[number])
            else:
                point = checked(same, request)
        if point.refusal and point.folder.holds_run() and read_result(point.folder).status == "completed":
            raise Refusal(
                f"Run {point.folder.path.name} is finished, and would be shown as this point. {point.refusal}"
            )
        points.append(point)
    if not any(point.plan for point in points):
        raise Refusal(f"No point of this sweep can run. The first: {points[0].refusal}")
    return Sweep(root, points, listed, requests)


class _Unclaimed:
    """The runs in a sweep's folder whose overrides match no point.

    A new point may be the same job as one of them, written with other overrides. What tuning chose does not count.
    """

    def __init__(self, folders: Iterable[RunFolder]) -> None:
        self._alike: dict[str, list[tuple[int, Config, list[str]]]] = {}
        for folder in folders:
            with contextlib.suppress(Refusal):
                stored = int(folder.path.name), folder.read_config(), read_result(folder).given
                self._alike.setdefault(self._settings(stored[1]), []).append(stored)

    def take(self, point: Point) -> int | None:
        """Claims a run that reports the figures that the point would, and returns its number."""
        config = point.plan.config if point.plan else point.request.config
        alike = self._alike.get(self._settings(config), []) if self._alike else []
        for at, (_, earlier, given) in enumerate(alike):
            stated = point.request.given
            before = earlier if "tune" in stated and not config.tune else untuned(earlier, keeping=stated)
            is_as_asked = earlier.tune or not ("tune" in stated and config.tune)
            # A stored run keeps its projections apart, even where new runs fuse them.
            kept = {} if FUSED in stated else {FUSED: before.train.fuse_projections}
            if is_as_asked and not finished_differences(before, updated(untuned(config), kept), {*given, *stated}):
                return alike.pop(at)[0]
        return None

    @staticmethod
    def _settings(config: Config) -> str:
        settings = deciding_settings(untuned(config))
        return json.dumps(
            {key: settings[key] for key in sorted(settings) if key != FUSED and not affects(key, HELD, PLANNED)}
        )


def check_root(root: Path) -> None:
    """Refuses a folder in which a new sweep or search cannot go."""
    if RunFolder(root).holds_run():
        raise Refusal(f"{root} holds a single run, not a sweep. Choose another run.dir.")
    RunFolder(root).check_free()


def in_folder(request: Request, folder: RunFolder, label: str) -> Request:
    """Returns the request with the folder, the name and the group that it has as a point of a sweep."""
    config, group = request.config, folder.path.parent.name
    names = {"run.name": config.run.name or label or None, "wandb.group": config.wandb.group or group}
    return replace(request, config=updated(config, {"run.dir": str(folder.path), **names}))


def unfinished(points: Sequence[Point]) -> list[Point]:
    """Returns the points that are neither complete nor still queued or running. Call it with the sweep's lock held."""
    started = [each.folder for each in points if read_ticket(each.folder) or each.folder.is_locked()]
    busy = {seen.folder for seen in observe([each for each in started if each.holds_run()]) if seen.is_live}
    return [each for each in points if each.folder not in busy and not (each.plan and is_done(each.plan.config))]


def arrays(plans: Sequence[Plan]) -> list[list[Plan]]:
    """Groups the plans for a queue into job arrays.

    An array's jobs share one script, so they must all ask the scheduler for the same resources.
    """
    groups: dict[str, list[Plan]] = {}
    for plan in (each for each in plans if launcher_of(each.config).queues(each.config)):
        groups.setdefault(json.dumps(launcher_of(plan.config).resources(plan.config)), []).append(plan)
    return [group[at : at + MAX_ARRAY] for group in groups.values() for at in range(0, len(group), MAX_ARRAY)]


def _record(sweep: Sweep, observer: Observer, undo: Undo) -> list[Point]:
    """Records the unfinished points and submits those for a queue. Returns those to run here."""
    root, points, listed = sweep.root, sweep.points, sweep.listed
    if listed and (stored := read_points(root)) != listed[: len(stored)]:
        raise Refusal(f"Another command has just added points to {root}. Run this one again.")
    downloads = Downloads(observer.say, observer.warn)
    todo = [_with_inputs_ready(point, observer, downloads) for point in unfinished(points)]
    plans, skipped = [point.plan for point in todo if point.plan], [point for point in todo if point.refusal]
    left = len(points) - len(todo)
    if not plans and not left:
        raise Refusal(f"No point of this sweep can run. The first: {skipped[0].refusal}")
    counts = f"{len(plans)} to run, {len(skipped)} skipped, {left} done or under way"
    observer.say(f"Sweep in {short_path(root)}: {counts}", "bold")
    if listed:
        undo.remember(points_file(root))
        write_points(root, listed)
    for point in skipped:
        if point.folder.holds_work():
            observer.warn(f"{short_path(point.folder.path)} is not started again: {point.refusal}")
        record_skipped(point.folder, point.request.config, point.refusal or "", undo)
    for plan in plans:
        claim_folder(plan, ask_scheduler=False, undo=undo)[1].close()
    if listed:
        for point in todo:
            undo.make_folder(point.folder.logs)
            write_point(point.folder, listed[int(point.folder.path.name)])
    here = [point for point in todo if point.plan and not launcher_of(point.plan.config).queues(point.plan.config)]
    _submit(root, plans, observer, is_all=not here and not left)
    return here


def _with_inputs_ready(point: Point, observer: Observer, downloads: Downloads) -> Point:
    """Checks a point's data against its checkpoint, and downloads its weights if it goes into a queue.

    This comes before the point's config is replaced. A point that fails is returned with its refusal.
    """
    try:
        if point.plan and point.folder.saved_steps():
            prepare_here(point.plan.config, observer)
        if point.plan and launcher_of(point.plan.config).queues(point.plan.config):
            downloads.fetch(point.plan.config)
    except Refusal as refusal:
        return replace(point, plan=None, refusal=str(refusal))
    return point


def _submit(root: Path, plans: Sequence[Plan], observer: Observer, *, is_all: bool) -> None:
    """Submits the plans as job arrays, and records the runs that the scheduler refuses as skipped.

    If it refuses them all and `is_all` says that the sweep has no others, the sweep is refused.
    """
    groups, refusals = arrays(plans), []
    for group in groups:
        folders = [RunFolder(plan.config.folder) for plan in group]
        try:
            job_id = submit(group[0].config, root, folders)[0].job_id.partition("_")[0]
        except Refusal as refusal:
            refusals.append(refusal)
            for folder, plan in zip(folders, group, strict=True):
                record_skipped(folder, plan.config, str(refusal))
        else:
            observer.say(f"Submitted as job {job_id}: {counted(len(group), 'run')}")
    if is_all and refusals and len(refusals) == len(groups):
        raise refusals[0]


def _run_here(sweep: RunFolder, points: Sequence[Point], observer: Observer) -> None:
    interrupted = False
    for number, point in enumerate((_moved(each, sweep.path) for each in points), 1):
        assert point.plan
        if interrupted or point.folder.stop_request():
            conclude(point.folder, "stopped", "stopped before it started")
            continue
        observer.say(f"\n[{number}/{len(points)}] ", "bold")
        try:
            run(point.plan, observer)
        except Refusal as refusal:  # its text turned out to be broken, or its folder was taken meanwhile
            if not point.folder.is_locked():
                record_skipped(point.folder, point.plan.config, str(refusal))
        except RunFailure as failure:  # its ranks could not be started
            observer.error(str(failure))
            if point.folder.holds_run():
                conclude(point.folder, "failed", str(failure))
        request = _moved(point, sweep.path).folder.stop_request()
        interrupted = request is not None and request.cause != "cancelled"  # Ctrl-C means the whole sweep


def _moved(point: Point, root: Path) -> Point:
    """Returns the point with its folder under `root`, since the sweep's folder may have been renamed."""
    folder = RunFolder(root / point.folder.path.name)
    return replace(point, folder=folder, plan=point.plan and point.plan.changed({"run.dir": str(folder.path)}))
