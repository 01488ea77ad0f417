"""The verbs that start something from a stored run: `resume`, `branch` and `export`."""

import argparse
import contextlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from primus import api
from primus.cli.arguments import find_runs
from primus.cli.execution import carry_out, carry_out_search, carry_out_sweep
from primus.config.compose import recompose
from primus.config.convert import updated
from primus.config.groups import Catalog
from primus.config.places import short_path
from primus.config.schema import Config
from primus.errors import Refusal
from primus.jobs import status
from primus.jobs.pins import Pins
from primus.jobs.run import makes_no_folder
from primus.jobs.search.compose import find_search
from primus.jobs.sweep import Sweep, check_point
from primus.runs.folder import RunFolder
from primus.runs.result import read_result
from primus.runs.search import is_search, read_search
from primus.runs.steps import Wanted, split_checkpoint
from primus.runs.sweep import is_sweep
from primus.runs.tuning import given_at_any_start
from primus.terminal import DONE, FAILED, Output


def resume(flags: argparse.Namespace) -> int:
    if is_search(root := flags.dir.expanduser().absolute()):
        return _resume_search(root, flags.overrides)
    folders = find_runs(flags.dir)
    if not is_sweep(root) and folders[0].path != root:
        raise Refusal(f"{flags.dir} holds several runs and is not a sweep. Give the folder of one run.")
    if not is_sweep(root):
        request = recompose(folders[0].read_config(), flags.overrides, given_at_any_start(read_result(folders[0])))
        return carry_out(api.check(request), Output(as_json=request.config.format == "json"))

    # A skipped point would only be refused again. The sweep's own command can retry it.
    folders = [seen.folder for seen in status.observe(folders) if seen.result.status != "skipped"]
    if not folders:
        raise Refusal(f"Every run in {flags.dir} was skipped. Run the sweep's command again with run.dir set.")
    stored, unreadable = _read_configs(folders)
    requests = {
        folder: recompose(config, flags.overrides, given_at_any_start(read_result(folder)))
        for folder, config in stored.items()
    }
    if any(makes_no_folder(request.config) for request in requests.values()):
        raise Refusal("A whole sweep cannot be resumed as a dry run. Give the folder of one of its runs.")
    points = [check_point(folder, "", request, Pins()) for folder, request in requests.items()]
    if not any(point.plan for point in points):
        raise Refusal(points[0].refusal if points else unreadable[0])
    output = Output(as_json=points[0].request.config.format == "json")
    for reason in unreadable:
        output.warn(f"A run is left out. {reason}")
    ending = carry_out_sweep(Sweep(root, points), output)
    return FAILED if unreadable or any(point.refusal for point in points) else ending


def _resume_search(root: Path, overrides: Sequence[str]) -> int:
    """Continues a search. New trials are composed from the same working folder and config files as its first ones."""
    command = read_search(root).command
    cwd = Path(command.cwd if os.access(command.cwd, os.X_OK) else ".").absolute()
    if cwd != Path.cwd():
        Output().warn(f"The search continues in {cwd}. The paths and commands below are relative to that folder.")
    with contextlib.chdir(cwd):
        catalog = Catalog.with_dirs(command.config_dirs, command.config_name, multirun=True)
        catalog = replace(catalog, files=command.files)
        catalog.resolver_cache.update(command.resolved)
        if not (search := find_search([*command.arguments, "format=text", *overrides], catalog)):
            raise Refusal(f"{root} is resumed as a search. Leave search= out.")
        search = replace(search, config=updated(search.config, {"run.dir": str(root)}))
        return carry_out_search(search, Output(as_json=search.config.format == "json"))


def _read_configs(folders: Sequence[RunFolder]) -> tuple[dict[RunFolder, Config], list[str]]:
    """Returns the configs that can be read, and the reason for each that cannot."""
    configs, reasons = {}, []
    for folder in folders:
        try:
            read_result(folder)
            configs[folder] = folder.read_config()
        except Refusal as refusal:
            reasons.append(str(refusal))
    return configs, reasons


def _run_and_step(flags: argparse.Namespace) -> tuple[Path, Wanted]:
    """Returns the run's folder and the wanted step. The folder that was given may be a checkpoint's."""
    run, step = split_checkpoint(flags.dir.expanduser())
    if step and flags.step not in (None, step):
        raise Refusal(f"{flags.dir} and --step {flags.step} name two steps. Leave one out.")
    return run, step or flags.step


def branch(flags: argparse.Namespace) -> int:
    run, step = _run_and_step(flags)
    request = api.compose_branch(run, flags.overrides, step=step, to=flags.to)
    return carry_out(api.check(request), Output(as_json=request.config.format == "json"))


def export(flags: argparse.Namespace) -> int:
    run, wanted = _run_and_step(flags)
    output, to, (folder, *others) = Output(), flags.to.expanduser().absolute(), find_runs(run)
    if others:
        raise Refusal(f"{flags.dir} holds several runs. Give the folder of one, such as {short_path(folder.path)}.")
    options = {name: getattr(flags, name) for name in ("dtype", "allow_inexact", "merge", "original_keys")}
    step = api.Run(folder.path).export(to, step=wanted, **options, warn=output.warn)
    output.say(f"Exported step {step} to {short_path(to)}")
    return DONE
