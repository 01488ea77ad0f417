"""`mad run` to its end, and what it leaves in perf.csv."""

import csv
import json
import os
import statistics
from pathlib import Path

import pytest

from tests.support.command import metrics, primus, processes_of, result, sabotage, succeed
from tests.support.configs import SMALL
from tests.support.containers import files_holding

pytestmark = pytest.mark.slow
LLAMA = "primus_train/torchtitan_MI300X_llama3.1_8B-BF16-pretrain"
TINY = f"model=llama3_tiny hw=cpu precision=fp32 {SMALL}"
MADENGINES_HEADER = (
    "model,n_gpus,nnodes,gpus_per_node,training_precision,pipeline,args,tags,docker_file,base_docker,docker_sha,"
    "docker_image,git_commit,machine_name,deployment_type,launcher,gpu_architecture,performance,metric,"
    "relative_change,status,build_duration,test_duration,dataname,data_provider_type,data_size,"
    "data_download_duration,build_number,additional_docker_run_options"
)


def perf(name="perf.csv"):
    return list(csv.DictReader(Path(name).read_text().splitlines()))


def test_it_builds_runs_and_records_the_median_after_warm_up(engine, on_mi300x, tmp_path):
    (tmp_path / "hook").mkdir()
    seen = "os.environ['HF_TOKEN'][::-1], os.environ['MAD_SYSTEM_GPU_ARCHITECTURE'], os.environ['MINE']"
    check = sabotage(tmp_path / "hook", rank=0, step=1, code=f"print('the rank has', {seen})")
    context = {"docker_env_vars": {"MAD_SECRET_HFTOKEN": "s3cret-t0ken", "MINE": "a, b"}}
    context["docker_mounts"] = {str(tmp_path / "hook"): "hook"}
    overrides = f"{TINY} {check} train.steps=8 hw.bf16_tflops=2 run.dir=run"
    done = succeed(f"mad run --tags {LLAMA} --live-output --additional-context '{json.dumps(context)}' {overrides}")
    assert "the rank has nek0t-terc3s gfx942 a, b" in done.stdout
    assert "s3cret-t0ken" not in done.text + os.environ.get("HF_TOKEN", "")
    assert not files_holding("s3cret-t0ken", tmp_path, engine.state)

    assert Path("perf.csv").read_text().splitlines()[0] == MADENGINES_HEADER
    median = statistics.median(line["tokens_per_second_per_device"] for line in metrics("run")[3:])
    tflops = median * result("run")["flops_per_token"] / 1e12
    expected = {"tokens_per_second": median, "tflops": tflops, "model_flops_utilization": 100 * tflops / 2}
    assert {row["metric"]: float(row["performance"]) for row in perf()} == pytest.approx(expected)
    (image,) = json.loads(Path("build_manifest.json").read_text())["built_images"]
    for row in perf():
        assert (row["model"], row["status"], row["n_gpus"], row["gpu_architecture"]) == (LLAMA, "SUCCESS", "1", "cpu")
        assert (row["docker_image"], row["base_docker"]) == (image, "docker.io/rocm/primus:v26.9")
        assert row["args"].startswith("model=llama3_tiny hw=cpu precision=fp32 backend=torchtitan ")
        assert image in engine.calls("run")[0]


def test_failures_and_other_gpus_recipes_get_rows_and_the_image_is_built_once(engine, on_mi300x, monkeypatch):
    monkeypatch.setenv("BUILD_NUMBER", "=1+1")
    line = "mad run --tags torchtitan+llama3.1_8B-FP8-pretrain gpus_per_node=1 plan.enforce=false container.python=no"
    assert [primus(line).status, primus(line).status] == [3, 3]
    statuses = [(row["gpu_architecture"], row["status"], row["performance"]) for row in perf()]
    assert statuses == [("gfx942", "FAILURE", ""), ("gfx942", "SKIPPED", ""), ("gfx950", "SKIPPED", "")] * 2
    assert len(engine.calls("build")) == 1
    assert perf()[0]["build_number"] == "'=1+1"


def test_a_failed_build_exits_2_and_is_appended_under_an_older_header(engine, on_mi300x):
    engine.break_verb("build", "no space left on device")
    Path("old.csv").write_text("model, status, performance, metric, extra\nolder,SUCCESS,1,x,y")
    done = primus(f"mad run --tags {LLAMA} --output old.csv")
    assert (done.status, primus(f"mad build --tags {LLAMA}").status) == (2, 2)
    assert "no space left on device" in done.stderr
    assert Path("old.csv").read_text().splitlines()[1:] == ["older,SUCCESS,1,x,y", f"{LLAMA},FAILURE,,,"]
    assert not Path("build_manifest.json").exists()

    Path("other.csv").write_text("a,b\n")
    assert primus(f"mad run --tags {LLAMA} --output other.csv").status == 4


def test_a_run_past_its_timeout_is_ended_and_is_a_failure(engine, tmp_path):
    assert primus(f"mad run --tags {LLAMA} --timeout 1 {TINY} train.steps=100000 run.dir=run").status == 3
    assert result("run")["reason"] == "it ran past --timeout 1"
    assert [row["status"] for row in perf()] == ["FAILURE"]
    assert (engine.containers, processes_of(tmp_path / "run")) == ([], [])


@pytest.mark.thorough
def test_a_rehearsal_needs_no_gpu_or_engine_and_is_labelled(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    done = succeed(f"mad run --tags {LLAMA} container=none rehearse=true gpus_per_node=1")
    assert "trained, saved and resumed" in done.stdout
    assert {(row["status"], row["gpu_architecture"], row["docker_image"]) for row in perf()} == {("SUCCESS", "cpu", "")}
    assert all("rehearsal" in row["tags"].split(",") for row in perf())
