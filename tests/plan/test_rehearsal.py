"""Full-size commands, run in miniature."""

import pytest

from primus.config.groups import Catalog
from primus.config.sweeps import sweep_points
from tests.support.command import metrics, succeed
from tests.support.configs import plan

DOCUMENTED = [" ".join(map(str, point)) for point in sweep_points(["sweep=amd"], Catalog())]
# Rehearsed in BF16, a model differs little from one GPU to the next.
RECIPES = [
    pytest.param(line, marks=[pytest.mark.exhaustive] * ("mi355x" in line and "bf16" in line)) for line in DOCUMENTED
]


def test_a_miniature_keeps_the_kinds_of_parallelism_and_says_what_it_leaves_out():
    small = plan(
        "model=llama3_405b hw=mi355x precision=fp8 nodes=16 parallelism.tp=8 parallelism.pp=4 "
        "launcher=slurm rehearse=true"
    )
    layout, config = small.config.parallelism, small.config
    assert (layout.dp_shard, layout.tp, layout.pp, config.precision.name, config.on_cpu) == (2, 2, 2, "fp8", True)
    assert "405,853,388,800 ->" in small.notes[0]
    assert "the network between nodes; launcher=slurm" in small.notes[1]


@pytest.mark.thorough
@pytest.mark.parametrize("line", [*RECIPES, "model=wan2.2_ti2v_5b hw=mi355x precision=fp8 parallelism.cp=8"])
def test_a_recipe_trains_saves_and_resumes_in_miniature(line, tmp_path, monkeypatch):
    assert len(DOCUMENTED) == 10
    monkeypatch.chdir(tmp_path)
    done = succeed(f"{line} rehearse=true format=json")
    assert (done.json["status"], done.json["rehearsal"], done.json["hardware"]["devices"]) == ("completed", True, 2)
    assert bool(done.json["engine"].get("fp8_layers")) == ("fp8" in line)
    assert [each["step"] for each in metrics(done.json["run_dir"])] == [1, 2, 3, 4]
    assert "Resumed from step 2" in done.stderr
