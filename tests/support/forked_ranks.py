"""Forks the ranks of a command that a test gives in its own process, from a server that has done their imports.

Those take longer than most tests train. A rank whose variables could change them starts as it does for a user, as do
those of tests that use `fresh_ranks`, of commands in other processes, of Slurm and of containers.
"""

import contextlib
import gc
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

from primus.launchers.ranks import own_variables, start_rank

ROOT = Path(__file__).resolve().parents[2]
_READ_LATER = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "PRIMUS_ATTEMPT", "GLOO_SOCKET_IFNAME", "PYTEST_CURRENT_TEST"}
_MODELS = {"torchtitan": "", "megatron": "backend=megatron", "transformers": "backend=transformers"}
_MODELS |= {"diffusion": "model=wan2.1_tiny"}


class Servers:
    """One for each backend, since each patches what it imports."""

    def __init__(self):
        self._variables, self._servers = _read_on_import(os.environ), {}

    def start_rank(self, config, folder, rank, attempt):
        variables = os.environ | own_variables(config, os.environ, rank, attempt)
        hook = config.env.get("PYTHONPATH", "")
        usual = {"PYTHONPATH": os.environ["PYTHONPATH"]} if Path(hook, "sabotage.py").is_file() else {}
        if (
            not config.on_cpu
            or config.container.name != "none"
            or _read_on_import(variables | usual) != self._variables
        ):
            return start_rank(config, folder, rank, attempt)
        backend = config.backend.name if config.backend.name in _MODELS else ""
        if backend not in self._servers:
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            command = [sys.executable, "-u", "-m", __name__, backend]
            with theirs:
                self._servers[backend] = ours, subprocess.Popen(command, stdin=theirs, cwd=ROOT, env=self._variables)
        request = json.dumps({"folder": str(folder.path), "env": variables, "cwd": str(Path.cwd()), "hook": hook})
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, folder.log_file(rank).open("ab") as log:
            socket.send_fds(self._servers[backend][0], [request.encode()], [theirs.fileno(), log.fileno()])
        return ForkedRank(ours)

    def close(self):
        for connection, process in self._servers.values():
            connection.close()
            process.wait()


class ForkedRank:
    """What a local job asks of a `Child`."""

    def __init__(self, keeper):
        self._keeper, self.pid, self.status = keeper, int(keeper.recv(32)), None

    def poll(self, flags=socket.MSG_DONTWAIT):
        if self.status is None:
            with contextlib.suppress(BlockingIOError):
                self.status = int(self._keeper.recv(32, flags))
                self._keeper.close()
        return self.status

    def end(self):
        for kill in (os.killpg, os.kill) if self.status is None else (os.killpg,):  # it may have no group yet
            with contextlib.suppress(ProcessLookupError):
                kill(self.pid, signal.SIGKILL)
        self.poll(flags=0)


def _read_on_import(variables):
    return {name: value for name, value in variables.items() if name not in _READ_LATER}


def _serve(backend):
    from primus.backends import load_backend
    from tests.support.configs import resolved

    gc.disable()
    for name in ("primus.worker.main", "primus.worker.loop", "torch._dynamo"):
        importlib.import_module(name)
    if backend:
        load_backend(resolved(_MODELS[backend]))
    gc.freeze()  # or each rank's collections would copy the pages that they share
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    requests = socket.socket(fileno=0)
    while (message := socket.recv_fds(requests, 2**18, 2))[0]:
        request, (keeper, log) = json.loads(message[0]), message[1]
        if os.fork() == 0:
            _keep(request, keeper, log)
        os.close(keeper)
        os.close(log)


def _keep(request, keeper, log):
    """Reports the rank's id, and then its status."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for stream in (1, 2):
        os.dup2(log, stream)
    if pid := os.fork():
        os.write(keeper, b"%d" % pid)
        os.write(keeper, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    os.close(keeper)
    os.setsid()
    os.chdir(request["cwd"])
    os.environ.update(request["env"])
    sys.path[:0] = filter(None, [request["hook"]])
    gc.enable()
    sys.modules["primus.worker.main"].main(["run", request["folder"]])


if __name__ == "__main__":
    _serve(sys.argv[1])
