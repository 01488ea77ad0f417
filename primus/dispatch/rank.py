"""One rank as a child process: starting it, ending it, and saying why it went."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys

from primus.config.schema import RunConfig
from primus.dispatch.command import rank_environment, worker_command
from primus.runs.events import RankError, record_error
from primus.runs.folder import RunFolder

_PR_SET_PDEATHSIG = 1


def start_rank(config: RunConfig, folder: RunFolder, rank: int, attempt: str) -> "subprocess.Popen[bytes]":
    with folder.log_file(rank).open("ab") as log:
        return subprocess.Popen(
            worker_command("run", str(folder.path)),
            env=rank_environment(config, os.environ, rank, attempt),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            # The terminal's Ctrl-C must not reach a compiler that the rank is waiting for.
            start_new_session=True,
            preexec_fn=_prepare_rank,
        )


def kill(process: "subprocess.Popen[bytes]") -> None:
    """With whatever it started."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def record_silent_exit(folder: RunFolder, attempt: str, rank: int, code: int) -> None:
    """A rank that went without a word is a cause, so it sorts before the errors of the ranks that lost it."""
    with folder.log_file(rank).open("rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - 4000))
        tail = "\n".join(log.read().decode(errors="replace").splitlines()[-12:])
    record_error(folder, attempt, RankError(rank, _explain_exit(code), tail, is_cause=True))


def die_with_parent() -> None:
    """Even if the launcher is killed outright, nothing stays behind holding a GPU."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _prepare_rank() -> None:
    die_with_parent()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # until the rank has its handler
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # Slurm's warning reaches the rank's children too


def _explain_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "killed by SIGKILL, which is how Linux ends a process when the machine runs out of memory"
    if code < 0:
        return f"killed by {signal.Signals(-code).name}"
    return f"exited with status {code} before the last step"
