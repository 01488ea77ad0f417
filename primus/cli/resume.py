"""The verbs that change something: `cancel`, `resume` and `export`."""

import argparse
from collections.abc import Sequence

from primus.backends import ExportOptions
from primus.cli import single
from primus.cli.sweep import carry_out_points
from primus.cli.verbs import find_runs
from primus.config.compose import Request, recompose
from primus.config.schema import RunConfig
from primus.errors import Refusal
from primus.jobs import status
from primus.jobs.sweep import Point
from primus.plan.resolve import resolve
from primus.runs.folder import RunFolder
from primus.runs.result import read_result
from primus.runs.sweep import is_sweep
from primus.terminal import DONE, FAILED, Output, short_path


def cancel(flags: argparse.Namespace) -> int:
    output, live = Output(), status.cancel(find_runs(flags.dir), at_once=flags.now)
    for seen in live:
        how = "cancelled" if seen.is_waiting or flags.now else "will save and stop at the end of its step"
        output.say(f"{short_path(seen.folder.path)}: {how}")
    if not live:
        output.say("Nothing there is running or waiting.")
    return DONE


def resume(flags: argparse.Namespace) -> int:
    root, folders = flags.dir.expanduser().absolute(), find_runs(flags.dir)
    if not is_sweep(root) and folders[0].path != root:
        raise Refusal(f"{flags.dir} holds several runs and is not a sweep. Give one of them.")
    if not is_sweep(root):
        request = recompose(folders[0].read_config(), flags.overrides)
        return single.carry_out(resolve(request), Output(as_json=request.config.format == "json"))

    # A point that was never settled would only be refused again; its sweep's command can retry it.
    folders = [seen.folder for seen in status.observe(folders) if seen.result.status != "skipped"]
    if not folders:
        raise Refusal(f"Every run in {flags.dir} was skipped. Run the sweep's command again with run.dir set.")
    stored, unreadable = _read_configs(folders)
    requests = {folder: recompose(config, flags.overrides) for folder, config in stored.items()}
    if any(single.makes_no_folder(request.config) for request in requests.values()):
        raise Refusal("A sweep is resumed for real. For a dry run, give one of its runs.")
    points = [_settled(folder, request) for folder, request in requests.items()]
    if not any(point.plan for point in points):
        raise Refusal(points[0].refusal if points else unreadable[0])
    output = Output(as_json=points[0].request.config.format == "json")
    for reason in unreadable:
        output.warn(f"A run is left out. {reason}")
    ending = carry_out_points(root, points, output)
    return FAILED if unreadable or any(point.refusal for point in points) else ending


def _read_configs(folders: Sequence[RunFolder]) -> tuple[dict[RunFolder, RunConfig], list[str]]:
    """Those that can be read, and why the others cannot."""
    configs, reasons = {}, []
    for folder in folders:
        try:
            read_result(folder)
            configs[folder] = folder.read_config()
        except Refusal as refusal:
            reasons.append(str(refusal))
    return configs, reasons


def _settled(folder: RunFolder, request: Request) -> Point:
    try:
        return Point(folder, "", request, resolve(request))
    except Refusal as refusal:
        return Point(folder, "", request, refusal=str(refusal))


def export(flags: argparse.Namespace) -> int:
    from primus.jobs.export import export as write

    output, to, (folder, *others) = Output(), flags.to.expanduser().absolute(), find_runs(flags.dir)
    if others:
        raise Refusal(f"{flags.dir} holds several runs. Give one, such as {short_path(folder.path)}.")
    options = ExportOptions(flags.dtype, flags.merge, flags.original_keys)
    step = write(folder, to, step=flags.step, options=options, inexact=flags.allow_inexact, warn=output.warn)
    output.say(f"Exported step {step} to {short_path(to)}")
    return DONE
