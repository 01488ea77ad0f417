"""Runs a job's ranks on this machine, and sees to it that they end together.

`torchrun` does the same job, but it imports torch before any rank starts, and kills the ranks
30 seconds after a Ctrl-C, which is too soon to save a large model.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
import uuid
from typing import IO

from primus.config.schema import RunConfig
from primus.dispatch.command import rank_environment, worker_command
from primus.runs.events import RankError, record_error, recorded_errors
from primus.runs.folder import RunFolder
from primus.runs.result import Result, conclude, read_result, update_result

_PR_SET_PDEATHSIG = 1
_EXIT_GRACE_SECONDS = 60
"""How long ranks may take to exit once the run has its final status."""


class LocalJob:
    def __init__(self, config: RunConfig, folder: RunFolder, lock: IO[bytes]) -> None:
        self.folder = folder
        self._lock = lock
        self._attempt = uuid.uuid4().hex[:8]
        self._stopping = False
        self._exit_deadline: float | None = None
        update_result(folder, status="running", attempt=self._attempt)
        self._ranks = [self._start(config, rank) for rank in range(config.world_size)]

    def _start(self, config: RunConfig, rank: int) -> "subprocess.Popen[bytes]":
        with self.folder.log_file(rank).open("ab") as log:
            return subprocess.Popen(
                worker_command("run", str(self.folder.path)),
                env=rank_environment(config, os.environ, rank, self._attempt),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # The terminal's Ctrl-C must not reach a compiler that a rank is waiting for.
                start_new_session=True,
                preexec_fn=_die_with_parent,
            )

    def stop(self) -> None:
        """Asks the ranks to save and end. Asked twice, it ends them at once."""
        if self._stopping:
            self._kill()
        self._stopping = True
        for rank in self._ranks:
            rank.send_signal(signal.SIGTERM)

    def poll(self) -> Result | None:
        """The final result, once no rank is left."""
        ended = {rank: code for rank, process in enumerate(self._ranks) if (code := process.poll()) is not None}
        if not ended:
            return None
        result = read_result(self.folder)
        if result.is_final and len(ended) < len(self._ranks):
            self._exit_deadline = self._exit_deadline or time.monotonic() + _EXIT_GRACE_SECONDS
            if time.monotonic() < self._exit_deadline:
                return None
        self.close()
        with self._lock:
            return result if result.is_final else self._conclude_early(ended)

    def close(self) -> None:
        self._kill()
        for rank in self._ranks:
            rank.wait()

    def _kill(self) -> None:
        for rank in self._ranks:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(rank.pid, signal.SIGKILL)

    def _conclude_early(self, ended: dict[int, int]) -> Result:
        errors = recorded_errors(self.folder, self._attempt)
        silent = {rank: code for rank, code in ended.items() if rank not in {error.rank for error in errors}}
        if self._stopping and any(code in (-signal.SIGTERM, -signal.SIGKILL) for code in silent.values()):
            return conclude(self.folder, "stopped", "stopped without saving")
        # A rank that went without a word is the cause; the errors of the others follow from losing it.
        for rank, code in list(silent.items())[:1]:
            errors = [RankError(rank, explain_exit(code), _log_tail(self.folder, rank), time=0.0)]
            record_error(self.folder, self._attempt, errors[0])
        return conclude(self.folder, "failed", str(errors[0]))


def explain_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "killed by SIGKILL, which is how Linux ends a process when the machine runs out of memory"
    if code < 0:
        return f"killed by {signal.Signals(-code).name}"
    return f"exited with status {code} before the last step"


def _log_tail(folder: RunFolder, rank: int) -> str:
    with folder.log_file(rank).open("rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - 4000))
        return "\n".join(log.read().decode(errors="replace").splitlines()[-12:])


def _die_with_parent() -> None:
    """Even if the launcher is killed outright, no rank stays behind holding a GPU."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
