"""Supervises one rank for a plug-in's scheduler, which starts each rank once and knows nothing of restarts.

So the supervisors agree on a restart through the attempt's folder: each says there that its rank has ended, and rank
0's answers once all have.
"""

import contextlib
import math
import os
import signal
import subprocess
from pathlib import Path

from primus.config.convert import resolved
from primus.io.files import patiently, wait_for_file, write_atomically
from primus.launchers.containers.engines import provide_image
from primus.launchers.lifeline import Child
from primus.launchers.ranks import record_silent_exit, start_rank
from primus.launchers.restarts import attempt_name, may_restart, prepare_restart, remember_back_off
from primus.plugins import task_of, use_copies
from primus.runs.folder import RunFolder, StopRequest
from primus.runs.result import read_result
from primus.runs.tuning import TIMED_STATUS

_POLL_SECONDS = 2
_ANSWER_SECONDS = 300
"""How long the supervisors wait for one another, since the scheduler may have ended some of them."""


def run_rank(path: str | os.PathLike[str], rank: int, attempt: str) -> int:
    """Runs one rank to its end, and returns its exit status. A plug-in's scheduler calls this for each rank.

    `attempt` names this start of the run, and must be the same on all ranks.
    """
    use_copies((folder := RunFolder(Path(path))).plugins)
    provide_image((config := resolved(folder.read_config())).container)
    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    restarts = 0
    while True:
        name = attempt_name(attempt, restarts)
        process = start_rank(config, folder, rank, name)
        is_first = _exits_by_itself(process, folder.attempt_dir(name) / "ended", signals)
        if is_first and not read_result(folder).is_final:
            record_silent_exit(folder, name, rank, process)
        if signals and (process.status == TIMED_STATUS or not is_first):  # it came too late for the rank to act on
            folder.request_stop(folder.stop_request() or StopRequest("SIGTERM"))
        elif signals or (is_first and not may_restart(folder, name)):
            if rank == 0:
                remember_back_off(folder, name)
            return process.returncode
        if not _agree_to_restart(folder, name, rank, math.prod(task_of(config).processes(config))):
            return process.returncode
        restarts, config = restarts + 1, resolved(folder.read_config())


def _exits_by_itself(process: Child, ended: Path, signals: list[int]) -> bool:
    """Waits until the rank exits, and returns true. If another ends for a restart first, it ends this rank too."""
    while process.poll() is None and not any(ended.glob("*")):
        if signals:
            process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_POLL_SECONDS)
    has_exited = process.poll() is not None
    process.end()
    return has_exited


def _agree_to_restart(folder: RunFolder, attempt: str, rank: int, ranks: int) -> bool:
    ended, answer = (folder.attempt_dir(attempt) / name for name in ("ended", "answer"))
    if ranks == 1:
        return prepare_restart(folder, attempt)
    ended.mkdir(parents=True, exist_ok=True)
    (ended / str(rank)).touch()
    if rank == 0:
        have_ended = all(waited < _ANSWER_SECONDS for waited in patiently(lambda: len([*ended.iterdir()]) == ranks))
        write_atomically(answer, "again" if have_ended and prepare_restart(folder, attempt) else "end")
    return wait_for_file(answer, 2 * _ANSWER_SECONDS) and answer.read_text() == "again"
