"""A tree of processes that have done a rank's imports, and fork a rank for each request of `forking/rank_relay.py`.

The root imports no torch. It starts a server for each set of the variables that libraries read as they load, and
that server forks a further one for each stage of imports. `forked_ranks.py` says which ranks need which stages.
"""

import contextlib
import ctypes
import fcntl
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

from tests.support import forked_ranks
from tests.support.forking.rank_relay import NAMESPACES, SOCKET_VARIABLE

ROOT = Path(__file__).resolve().parents[2]
_KEPT_ENVIRONMENTS = 4
"""Each holds a copy of torch in memory."""
_LONGEST_REQUEST, _MOST_DESCRIPTORS = 2**18, 16
_FIRST_VARIABLES = dict(os.environ)


@contextlib.contextmanager
def serving():
    """Yields the variables with which a rank is forked, wherever below this process it is started."""
    with tempfile.TemporaryDirectory(prefix="forks") as folder:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(address := f"{folder}/socket")
            listener.listen(64)
            # It ends when its input closes. Its own session keeps a terminal's Ctrl-C away from the servers.
            options = {"stdin": subprocess.PIPE, "pass_fds": [listener.fileno()], "start_new_session": True}
            command = [sys.executable, "-m", __name__, "route", str(listener.fileno())]
            root = subprocess.Popen(command, cwd=ROOT, **options)
        with root:
            yield {SOCKET_VARIABLE: address, "PYTHONPATH": forked_ranks.python_path(os.environ["PYTHONPATH"])}


def _receive(connection):
    message, descriptors, *_ = socket.recv_fds(connection, _LONGEST_REQUEST, _MOST_DESCRIPTORS)
    return json.loads(message or "null"), descriptors


def _forward(connection, request, descriptors):
    """Passes a request to another server. If that has failed, the rank starts by itself and meets the same error."""
    with contextlib.suppress(OSError):
        socket.send_fds(connection, [json.dumps(request).encode()], descriptors)


def _reap_children():
    """Waits for ended children. Ignoring SIGCHLD would leave their CPU time out of the tests' durations."""

    def reap(*_):
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass

    signal.signal(signal.SIGCHLD, reap)


def _route(listener):
    servers = {}
    _reap_children()
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as relay:
            request, descriptors = _receive(relay)
            if request and (stages := forked_ranks.stages_of(request["job"], request["variables"])):
                variables = forked_ranks.server_variables(os.environ, request["variables"])
                key = frozenset(variables.items())
                servers[key] = servers.pop(key, None) or _start_server(variables)
                _forward(servers[key], request | {"stages": stages}, [relay.fileno(), *descriptors])
            for each in descriptors:
                os.close(each)
        for unused in list(servers)[:-_KEPT_ENVIRONMENTS]:
            servers.pop(unused).close()


def _start_server(variables):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, "-u", "-m", __spec__.name, "serve", str(theirs.fileno())]
        subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], env=variables)
    return ours


def _keep_freed_memory():
    """Stops glibc from returning a step's tensors to Linux, since faulting them in again takes a third of a step."""
    trim_threshold, mmap_threshold, set_option = -1, -3, ctypes.CDLL(None).mallopt
    set_option(trim_threshold, 2**28)
    set_option(mmap_threshold, 2**25)


def _serve(requests):
    """Takes a request's next stage of imports to the server that has done it, or forks the rank if none is left."""
    servers = {}
    gc.disable()  # it would only slow the imports
    _keep_freed_memory()
    _reap_children()
    while (received := _receive(requests))[0]:
        request, descriptors = received
        inherited = [requests, *servers.values()]
        if not request["stages"]:
            _fork(inherited, _keep, request, *descriptors)
        else:
            if (stage := request["stages"].pop(0)) not in servers:
                servers[stage], theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
                with theirs:
                    _fork([*inherited, servers[stage]], _load_and_serve, stage, theirs, descriptors)
            _forward(servers[stage], request, descriptors)
        for each in descriptors:
            os.close(each)


def _fork(not_needed, work, *arguments):
    """Returns the child's id. The child exits when its work is done, with the status that Python would give."""
    if pid := os.fork():
        return pid
    status = 1
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for each in not_needed:
            each.close()
        work(*arguments)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _load_and_serve(stage, requests, descriptors):
    for each in descriptors:
        os.close(each)
    forked_ranks.load(stage)
    gc.freeze()  # or each rank's collections would copy the pages that they share
    _serve(requests)


def _keep(request, relay, stdin, stdout, stderr, lifeline, folder, *namespaces):
    """Forks the rank where its relay is, and tells the relay how it ended."""
    for stream, descriptor in enumerate((stdin, stdout, stderr)):
        os.dup2(descriptor, stream)
        os.close(descriptor)
    theirs = dict(zip(NAMESPACES, namespaces, strict=True))
    foreign = [each for name, each in theirs.items() if not os.path.sameopenfile(each, _own_namespace(name))]
    for each in foreign:
        if ctypes.CDLL(None, use_errno=True).setns(each, 0):
            raise OSError(ctypes.get_errno(), "cannot join the rank's namespace")
    os.fchdir(folder)
    status = os.waitpid(_fork([], _become_rank, request, relay, lifeline), 0)[1]
    with contextlib.suppress(OSError):
        os.write(relay, b"%d" % os.waitstatus_to_exitcode(status))


def _own_namespace(name):
    return os.open(f"/proc/self/ns/{name}", os.O_RDONLY)


def _become_rank(request, relay, lifeline):
    os.setsid()
    # Linux kills this process group at the moment that the relay's end of the pipe closes.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    signal.pthread_sigmask(signal.SIG_SETMASK, request["blocked"])
    for number in request["ignored"]:
        signal.signal(number, signal.SIG_IGN)
    if select.select([lifeline], [], [], 0)[0]:  # it has closed already
        return
    os.write(relay, b"%d" % os.getpid())
    os.close(relay)

    os.umask(request["umask"])
    set_on_import = dict(os.environ.items() - _FIRST_VARIABLES.items())
    os.environ.clear()
    os.environ.update(set_on_import | request["variables"])
    tempfile.tempdir = None
    added = [each for each in os.environ["PYTHONPATH"].split(os.pathsep) if each not in sys.path]
    sys.path[:0] = added
    importlib.invalidate_caches()
    gc.enable()
    for hook in filter(Path.is_file, (Path(each, "sitecustomize.py") for each in added)):
        runpy.run_path(str(hook))
    forked_ranks.run(request["job"])


if __name__ == "__main__":
    {"route": _route, "serve": _serve}[sys.argv[1]](socket.socket(fileno=int(sys.argv[2])))
    os._exit(0)
