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

_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    """Even if the launcher is killed outright, nothing stays behind holding a GPU."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def prepare_rank() -> None:
    die_with_parent()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # until the rank has its handler
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # Slurm's warning reaches the rank's children too


def main(umask: int, command: list[str]) -> int:
    """Returns the command's status as a shell would."""
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    rank = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, umask=umask, start_new_session=True, preexec_fn=prepare_rank
    )
    signal.signal(signal.SIGTERM, lambda number, _: rank.send_signal(number))

    def end_all() -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(rank.pid, signal.SIGKILL)

    def watch_input() -> None:
        while os.read(0, 4096):
            pass
        end_all()

    threading.Thread(target=watch_input, daemon=True).start()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # in this thread alone, so that it ends the wait
    status = rank.wait()
    end_all()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1], 8), sys.argv[2:]))
