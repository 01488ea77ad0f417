"""Carries out a sweep: checks every point, starts those that are unfinished, and compares them."""

import contextlib
import dataclasses
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from primus.cli import plan_view, single
from primus.cli.dry_run import array_scripts, dry_run
from primus.cli.follow import wait_for_all
from primus.config.compose import Request
from primus.errors import Refusal, RunFailure
from primus.jobs.claim import claim_folder, record_skipped
from primus.jobs.run import is_queued
from primus.jobs.status import observe
from primus.jobs.sweep import Point, arrays, check_points, moved, submit_array, unfinished
from primus.plan.resolve import Plan
from primus.runs.comparison import compare, write_summary
from primus.runs.folder import FollowedFolder, RunFolder, create_new, default_dir
from primus.runs.result import conclude
from primus.runs.sweep import points_file, read_points, runs_in, write_point, write_points
from primus.runs.undo import Undo
from primus.terminal import DONE, FAILED, PROGRAM, Output, short_path, show_comparison


def run_sweep(name: str | None, overrides: list[list[str]], requests: Sequence[Request], output: Output) -> int:
    dirs = {request.config.run.dir for request in requests}
    if len(dirs) > 1:
        raise Refusal("run.dir is the folder of the whole sweep, and cannot be swept. Give one.")
    chosen = dirs.pop()
    root = Path(chosen).expanduser().absolute() if chosen else default_dir(Path(name or "sweep").stem)
    points, listed = check_points(root, overrides, requests)
    folderless = {single.makes_no_folder(point.request.config) for point in points}
    if len(folderless) > 1:
        raise Refusal("This sweep mixes runs with plans, dry runs or rehearsals. Give each a command of its own.")
    if all(request.config.task == "plan" for request in requests):
        return _compare_plans(points, output)
    if folderless.pop():
        return _answer_each(root, points, output)

    with Undo() as undo:
        if chosen is None:
            undo.note_new_folders(root.parent)
            undo.note_made(created := create_new(root))
            if created != root:  # another sweep took the name this second
                root = created
                points, listed = check_points(root, overrides, requests)
        undo.make_folder(root)
        return carry_out_points(root, points, output, listed)


def carry_out_points(root: Path, points: Sequence[Point], output: Output, listed: list[list[str]] | None = None) -> int:
    sweep = FollowedFolder(root)
    with contextlib.ExitStack() as held:
        with Undo() as undo:
            held.enter_context(undo.lock(sweep))
            here = _queue(root, points, output, listed, undo)
        _run_here(sweep, here, output)

    if any(point.request.config.launcher.wait for point in points):
        wait_for_all([moved(point, sweep.path).folder for point in points], output)
    return _compare(sweep.path, [moved(point, sweep.path).folder for point in points], output)


def _queue(
    root: Path, points: Sequence[Point], output: Output, listed: list[list[str]] | None, undo: Undo
) -> list[Point]:
    """Records the unfinished points and submits those for Slurm. Returns those to run here."""
    if listed and (stored := read_points(root)) != listed[: len(stored)]:
        raise Refusal(f"Another command has just added points to {root}. Run this one again.")
    todo = [_with_data_checked(point, output) for point in unfinished(points)]
    plans, skipped = [point.plan for point in todo if point.plan], [point for point in todo if point.refusal]
    left = len(points) - len(todo)
    if not plans and not left:
        raise Refusal(f"No point of this sweep can run. The first: {skipped[0].refusal}")
    counts = f"{len(plans)} to run, {len(skipped)} skipped, {left} done or under way"
    output.say(f"Sweep in {short_path(root)}: {counts}", "bold")
    if listed:
        undo.remember(points_file(root))
        write_points(root, listed)
    for point in skipped:
        if point.folder.holds_work():
            output.warn(f"{short_path(point.folder.path)} is not started again: {point.refusal}")
        record_skipped(point.folder, point.request.config, point.refusal or "", undo)
    for plan in plans:
        claim_folder(plan, ask_slurm=False, undo=undo)[1].close()
    if listed:
        for point in todo:
            undo.make_folder(point.folder.logs)
            write_point(point.folder, listed)
    here = [point for point in todo if point.plan and not is_queued(point.plan.config)]
    _submit(root, [plan for plan in plans if is_queued(plan.config)], output, is_all=not here and not left)
    return here


