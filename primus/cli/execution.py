"""Carries out a checked run, sweep or search, and shows how it ended."""

import collections
import dataclasses
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from primus import api
from primus.cli.comparison import show_comparison
from primus.cli.dry_run import show_dry_run
from primus.cli.follow import Terminal, wait_for_all
from primus.config.places import short_path
from primus.errors import RunFailure, counted
from primus.jobs.search.compose import Search, check_search
from primus.jobs.search.trials import run_search
from primus.jobs.status import observe
from primus.jobs.sweep import Point, Sweep, arrays
from primus.plan.estimate import Plan, plan_document
from primus.plugins import launcher_of, task_of
from primus.reports.comparison import compare, write_summary
from primus.runs.folder import RunFolder
from primus.runs.sweep import runs_in
from primus.tasks.plan import show_plans
from primus.terminal import DONE, FAILED, PROGRAM, Output


def carry_out(plan: Plan, output: Output) -> int:
    """Carries out one run's plan, prints its JSON document if one was asked for, and returns the exit status."""
    document, succeeded = outcome(plan, output)
    output.document(document)
    return DONE if succeeded else FAILED


def outcome(plan: Plan, output: Output, command: tuple[str, str] | None = None) -> tuple[Any, bool]:
    """Carries out a plan, and returns the `format=json` document and whether all went well.

    For a dry run within a sweep, `command` is the title and the command of the run's job array.
    """
    config, task = plan.config, task_of(plan.config)
    if task.answers_here(config):
        return task.answer(plan, output), True
    if config.dry_run:
        return show_dry_run(plan, output, command), True
    result = api.execute(plan, Terminal(as_json=output.as_json))
    return dataclasses.asdict(result), not result.went_wrong


def carry_out_sweep(sweep: Sweep, output: Output) -> int:
    if not any(task_of(point.request.config).starts for point in sweep.points):
        return _compare_plans(sweep.points, output)
    if sweep.makes_no_folder:
        return _answer_each(sweep.root, sweep.points, output)
    folders = api.execute_sweep(sweep, Terminal(as_json=output.as_json))
    if any(point.request.config.launcher.wait for point in sweep.points):
        wait_for_all(folders, output)
    return _compare(folders[0].path.parent, folders, output)


def carry_out_search(search: Search, output: Output) -> int:
    first, wanted = check_search(search), search.config.search.trials
    if search.config.dry_run:
        output.say(f"A search of {counted(wanted, 'trial')} over", "bold")
        output.lines((f"  {each}", "") for each in search.space.dimensions)
        output.say("\nIts first trial:" if first else "It would go on with the trials in its folder.", "bold")
        output.document([outcome(first, output)[0]] if first else [])
        return DONE
    root, record = run_search(search, Terminal(as_json=output.as_json))
    if folders := runs_in(root):
        _compare(root, folders, output)
    outcomes = collections.Counter(trial.outcome or "unfinished" for trial in record.trials)
    refused = f"; the planner refused {counted(len(record.refused), 'other point')}" if record.refused else ""
    output.say(f"\nTrials: {', '.join(f'{count} {name}' for name, count in outcomes.items()) or 'none'}{refused}.")
    if is_cut_short := "unfinished" in outcomes or (len(record.trials) < wanted and not record.is_spent):
        output.say(f"To continue: {PROGRAM} resume {shlex.quote(short_path(root))}")
    if best := record.best:
        output.say(f"The best is trial {best.trial}, with {record.metric} {best.value:.6g}:", "bold green")
        output.say(best.command)
    else:
        output.error(f"No trial has completed with a {record.metric}.")
    return DONE if best and not is_cut_short else FAILED


def _compare_plans(points: Sequence[Point], output: Output) -> int:
    show_plans([(point.label, point.plan or point.refusal or "") for point in points], output)
    if output.as_json:
        output.document(
            [plan_document(each.plan, with_tuning=False) if each.plan else _skipped(each) for each in points]
        )
    return DONE


def _skipped(point: Point) -> dict[str, Any]:
    return {"status": "skipped", "reason": point.refusal}


def _answer_each(root: Path, points: Sequence[Point], output: Output) -> int:
    """Answers each point of a sweep that makes no folder, such as a dry run, and returns the exit status."""
    commands: dict[str | None, tuple[str, str]] = {}
    dry_runs = [point.plan for point in points if point.plan and point.plan.config.dry_run]
    for earlier, group in enumerate(arrays(dry_runs)):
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
    """Shows a sweep's runs side by side, writes their summary, and returns the exit status of those in `folders`."""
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
    return FAILED if any(result.went_wrong for result in results) else DONE
