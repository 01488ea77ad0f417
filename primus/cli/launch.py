"""The command that composes a run or a sweep from overrides, and answers, shows or starts it."""

import dataclasses
import os
import shlex
import sys
import textwrap
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from primus import api
from primus.cli.follow import Terminal, wait_for_all
from primus.cli.main import VERBS, Parser
from primus.cli.status import show_comparison
from primus.config.convert import to_tree
from primus.config.groups import GROUPS, Catalog
from primus.config.overrides import sweep_files, sweep_name
from primus.config.places import short_path
from primus.config.secrets import is_secret
from primus.errors import RunFailure
from primus.hardware.environment import rank_variables
from primus.jobs.claim import folder_for
from primus.jobs.status import observe
from primus.jobs.sweep import Point, Sweep, arrays
from primus.launchers.ranks import container_command
from primus.plan.estimate import Plan, plan_document
from primus.plugins import launcher_of, task_of
from primus.runs.comparison import compare, write_summary
from primus.runs.folder import RunFolder, config_yaml
from primus.runs.sweep import runs_in
from primus.tasks.plan import show_plans
from primus.terminal import DONE, FAILED, PROGRAM, Output

_EXAMPLES = {
    "": "a tiny Llama on whatever is here",
    "data=text data.path=book.txt train.steps=300": "the same on your own text",
    "model=llama3_70b hw=mi355x precision=fp8": "AMD's tuned recipe",
    "model=llama3_70b hw=mi355x precision=fp8 dry_run=true": "show it; start nothing",
    "model=llama3_70b hw=mi355x precision=fp8 task=plan": "will it fit, and how fast will it be?",
    "model=llama3_70b hw=mi355x precision=fp8 nodes=16 task=measure": "its memory and compute time, from one GPU",
    "model=llama3_70b hw=mi355x precision=fp8 rehearse=true": "try it in miniature on the CPU",
    "model=llama3_70b hw=mi355x precision=fp8 launcher=slurm nodes=4": "submit it",
    "model=llama3_8b hw=mi300x container=docker": "in the image that `mad build` made",
    "-m model=llama3_8b,llama3_70b precision=bf16,fp8 hw=mi300x launcher=slurm": "a sweep of four runs",
    "model=deepseek_v3_tiny hw=cpu gpus_per_node=2": "expert parallelism on two processes",
}
_FLAGS = {
    "-m": "sweep over values with commas, or sweep=NAME",
    "--cfg job": "print the composed config, with every key",
    "--config-dir DIR": "look for options in DIR first",
    "format=json": "stdout is one JSON document",
    "+env.NAME=value": "a variable for the ranks",
    "+backend.overrides.PATH=value": "one of the backend's own options",
    "recipe=none": "leave the tuned settings out",
}


def run(arguments: Sequence[str]) -> int:
    parser = Parser(PROGRAM, add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-c", "--cfg", choices=["job"])
    parser.add_argument("--resolve", action="store_true")  # Hydra's flag; the config is always resolved
    parser.add_argument("-cd", "--config-dir", action="append", default=[])
    flags = parser.parse_intermixed_args(arguments)
    if flags.help:
        print(help_text(Catalog.with_dirs(flags.config_dir)))
        return DONE
    if flags.multirun:
        requests = api.compose_sweep(flags.overrides, config_dirs=flags.config_dir)
    else:
        requests = [api.compose(flags.overrides, config_dirs=flags.config_dir)]
    if flags.cfg:
        takes_any = "utf" in (sys.stdout.encoding or "utf-8").lower()
        print("---\n".join(config_yaml(request.config, escaped=not takes_any) for request in requests), end="")
        return DONE
    output = Output(as_json=requests[0].config.format == "json")
    if flags.multirun:
        return carry_out_sweep(api.check_sweep(requests, sweep_name(flags.overrides)), output)
    return carry_out(api.check(requests[0]), output)


def help_text(catalog: Catalog) -> str:
    wrap = partial(textwrap.fill, width=100, subsequent_indent=" " * 15)
    groups = [wrap(", ".join(catalog.options(group)), initial_indent=f"  {group:<13}") for group in GROUPS]
    return "\n".join(
        [
            "Primus composes a training run from config groups, checks it, and starts it.",
            f"\nUsage: {PROGRAM} [GROUP=OPTION ...] [KEY=VALUE ...]\n       {PROGRAM} VERB DIR [--help]",
            f"       {PROGRAM} mad discover|build|run --tags TAG   (madengine's verbs; see mad --help)",
            "\nGroups (hw is detected; precision, parallelism and backend follow it and the model):",
            *groups,
            f"\nSweeps (-m sweep=NAME): {', '.join(sweep_files(catalog))}",
            "\nAlso:",
            *(f"  {flag:<31}{meaning}" for flag, meaning in _FLAGS.items()),
            "\nVerbs, for a run that exists:",
            *(f"  {verb:<13}{meaning}" for verb, meaning in VERBS.items()),
            "\nExamples:",
            *(f"  # {meaning}\n  {PROGRAM} {example}".rstrip() for example, meaning in _EXAMPLES.items()),
            "\nExit status: 0 done, 1 failed or stopped, 2 refused before anything started.",
        ]
    )


def carry_out(plan: Plan, output: Output) -> int:
    document, succeeded = outcome(plan, output)
    output.document(document)
    return DONE if succeeded else FAILED


def outcome(plan: Plan, output: Output, command: tuple[str, str] | None = None) -> tuple[Any, bool]:
    """The `format=json` document, and whether all went well. For a dry run in a sweep, `command` is its array's."""
    config, task = plan.config, task_of(plan.config)
    if task.answers_here(config):
        return task.answer(plan, output), True
    if config.dry_run:
        return _dry_run(plan, output, command), True
    result = api.execute(plan, Terminal(as_json=output.as_json))
    return dataclasses.asdict(result), result.status in ("completed", "submitted", "running")


def _dry_run(plan: Plan, output: Output, of_its_array: tuple[str, str] | None) -> dict[str, Any]:
    """The layout, the environment and the exact commands."""
    config, path = plan.config, folder_for(plan.config).path
    task, launcher = task_of(config), launcher_of(config)
    variables = rank_variables(config, os.environ)
    variables = {name: "(hidden)" if is_secret(name, value) else value for name, value in variables.items()}
    own_sections, own_keys = task.dry_run_details(config)
    title, command = of_its_array or launcher.command(config, path)
    contained = container_command(config, path, launcher.code_root(path))
    if contained and config.runs_here:
        command = contained
    sections = {
        **own_sections,
        "Environment": "\n".join(f"  {name}={shlex.quote(value)}" for name, value in variables.items()),
        title: command,
    }
    if contained and contained != command:
        sections[f"What each task starts, with its own RANK and {launcher.title}'s variables"] = contained
    task.header(plan, output)
    for heading, text in sections.items():
        output.say(f"\n{heading}", "bold")
        output.say(text)
    output.say("\nThis was a dry run: nothing was written or started.")
    if launcher.queues(config):
        output.say(f"It could not check that {launcher.title} takes the job, or what the compute nodes have installed.")
    return {
        "config": to_tree(config),
        **own_keys,
        "environment": variables,
        "command": command,
        "container_command": contained,
        "notes": plan.notes,
    }


def carry_out_sweep(sweep: Sweep, output: Output) -> int:
    if not any(task_of(point.request.config).starts for point in sweep.points):
        return _compare_plans(sweep.points, output)
    if sweep.makes_no_folder:
        return _answer_each(sweep.root, sweep.points, output)
    folders = api.execute_sweep(sweep, Terminal(as_json=output.as_json))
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
