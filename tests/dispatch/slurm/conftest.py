import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

SCRIPT = Path(__file__).resolve().parents[2] / "support" / "slurm-cluster.sh"
PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "slurmdbd", "mariadbd", "ss")


class Cluster:
    """Two nodes, n1 and n2, each with 8 stand-in GPUs; and a partition `urgent` that preempts `gpu`."""

    def __init__(self, folder):
        self.folder = folder

    def do(self, verb):
        done = subprocess.run(["bash", SCRIPT, verb, self.folder], capture_output=True, text=True, timeout=200)
        assert done.returncode == 0, done.stderr

    def ask(self, *command):
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout.strip()


def why_no_cluster():
    if missing := [name for name in PROGRAMS if not shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")]:
        return f"{', '.join(missing)} not installed (.ci/run lists the packages)"
    return "the test cluster needs root" if os.geteuid() else None


@pytest.fixture(scope="module")
def cluster():
    if reason := why_no_cluster():
        (pytest.fail if os.environ.get("PRIMUS_REQUIRE_SLURM") else pytest.skip)(f"No Slurm: {reason}")
    with tempfile.TemporaryDirectory(prefix="slurm") as folder, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_"))]:
            patch.delenv(name)
        patch.setenv("SLURM_CONF", f"{folder}/slurm.conf")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("OMP_NUM_THREADS", "1")
        started = Cluster(folder)
        started.do("start")
        yield started
        started.do("stop")
