"""Runs a test's function on several real ranks over gloo. They fork from the server of `fork_server.py`."""

import gc
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

from tests.support import forked_ranks

ROOT = Path(__file__).resolve().parents[2]
# A case leaves its process groups behind, with their threads and sockets.
# So the ranks are forked anew once they have run this many cases between them.
CASES_PER_FORK = 48


def on_ranks(size, function, cases, timeout=840, preload="torchtitan"):
    """Returns `{name: function(case)}` as rank 0 saw it. If a case raises, it and those after it are missing.

    `preload` names the backends and modules, with spaces between them, that are imported once for all such calls.
    """
    with tempfile.TemporaryDirectory() as scratch:
        _write_job(scratch, size, function, cases, preload)
        process = subprocess.Popen(
            [sys.executable, "-m", "tests.support.ranks", scratch],
            cwd=ROOT,
            env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        try:
            log, _ = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            log = process.communicate()[0] + "\nTimed out."
        return _results(scratch, log)


def on_own_forks(size, function, cases, timeout=840, preload="torchtitan"):
    """Does what `on_ranks` does, for a program outside pytest. The ranks fork from it, and share its imports."""
    for stage in preload.split():
        forked_ranks.load(stage)
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w") as log:
        _write_job(scratch, size, function, cases, "")
        if not (child := os.fork()):
            try:
                os.setsid()
                os.environ["GLOO_SOCKET_IFNAME"] = "lo"
                for stream in (1, 2):
                    os.dup2(log.fileno(), stream)
                signal.signal(signal.SIGALRM, lambda *_: os.killpg(0, signal.SIGKILL))
                signal.alarm(timeout)
                main(scratch)
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        return _results(scratch, Path(log.name).read_text())


def _write_job(scratch, size, function, cases, preload):
    job = {"size": size, "module": function.__module__, "name": function.__name__, "cases": cases}
    Path(scratch, "job.json").write_text(json.dumps(job | {"preload": preload.split()}))


def _results(scratch, log):
    lines = Path(scratch, "results").read_text().splitlines() if Path(scratch, "results").exists() else []
    return Results(map(json.loads, lines), log)


def on_tier(size, *values):
    """Returns a test's parameters, marked `thorough` for more than two ranks, which take minutes on two cores."""
    import pytest  # AMD's image has none, and runs ranks too

    return pytest.param(*values, marks=[pytest.mark.thorough] * (size > 2))


class Results(dict):
    def __init__(self, pairs, log):
        super().__init__(pairs)
        self.log = log

    def __missing__(self, name):
        raise AssertionError(f"The ranks gave no result for {name}:\n{self.log[-6000:]}")


def _share_one_device(gloo):
    """Gives all process groups one gloo device. Each device's thread wakes a hundred times a second."""
    stock, device = gloo.__init__, gloo.create_device(interface="lo")

    def initialise(group, store, rank, size, timeout, enable_reconfigure=False):  # torch 2.14 passes the last
        options = gloo._Options()
        options._devices, options._timeout = [device], timeout
        stock(group, store, rank, size, options)

    gloo.__init__ = initialise


def _rank(job, function, scratch, rank, cases):
    import torch.distributed as dist

    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(job["size"])}
    _share_one_device(dist.ProcessGroupGloo)
    dist.init_process_group("gloo", init_method=f"file://{scratch}/store", rank=rank, world_size=job["size"])
    # A case may destroy this group, which would fail a rank that is still connecting to it.
    store = dist.distributed_c10d._get_default_store()
    store.set(f"connected/{rank}", "")
    store.wait([f"connected/{each}" for each in range(job["size"])])
    for name, case in cases:
        print(f"rank {rank}: {name}", flush=True)
        result = function(case)
        if rank == 0:
            with Path(scratch, "results").open("a") as results:
                print(json.dumps([name, result]), file=results)
    dist.barrier()


def main(scratch):
    job = json.loads(Path(scratch, "job.json").read_text())
    for stage in job["preload"]:  # a fork has them already
        forked_ranks.load(stage)
    function = getattr(importlib.import_module(job["module"]), job["name"])
    gc.freeze()  # or each rank's collections would copy the pages that they share
    gc.set_threshold(50_000)  # tracing makes millions of objects, and a run has the collector off
    # A gloo thread that preempts its own rank spins on the lock which that rank holds.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    cases, count = list(job["cases"].items()), CASES_PER_FORK // job["size"]
    for first in range(0, len(cases), count):
        _fork_ranks(job, function, scratch, cases[first : first + count])
        Path(scratch, "store").unlink(missing_ok=True)


def _fork_ranks(job, function, scratch, cases):
    for rank in range(job["size"]):
        if os.fork() == 0:
            try:
                _rank(job, function, scratch, rank, cases)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
    for _ in range(job["size"]):
        if os.wait()[1]:
            os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(sys.argv[1])
