"""Carries out a sweep: checks every point, starts those that are unfinished, and compares them."""

import dataclasses
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from primus.cli import plan_view, single
from primus.cli.arguments import PROGRAM
from primus.cli.dry_run import array_scripts, dry_run
from primus.cli.follow import wait_for_all
from primus.cli.output import DONE, FAILED, Output, short_path
from primus.cli.tables import show_comparison
from primus.config.compose import Request
from primus.dispatch.record import claim_folder, record_skipped
from primus.dispatch.start import is_queued
from primus.dispatch.status import observe
from primus.dispatch.sweep import Point, arrays, check_points, submit_array, unfinished
from primus.errors import Refusal, RunFailure
from primus.plan.settle import Plan
from primus.runs.comparison import compare, write_summary
from primus.runs.folder import RunFolder, create_new, default_dir
from primus.runs.result import conclude
from primus.runs.sweep import is_sweep, runs_in, write_points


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

    if chosen is None and (created := create_new(root)) != root:  # another sweep took the name this second
        root = created
        points, listed = check_points(root, overrides, requests)
    was_empty = not root.exists() or not any(root.iterdir())
    root.mkdir(parents=True, exist_ok=True)
    try:
        return carry_out_points(root, points, output, listed)
    except Refusal:
        if was_empty and is_sweep(root):
            shutil.rmtree(root)
        raise


def carry_out_points(root: Path, points: Sequence[Point], output: Output, listed: list[list[str]] | None = None) -> int:
    todo = unfinished(points)
    with RunFolder(root).lock():
        if listed:
            write_points(root, listed)
        plans = [point.plan for point in todo if point.plan]
        skipped = [point for point in todo if point.refusal]
        left = len(points) - len(todo)
        output.say(
            f"Sweep in {short_path(root)}: {len(plans)} to run, {len(skipped)} skipped, {left} done or under way",
            "bold",
        )
        for point in skipped:
            record_skipped(point.folder, point.request.config, point.refusal or "")
        for plan in plans:
            claim_folder(plan, ask_slurm=False)[1].close()
        here = [point for point in todo if point.plan and not is_queued(point.plan.config)]
        _submit(root, [plan for plan in plans if is_queued(plan.config)], output, is_all=not here and not left)
        _run_here(here, output)

    folders = [point.folder for point in points]
    if any(point.request.config.launcher.wait for point in points):
        wait_for_all(folders, output)
    return _compare(root, folders, output)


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


def _run_here(points: Sequence[Point], output: Output) -> None:
    interrupted = False
    for number, point in enumerate(points, 1):
        assert point.plan
        if interrupted or point.folder.stop_request():
            conclude(point.folder, "stopped", "stopped before it started")
            continue
        output.say(f"\n[{number}/{len(points)}] ", "bold")
        try:
            single.run(point.plan, output)
        except Refusal as refusal:  # its text turned out to be broken
            record_skipped(point.folder, point.plan.config, str(refusal))
        except RunFailure as failure:  # its ranks could not be started
            output.error(str(failure))
            conclude(point.folder, "failed", str(failure))
        request = point.folder.stop_request()
        interrupted = request is not None and request.cause != "cancelled"  # Ctrl-C means the whole sweep


def _compare(root: Path, folders: Sequence[RunFolder], output: Output) -> int:
    observed = {seen.folder: seen for seen in observe(runs_in(root))}
    runs = compare(root, [(seen.folder, seen.result) for seen in observed.values()])
    write_summary(root, runs)
    output.say()
    show_comparison(runs, output)
    verb = "status" if any(seen.is_live for seen in observed.values()) else "report"
    output.say(f"Next: {PROGRAM} {verb} {shlex.quote(short_path(root))}")
    results = [observed[folder].result for folder in folders]
    output.document([dataclasses.asdict(result) for result in results])
    return FAILED if any(result.status in ("failed", "stopped") for result in results) else DONE
