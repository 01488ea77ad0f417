"""Carries out a sweep from the command line, and compares its runs."""

import dataclasses
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from primus import api
from primus.cli.follow import Terminal, wait_for_all
from primus.cli.single import outcome
from primus.cli.status import show_comparison
from primus.config.places import short_path
from primus.errors import RunFailure
from primus.jobs.status import observe
from primus.jobs.sweep import Point, Sweep, arrays
from primus.plan.estimate import plan_document
from primus.plugins import launcher_of, task_of
from primus.runs.comparison import compare, write_summary
from primus.runs.folder import RunFolder
from primus.runs.sweep import runs_in
from primus.tasks.plan import show_plans
from primus.terminal import DONE, FAILED, PROGRAM, Output


def carry_out_sweep(sweep: Sweep, output: Output) -> int:
    if not any(task_of(point.request.config).starts for point in sweep.points):
        return _compare_plans(sweep.points, output)
    if sweep.makes_no_folder:
        return _answer_each(sweep.root, sweep.points, output)
    folders = api.execute_sweep(sweep, Terminal(output))
    if any(point.request.config.launcher.wait for point in sweep.points):
        wait_for_all(folders, output)
    return _compare(folders[0].path.parent, folders, output)


def _compare_plans(points: Sequence[Point], output: Output) -> int:
    answers = [plan_document(point.plan) if point.plan else _skipped(point) for point in points]
    show_plans([point.label for point in points], answers, output)
    output.document(answers)
    return DONE


def _skipped(point: Point) -> dict[str, Any]:
    return {"status": "skipped", "reason": point.refusal}


def _answer_each(root: Path, points: Sequence[Point], output: Output) -> int:
    commands: dict[str | None, tuple[str, str]] = {}
    for earlier, group in enumerate(
        arrays([point.plan for point in points if point.plan and point.plan.config.dry_run])
    ):
        command = launcher_of(group[0].config).command(group[0].config, root, len(group), earlier)
        commands |= {plan.config.run.dir: command for plan in group}
    answers: list[tuple[Any, bool]] = []
    for point in points:
        output.say(f"\n[{point.folder.path.name}] {point.label}", "bold")
        if point.plan is None:
            output.say(f"skipped: {point.refusal}")
            answers.append((_skipped(point), True))
        else:
            answers.append(outcome(point.plan, output, commands.get(point.plan.config.run.dir)))
    output.document([document for document, _ in answers])
    return DONE if all(succeeded for _, succeeded in answers) else FAILED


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
