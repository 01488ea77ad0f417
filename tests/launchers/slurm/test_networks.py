"""Two Slurm nodes in network namespaces of their own, each of which takes its own name for 127.0.1.1."""

import subprocess
import sys

import pytest

from tests.support.command import ROOT, losses, result, succeed, words
from tests.support.configs import TOY

pytestmark = [pytest.mark.slow, pytest.mark.slurm, pytest.mark.thorough, pytest.mark.timeout(420)]
RUN = f"hw=cpu {TOY} train.global_batch_size=8"
TWO_NODES = "launcher=slurm nodes=2 gpus_per_node=2 launcher.wait=true"


def from_the_login_node(cluster, line):
    command = ["nsenter", f"--net={cluster.network('head')}", sys.executable, ROOT / "launch.py", *words(line)]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=300)


def test_nodes_whose_names_resolve_to_loopback_train_together(networked_cluster, fresh_ranks, tmp_path):
    resolve = ["srun", "--nodes=2", "sh", "-c", "getent hosts $(hostname)"]
    names = networked_cluster.ask("nsenter", f"--net={networked_cluster.network('head')}", *resolve)
    assert sorted(map(str.split, names.splitlines())) == [["127.0.1.1", "n1"], ["127.0.1.1", "n2"]]

    done = from_the_login_node(networked_cluster, f"{RUN} {TWO_NODES} run.dir={tmp_path}/apart")
    assert done.returncode == 0, done.stdout
    assert result(tmp_path / "apart")["hardware"]["hosts"] == ["n1", "n2"]
    assert "2 nodes are connected over lan1, lan2." in done.stdout
    succeed(f"{RUN} gpus_per_node=4 run.dir={tmp_path}/local")
    assert losses(tmp_path / "apart") == losses(tmp_path / "local")


@pytest.mark.parametrize(
    ("variable", "expected"),
    [
        ("NCCL_SOCKET_IFNAME=^docker,lo,rail", "connected over lan1, lan2"),
        ("GLOO_SOCKET_IFNAME=eth0", "GLOO_SOCKET_IFNAME=eth0 names no interface with an IPv4 address on n"),
        ("NCCL_SOCKET_IFNAME=docker0", "cannot reach rank 0 on n1, at port"),
    ],
)
def test_an_interface_that_the_user_names_is_used_or_blamed(networked_cluster, tmp_path, variable, expected):
    line = f"task=collectives hw=cpu {TWO_NODES} gpus_per_node=1 collectives.sizes=1K collectives.ops=all_reduce"
    done = from_the_login_node(networked_cluster, f"{line} +env.{variable} run.dir={tmp_path}/run")
    assert expected in done.stdout
    assert (done.returncode == 0) == ("connected" in expected)
