"""Ties a rank's life to its launcher's, on the host and as a container's first process.

A container belongs to the engine, so it outlives a launcher that is killed. Its input does not:
`lifeline.py UMASK COMMAND...` ends the command when that closes. It is run by path, and imports nothing of Primus.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import IO, Any, NoReturn

_PR_SET_PDEATHSIG = 1


class Child(subprocess.Popen[bytes]):
    """A process that Linux kills when the thread that started it ends, so that none stays behind holding a GPU.

    A fresh interpreter arranges that, since `preexec_fn` can deadlock in a process with threads, such as a notebook's.
    """

    log_start = 0
    """The place in a rank's log at which this process's output begins."""
    oom_kills_before = 0
    """How many processes Linux had killed for lack of memory when a rank started."""

    def __init__(
        self, command: Sequence[str], log: IO[bytes] | None = None, *, is_rank: bool = False, **options: Any
    ) -> None:
        # Its own session: the terminal's Ctrl-C must not reach a compiler that a rank is waiting for.
        options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "start_new_session": True} | options
        held = [signal.SIGTERM, signal.SIGUSR2] if is_rank else []  # until the rank has its handlers
        before = signal.pthread_sigmask(signal.SIG_BLOCK, held)
        try:
            super().__init__([sys.executable, "-P", "-S", __file__, "exec", str(os.getpid()), *command], **options)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    @property
    def status(self) -> int:
        """Returns the command's exit status, or minus the number of the signal that killed it."""
        return self.returncode

    def end(self) -> None:
        """Kills the process and every process that it started."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self.wait()


def _exec(parent: int, command: list[str]) -> NoReturn:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # Slurm's warning reaches the rank's children too
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR2])
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it
    if os.getppid() != parent:  # it went before Linux was told
        sys.exit(1)
    os.execvp(command[0], command)


def main(umask: int, command: list[str]) -> int:
    """Runs the command until it ends or standard input closes, and returns its exit status as a shell would."""
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    rank = Child(command, is_rank=True, umask=umask)
    signal.signal(signal.SIGTERM, lambda number, _: rank.send_signal(number))

    def watch_input() -> None:
        while os.read(0, 4096):
            pass
        rank.end()

    threading.Thread(target=watch_input, daemon=True).start()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # in this thread alone, so that it ends the wait
    status = rank.wait()
    rank.end()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    if sys.argv[1] == "exec":
        _exec(int(sys.argv[2]), sys.argv[3:])
    sys.exit(main(int(sys.argv[1], 8), sys.argv[2:]))
