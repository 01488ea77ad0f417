"""The verbs that change something: `cancel`, `resume` and `export`."""

import argparse

from primus.backends.protocol import ExportOptions
from primus.cli import single
from primus.cli.arguments import find_runs
from primus.cli.output import DONE, Output, short_path
from primus.cli.sweep import carry_out_points
from primus.config.compose import recompose
from primus.dispatch import status
from primus.dispatch.sweep import Point
from primus.errors import Refusal
from primus.plan.settle import settle
from primus.runs.result import read_result
from primus.runs.sweep import is_sweep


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
    if is_sweep(root):
        # A point that was never settled would only be refused again; its sweep's command can retry it.
        folders = [folder for folder in folders if read_result(folder).status != "skipped"]
    if not folders:
        raise Refusal(f"Every run in {flags.dir} was skipped. Run the sweep's command again with run.dir set.")
    requests = [recompose(folder.read_config(), flags.overrides) for folder in folders]
    output = Output(as_json=requests[0].config.format == "json")
    if not is_sweep(root):
        return single.carry_out(settle(requests[0]), output)
    if any(single.makes_no_folder(request.config) for request in requests):
        raise Refusal("A sweep is resumed for real. For a dry run, give one of its runs.")
    points = [Point(folder, "", request, settle(request)) for folder, request in zip(folders, requests, strict=True)]
    return carry_out_points(root, points, output)


def export(flags: argparse.Namespace) -> int:
    from primus.dispatch.export import export as write

    output, to, (folder, *others) = Output(), flags.to.expanduser().absolute(), find_runs(flags.dir)
    if others:
        raise Refusal(f"{flags.dir} holds several runs. Give one, such as {short_path(folder.path)}.")
    options = ExportOptions(flags.dtype, flags.merge, flags.original_keys)
    step = write(folder, to, step=flags.step, options=options, inexact=flags.allow_inexact, warn=output.warn)
    output.say(f"Exported step {step} to {short_path(to)}")
    return DONE
