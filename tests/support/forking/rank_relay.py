"""Hands a rank that has just started over to the tests' fork server, and stands in for it until it ends.

The launcher, or Slurm, sees the process that it started, with its command line. That process passes signals on to the
fork and exits as the fork does, and the fork dies with it. This module imports nothing of Primus, to start quickly.
"""

import os
import sys

SOCKET_VARIABLE = "PRIMUS_TEST_FORK_SERVER"
NAMESPACES = ("pid", "uts", "net", "mnt")
"""A node of the tests' Slurm cluster has its own, which the fork joins."""


def hand_over():
    """Returns only if this process is to go on by itself."""
    if (address := os.environ.get(SOCKET_VARIABLE)) and (job := _job(sys.orig_argv[1:])):
        _relay(address, job)


def _job(arguments):
    match arguments:
        case ["-P", "-u", program, "run" | "export", *_] if program.endswith("/primus/worker/__main__.py"):
            return arguments[3:]
        case ["-m", "tests.support.ranks", scratch]:
            return ["cases", scratch]
    return None


def _relay(address, job):
    import json
    import signal
    import socket

    passed_on = (signal.SIGTERM, signal.SIGINT)
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, passed_on)
    ignored = [number for number in signal.Signals if signal.getsignal(number) == signal.SIG_IGN]
    os.umask(umask := os.umask(0))
    request = {"job": job, "variables": dict(os.environ), "umask": umask, "blocked": [*blocked], "ignored": ignored}
    lifeline, _held_until_exit = os.pipe()
    places = [os.open(path, os.O_RDONLY) for path in (".", *(f"/proc/self/ns/{name}" for name in NAMESPACES))]
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        answer = None
        if server.connect_ex(address) == 0:
            socket.send_fds(server, [json.dumps(request).encode()], [0, 1, 2, lifeline, *places])
            answer = server.recv(32)
        if not answer:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
            return

        def pass_on(number, _):
            try:  # noqa: SIM105 (contextlib is one more import)
                os.kill(int(answer), number)
            except ProcessLookupError:
                pass

        for number in passed_on:
            signal.signal(number, pass_on)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, passed_on)
        status = int(server.recv(32) or -signal.SIGKILL)
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)
