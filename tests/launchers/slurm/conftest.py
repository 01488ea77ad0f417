import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.command import wait_until

SCRIPT = Path(__file__).resolve().parents[2] / "support" / "slurm-cluster.sh"
PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "slurmdbd", "mariadbd", "ss", "ip", "nsenter")


class Cluster:
    """Two nodes, n1 and n2, each with 8 stand-in GPUs; and a partition `urgent` that preempts `gpu`."""

    def __init__(self, folder):
        self.folder = folder

    def do(self, verb):
        done = subprocess.run(["bash", SCRIPT, verb, self.folder], capture_output=True, text=True, timeout=200)
        assert done.returncode == 0, done.stderr

    def network(self, host):
        """The namespace of `head`, `n1` or `n2`, in a cluster that has them."""
        return f"/run/netns/{Path(self.folder, 'netns').read_text().strip()}-{host}"

    def ask(self, *command):
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout.strip()


def why_no_cluster():
    if missing := [name for name in PROGRAMS if not shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")]:
        return f"{', '.join(missing)} not installed (.ci/run lists the packages)"
    return "the test cluster needs root" if os.geteuid() else None


@contextlib.contextmanager
def running(**knobs):
    if reason := why_no_cluster():
        (pytest.fail if os.environ.get("PRIMUS_REQUIRE_SLURM") else pytest.skip)(f"No Slurm: {reason}")
    with tempfile.TemporaryDirectory(prefix="slurm") as folder:
        started = Cluster(folder)
        with submitting_to(started, **knobs):
            started.do("start")
        try:
            yield started
        finally:
            started.do("stop")


@contextlib.contextmanager
def submitting_to(cluster, **variables):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_", "GLOO_", "NCCL_"))]:
            patch.delenv(name)
        for name, value in {"SLURM_CONF": f"{cluster.folder}/slurm.conf", "OMP_NUM_THREADS": "1", **variables}.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="session")
def shared_cluster():
    """Starts the cluster once. `tests/support/scheduling.py` gives all the files of this folder to one worker."""
    with running() as started:
        yield started


@pytest.fixture(scope="module")
def cluster(shared_cluster):
    """Points Slurm's commands at the cluster for one file of tests, which finds its queue empty."""
    with submitting_to(shared_cluster, GLOO_SOCKET_IFNAME="lo"):
        yield shared_cluster
        shared_cluster.ask("scancel", "--me")
        wait_until(lambda: not shared_cluster.ask("squeue", "-h"), seconds=60, pause=0.2)


@pytest.fixture(scope="module")
def networked_cluster():
    """Starts a cluster whose nodes are hosts of their own, with the interfaces that the script's `wire` describes."""
    with running(NETNS="1", ACCT="0") as started, submitting_to(started):
        yield started