def _with_data_checked(point: Point, output: Output) -> Point:
    """Before its config is replaced, if it has a checkpoint to go on from."""
    try:
        if point.plan and point.plan.config.uses_this_python and point.folder.saved_steps():
            single.prepare_text(point.plan.config, output)
    except Refusal as refusal:
        return dataclasses.replace(point, plan=None, refusal=str(refusal))
    return point


def _compare_plans(points: Sequence[Point], output: Output) -> int:
    answers = [plan_view.plan_document(point.plan) if point.plan else _skipped(point) for point in points]
    plan_view.show_plans([point.label for point in points], answers, output)
    output.document(answers)
    return DONE


def _skipped(point: Point) -> dict[str, Any]:
    return {"status": "skipped", "reason": point.refusal}


def _answer_each(root: Path, points: Sequence[Point], output: Output) -> int:
    scripts = array_scripts(root, [point.plan for point in points if point.plan and point.plan.config.dry_run])
    answers: list[tuple[Any, bool]] = []
    for point in points:
        output.say(f"\n[{point.folder.path.name}] {point.label}", "bold")
        if point.plan is None:
            output.say(f"skipped: {point.refusal}")
            answers.append((_skipped(point), True))
        elif point.plan.config.dry_run and point.plan.config.task != "plan":
            answers.append((dry_run(point.plan, output, scripts.get(point.plan.config.run.dir)), True))
        else:
            answers.append(single.outcome(point.plan, output))
    output.document([document for document, _ in answers])
    return DONE if all(succeeded for _, succeeded in answers) else FAILED


def _submit(root: Path, plans: Sequence[Plan], output: Output, *, is_all: bool) -> None:
    answers = [submit_array(root, group) for group in arrays(plans)]
    refusals = [answer for answer in answers if isinstance(answer, Refusal)]
    if is_all and refusals and refusals == answers:
        raise refusals[0]
    for ids in (answer for answer in answers if isinstance(answer, list)):
        output.say(f"Submitted as job {ids[0].partition('_')[0]}: {len(ids)} run{'s' * (len(ids) > 1)}")


def _run_here(sweep: RunFolder, points: Sequence[Point], output: Output) -> None:
    interrupted = False
    for number, point in enumerate((moved(each, sweep.path) for each in points), 1):
        assert point.plan
        if interrupted or point.folder.stop_request():
            conclude(point.folder, "stopped", "stopped before it started")
            continue
        output.say(f"\n[{number}/{len(points)}] ", "bold")
        try:
            single.run(point.plan, output)
        except Refusal as refusal:  # its text turned out to be broken, or its folder was taken meanwhile
            if not point.folder.is_locked():
                record_skipped(point.folder, point.plan.config, str(refusal))
        except RunFailure as failure:  # its ranks could not be started
            output.error(str(failure))
            if point.folder.holds_run():
                conclude(point.folder, "failed", str(failure))
        request = moved(point, sweep.path).folder.stop_request()
        interrupted = request is not None and request.cause != "cancelled"  # Ctrl-C means the whole sweep


def _compare(root: Path, folders: Sequence[RunFolder], output: Output) -> int:
    observed = {seen.folder: seen for seen in observe(runs_in(root))}
    if not observed:
        raise RunFailure(f"The runs of {root} were moved or removed.")
    runs = compare(root, [(seen.folder, seen.result) for seen in observed.values()])
    write_summary(root, runs)
    output.say()
    show_comparison(runs, output)
    verb = "status" if any(seen.is_live for seen in observed.values()) else "report"
    output.say(f"Next: {PROGRAM} {verb} {shlex.quote(short_path(root))}")
    results = [observed[folder].result for folder in folders if folder in observed]
    output.document([dataclasses.asdict(result) for result in results])
    return FAILED if any(result.status in ("failed", "stopped") for result in results) else DONE
