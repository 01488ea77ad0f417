"""What the shell's SBATCH_* variables do to a job, as seen by a stand-in sbatch."""

import os
import re
from pathlib import Path

import pytest

from tests.support.command import primus, succeed

SBATCH = """env | grep -E '^(SBATCH|SLURM)_' > variables; cp "$1" script; echo "$1" > path
if grep -q account=closed script; then echo 'sbatch: error: Invalid account' >&2; exit 1; fi
echo Submitted batch job 7"""
SQUEUE = """echo "$SLURM_CLUSTERS" > asked; [ -e gone ] && exit
for job in 7 7_0 7_1; do echo "$job|PENDING|None|$(cat path)"; done"""


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """`shell(ACCOUNT="x")` exports SBATCH_ACCOUNT."""
    for name, script in {"sbatch": SBATCH, "squeue": SQUEUE}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("SBATCH_", "SLURM_"))]:
        monkeypatch.delenv(name)
    return lambda **variables: [monkeypatch.setenv(f"SBATCH_{name}", value) for name, value in variables.items()]


def options_of(script):
    return dict(re.findall(r"^#SBATCH --([\w-]+)=?(.*)$", script, re.MULTILINE))


def submitted(line):
    """Returns the submitted script's options, and the variables, which sbatch lets override them."""
    succeed(line)
    variables = dict(each.split("=", 1) for each in Path("variables").read_text().splitlines())
    return options_of(Path("script").read_text()), variables


@pytest.mark.parametrize("how", ["", "-m seed=1,2"])
def test_the_shells_variables_reach_sbatch_and_a_dry_run_shows_them(how, shell):
    shell(ACCOUNT="physics", PARTITION="long", QOS="high", TIMELIMIT="4", WCKEY="lab", CLUSTERS="north", RESERVATION="")
    options, variables = submitted(f"{how} hw=cpu launcher=slurm run.dir=run")
    expected = {"account": "physics", "partition": "long", "qos": "high", "time": "4", "clusters": "north"}
    assert options.items() >= expected.items() and "reservation" not in options
    assert options["signal"] == "USR2@120"  # half of the four minutes
    assert variables == {"SBATCH_WCKEY": "lab"}
    assert Path("asked").read_text() == "north\n"
    assert options_of(succeed(f"{how} hw=cpu launcher=slurm dry_run=true").text).items() >= expected.items()


def test_a_resume_goes_by_the_shell_that_it_is_given_in(shell):
    shell(ACCOUNT="physics")
    succeed("hw=cpu launcher=slurm run.dir=run")
    Path("gone").touch()
    shell(ACCOUNT="chemistry")
    assert "Submitted as job 7" in primus("resume run").text
    assert options_of(Path("script").read_text())["account"] == "chemistry"


def test_primus_keys_beat_the_shells_variables(shell):
    shell(ACCOUNT="physics", TIMELIMIT="4", WCKEY="lab", MEM_PER_CPU="2G", EXCLUSIVE="", CPUS_PER_GPU="3")
    keys = "launcher.account=own launcher.time=60 launcher.mem=9G launcher.cpus_per_task=2"
    keys += " +launcher.sbatch.wckey=own +launcher.sbatch.exclusive=false"
    options, variables = submitted(f"hw=mi300x launcher=slurm {keys} run.dir=run")
    assert options.items() >= {"account": "own", "time": "60", "mem": "9G", "wckey": "own"}.items()
    assert not options.keys() & {"mem-per-cpu", "exclusive", "cpus-per-gpu"} and variables == {}


def test_no_variable_changes_the_planned_shape_or_how_the_job_is_followed(shell, monkeypatch):
    line = "hw=mi300x nodes=2 launcher=slurm run.dir=run"
    planned = options_of(succeed(f"{line} dry_run=true").text)
    shell(GPUS="1", GPUS_PER_NODE="1", GPUS_PER_TASK="1", GRES="gpu:mi300:1,scratch:100", GPU_BIND="closest")
    shell(ARRAY_INX="0-9", DISTRIBUTION="cyclic", EXCLUSIVE="user", EXPORT="NONE", OUTPUT="log", WAIT="1")
    shell(SIGNAL="USR1@5", NO_REQUEUE="1", JOB_NAME="other")
    monkeypatch.setenv("SLURM_NTASKS", "1")
    options, variables = submitted(line)
    assert options == planned | {"gres": "scratch:100"} and variables == {}
    assert (options["nodes"], options["gpus-per-node"], options["exclusive"]) == ("2", "8", "")


def test_the_shells_memory_replaces_the_default_of_all_of_it(shell):
    shell(MEM_PER_GPU="100G")
    options = options_of(succeed("hw=mi300x launcher=slurm dry_run=true").text)
    assert options["mem-per-gpu"] == "100G" and "mem" not in options
    assert "mem-per-gpu" not in options_of(succeed("hw=cpu launcher=slurm dry_run=true").text)


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"TIMELIMIT": "soon"}, "SBATCH_TIMELIMIT=soon is not one of Slurm's times"),
        ({"ACCOUNT": "a\nb"}, "SBATCH_ACCOUNT has a line break"),
        ({"ACCOUNT": "closed"}, "Invalid account. Check the launcher settings, and the shell's SBATCH_ACCOUNT."),
    ],
)
def test_a_refusal_names_the_variable(variables, words, shell):
    shell(**variables)
    assert words in primus("hw=cpu launcher=slurm run.dir=run").stderr
