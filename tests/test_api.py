"""Primus from Python."""

import json
import os
import re
import subprocess
import sys

import pytest

from primus import api
from tests.support.command import ROOT, metrics, result, succeed, wait_until
from tests.support.configs import TOY

RUN = ["hw=cpu", *TOY.split()]


def test_a_plan_has_the_command_lines_figures():
    line = "model=llama3_70b hw=mi355x precision=fp8"
    plan, shown = api.plan(line.split()), succeed(f"{line} task=plan format=json").json
    assert plan.parameters == 70_553_706_496  # Meta's count
    assert (plan.memory_gib, plan.fits) == (shown["memory_gib"]["total"], True)
    assert plan.config.parallelism.dp_shard == 8
    assert api.plan([*line.split(), "gpus_per_node=1"]).fits is False


@pytest.mark.parametrize(
    ("call", "argument", "expected"),
    [
        (api.plan, ["model=llama3_8b", "hw=mi300x", "gpus_per_node=7", "parallelism.tp=7"], "does not divide"),
        (api.plan, "model=llama3_8b", "as a list"),
        (api.launch, [*RUN, "dry_run=true"], "start none"),
        (api.launch, [*RUN, "data=text", "data.path=absent.txt"], "absent.txt"),
        (api.sweep, [*RUN, "seed=1,2", "task=plan"], "api.plan for each"),
        (api.open_run, ".", "not a run's folder"),
    ],
)
def test_what_cannot_work_raises_a_refusal_and_writes_nothing(call, argument, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(api.Refusal, match=expected):
        call(argument)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_run_is_launched_followed_and_cancelled_in_silence(tmp_path, capfd):
    run = api.launch([*RUN, "train.steps=100000", f"run.dir={tmp_path}"])
    with pytest.raises(TimeoutError):
        run.wait(0.01)
    wait_until(run.metrics)
    assert run.result().status == "running"
    assert run.cancel().wait().result().status == "stopped"
    assert run.metrics() == metrics(tmp_path)
    assert api.open_run(tmp_path).result().final_loss == result(tmp_path)["final_loss"]
    assert (api.open_run(tmp_path), run.config.backend.name) == (run, "toy")
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
def test_no_python_runs_in_a_fork_of_the_caller(tmp_path):
    """Python code in a fork would free objects that other threads hold, which deadlocks with libraries like PyAV."""
    forks = []
    os.register_at_fork(before=lambda: forks.append(True))
    assert api.launch([*RUN, f"run.dir={tmp_path}"]).wait().result().status == "completed"
    assert not forks


@pytest.mark.slow
def test_a_sweep_gives_a_run_for_each_point(tmp_path):
    runs = api.sweep([*RUN, "parallelism.tp=3,1", f"run.dir={tmp_path}"])
    assert [run.wait().result().status for run in runs] == ["skipped", "completed"]
    assert [run.path for run in runs] == [tmp_path / "0", tmp_path / "1"]
    assert len(runs[1].metrics()) == 5


@pytest.mark.slow
@pytest.mark.thorough
def test_the_manuals_code_runs_as_in_a_notebook_and_never_imports_torch(tmp_path):
    """A notebook's cells run within an event loop, and some of them off the main thread."""
    cells = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/guides/python.md").read_text(), re.DOTALL | re.MULTILINE)
    code = (
        "import asyncio, json, sys\n"
        "scope = {}\n"
        "for cell in json.load(sys.stdin): asyncio.run(asyncio.to_thread(exec, cell, scope))\n"
        "assert 'torch' not in sys.modules\n"
    )
    options = {"input": json.dumps(cells), "cwd": tmp_path, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-c", code], **options)
    assert done.returncode == 0, done.stderr
    assert "completed" in done.stdout
    assert (tmp_path / "my-model" / "model.safetensors").is_file()
