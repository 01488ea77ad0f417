"""The batch script, and Slurm's spellings. None of this needs Slurm."""

import math

import pytest

from primus.launchers.slurm.options import time_limit_seconds
from tests.support.command import succeed


def script(line):
    return succeed(f"{line} launcher=slurm dry_run=true format=json").json["command"]


@pytest.mark.parametrize(
    ("text", "minutes"),
    [("90", 90), ("2:30", 3), ("1:30:00", 90), ("2-12", 3600), ("1-0:30", 1470), ("1-00:00:01", 1441), ("0", math.inf)],
)
def test_a_time_is_read_as_sbatchs_manual_says(text, minutes):
    assert time_limit_seconds(text) == minutes * 60


def test_a_time_in_a_yaml_file_means_what_was_typed(tmp_path, monkeypatch):
    (tmp_path / "launcher").mkdir()
    (tmp_path / "launcher" / "slurm.yaml").write_text("time: 1:30:00\naccount: 0123\n")
    text = script(f"hw=cpu --config-dir {tmp_path}")
    assert "--time=1:30:00" in text
    assert "--account=0123" in text

    (tmp_path / "site.yaml").write_text("hw: mi300x\nlauncher:\n  time: 2:30:00\n  setup:\n    - module load rocm\n")
    monkeypatch.setenv("PRIMUS_SITE", str(tmp_path / "site.yaml"))
    text = script("nodes=4")
    for expected in ("--time=2:30:00", "\nmodule load rocm\n", "--nodes=4", "--gpus-per-node=8", "--exclusive"):
        assert expected in text


def test_any_sbatch_or_srun_option_can_be_set():
    text = script(
        "hw=mi300x launcher.exclude=node[01-04],x +launcher.sbatch.gres=gpu:mi300:8 +launcher.sbatch.exclusive=false "
        "+launcher.srun.cpu_bind=none launcher.cpus_per_task=12"
    )
    for expected in ("--exclude='node[01-04],x'", "--gres=gpu:mi300:8", " --cpu-bind=none", " --cpus-per-task=12 "):
        assert expected in text
    assert "--gpus-per-node" not in text
    assert "--exclusive" not in text


def test_a_sweep_is_one_array_for_each_size():
    shown = succeed("-m hw=cpu launcher=slurm nodes=1,2 seed=1,2,3 dry_run=true format=json").json
    scripts = list(dict.fromkeys(point["command"] for point in shown))
    assert len(scripts) == 2
    assert all("--array=0-2%3" in text for text in scripts)
    assert "--nodes=2" in scripts[1]


@pytest.mark.parametrize(
    ("line", "memory"),
    [
        ("hw=mi300x", ["--mem=0"]),
        ("hw=cpu +launcher.sbatch.exclusive=true", ["--mem=0"]),
        ("hw=mi300x launcher.mem=1T", ["--mem=1T"]),
        ("hw=mi300x +launcher.sbatch.mem_per_gpu=200G", ["--mem-per-gpu=200G"]),
        ("hw=mi300x +launcher.sbatch.mem=false", []),
        ("hw=mi300x +launcher.sbatch.exclusive=user", []),
        ("hw=mi300x gpus_per_node=4", []),
    ],
)
def test_a_job_with_a_node_to_itself_asks_for_all_of_its_memory(line, memory):
    assert [word for word in script(line).split() if word.startswith("--mem")] == memory
