"""The collectives benchmark and preflight on a real two-node Slurm."""

import pytest

from tests.support.command import primus, result, succeed
from tests.tasks.diagnosis.faults import FORGIVING, SLOW_MATMUL, with_fault

pytestmark = [pytest.mark.slow, pytest.mark.slurm, pytest.mark.usefixtures("cluster"), pytest.mark.timeout(420)]
ON_SLURM = "hw=cpu launcher=slurm launcher.wait=true"


@pytest.mark.thorough
def test_collectives_use_the_runs_groups_within_and_across_nodes(tmp_path):
    line = f"task=collectives {ON_SLURM} nodes=2 gpus_per_node=2 parallelism=hsdp collectives.iterations=3"
    final = succeed(f"{line} run.dir={tmp_path} format=json").json
    rows = final["diagnostics"]["rows"]
    assert final["hardware"]["hosts"] == ["n1", "n2"]
    spans = {(each["op"], each["ranks"], each["nodes"], each["correct"]) for each in rows}
    assert spans == {("all_gather", 2, 1, True), ("reduce_scatter", 2, 1, True), ("all_reduce", 2, 2, True)}
    assert all(each["slowest_host"] == f"n{each['slowest_rank'] // 2 + 1}" for each in rows)


@pytest.mark.thorough
def test_preflight_names_the_slow_node_and_its_exclusion_avoids_it(tmp_path):
    fault = with_fault(tmp_path, "env['SLURMD_NODENAME'] == 'n1'", SLOW_MATMUL)
    line = f"task=preflight {ON_SLURM} {FORGIVING} {fault}"
    done = primus(f"{line} nodes=2 run.dir={tmp_path}/both")
    found = result(tmp_path / "both")["diagnostics"]
    assert done.status == 1, done.text
    statuses = {each["name"]: (each["status"], each["nodes"]) for each in found["checks"]}
    assert [name for name, (status, _) in statuses.items() if status == "fail"] == ["matmul"]
    assert statuses["matmul"] == ("fail", ["n1"])
    assert statuses["all_reduce"] == statuses["between nodes"] == statuses["run folder"] == ("pass", [])
    assert "Avoid it with launcher.exclude=n1" in done.stdout

    rest = succeed(f"{line} {found['exclude']} run.dir={tmp_path}/rest format=json").json
    assert rest["hardware"]["hosts"] == ["n2"]
