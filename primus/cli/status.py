"""The verbs that must answer at once: `status`, `cancel` and `logs`."""

import argparse
import codecs
import dataclasses
import os
import sys
import time
from pathlib import Path

from primus.cli.arguments import find_runs
from primus.config.places import short_path
from primus.errors import Refusal
from primus.jobs.status import cancel as cancel_runs
from primus.jobs.status import observe
from primus.launchers import read_ticket
from primus.runs.folder import OUTPUTS, FollowedFolder, RunFolder, StopRequest
from primus.runs.result import readable_config
from primus.runs.search import is_search
from primus.runs.sweep import runs_in
from primus.terminal import DONE, Output

RECENT_RUNS = 20


def status(flags: argparse.Namespace) -> int:
    output = Output(as_json=flags.json)
    if flags.dir:
        folders = find_runs(flags.dir)
    else:
        folders = sorted(runs_in(OUTPUTS.absolute()), key=_last_written)[-RECENT_RUNS:]
    observed = observe(folders)
    output.document([dataclasses.asdict(seen.result) for seen in observed] if flags.json else None)
    if not folders:
        output.say(f"There are no runs in {OUTPUTS}/. Give the folder of a run or a sweep.")
    elif not flags.json:
        rows = [["run", "name", "status", "steps", "loss", "verdict", "job", "reason"]]
        for seen in observed:
            result = seen.result
            steps = f"{result.steps_done}/{result.steps}" if result.steps else ""
            loss = f"{result.final_loss:.4f}" if result.final_loss else ""
            remarks = [result.reason, *result.notes]
            ending = [result.diagnostics.get("verdict"), result.job_id, "; ".join(filter(None, remarks))]
            place = short_path(seen.folder.path)
            rows.append([place, result.name, result.marked_status, steps, loss, *(each or "" for each in ending)])
        used = [column for column in zip(*rows, strict=True) if any(column[1:])]
        output.table(list(zip(*used, strict=True)), [seen.result.status for seen in observed], range(0))
    return DONE


def _last_written(folder: RunFolder) -> float:
    return (folder.result_file if folder.result_file.exists() else folder.path).stat().st_mtime


def cancel(flags: argparse.Namespace) -> int:
    if is_search((root := RunFolder(flags.dir.expanduser())).path) and root.is_locked():
        root.logs.mkdir(exist_ok=True)
        root.request_stop(StopRequest("cancelled"))  # first, or the search would start new trials
    output, live = Output(), cancel_runs(find_runs(flags.dir), at_once=flags.now)
    for seen in live:
        how = "cancelled" if seen.is_waiting or flags.now else "will save and stop at the end of its step"
        output.say(f"{short_path(seen.folder.path)}: {how}")
    if not live:
        output.say("Nothing there is running or waiting.")
    return DONE


def logs(flags: argparse.Namespace) -> int:
    folders = find_runs(flags.dir)
    config = readable_config(folders[0]) if len(folders) == 1 else None
    if config and not 0 <= flags.rank < (ranks := config.world_size):
        raise Refusal(f"--rank {flags.rank} is not one of this run's ranks, which go from 0 to {ranks - 1}.")
    if flags.follow and len(folders) == 1:
        folders = [FollowedFolder(folders[0].path)]
    printer = _Printer(headed=len(folders) > 1)
    live, next_query = True, 0.0
    while live:
        if time.monotonic() > next_query:
            live, next_query = flags.follow and any(seen.is_live for seen in observe(folders)), time.monotonic() + 3
        for folder in folders:
            printer.print_new(_log_of(folder, flags.rank))
        time.sleep(0.2 if live else 0)
    if printer.last is None:
        Output(as_json=True).say(f"Rank {flags.rank} has no log yet. Add -f to wait for it.")
    return DONE


def _log_of(folder: RunFolder, rank: int) -> Path:
    """Returns the rank's log file, or Slurm's own log if the job ended before the rank started."""
    if not folder.log_file(rank).exists() and (ticket := read_ticket(folder)):
        return Path(ticket.submission, f"{ticket.job_id}_0_log.out")
    return folder.log_file(rank)


class _Printer:
    """Prints what has been added to log files since it last looked, under their names if `headed`."""

    def __init__(self, *, headed: bool) -> None:
        self._headed, self._offsets = headed, dict[int, int]()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.last: Path | None = None

    def print_new(self, path: Path) -> None:
        if not path.exists():
            return
        with path.open("rb") as file:
            inode = os.fstat(file.fileno()).st_ino
            file.seek(self._offsets.get(inode, 0))
            while block := file.read(1 << 20):
                if self._headed and self.last != path:
                    print(f"==> {short_path(path)} <==")
                self.last = path
                sys.stdout.write(self._decoder.decode(block))
            self._offsets[inode] = file.tell()
        sys.stdout.flush()
