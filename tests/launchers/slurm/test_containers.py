"""Containers on a real two-node Slurm, with a stand-in engine that keeps each node's images apart."""

import csv
import json
from pathlib import Path

import pytest

from tests.support.command import losses, metrics, primus, result, succeed, wait_until
from tests.support.configs import SMALL
from tests.support.containers import StandIn, files_holding, require_clients, values

pytestmark = [pytest.mark.slow, pytest.mark.slurm, pytest.mark.usefixtures("cluster"), pytest.mark.timeout(420)]
MAD_RUN = f"mad run --tags torchtitan_MI355X_llama3.1_8B-BF16-pretrain model=llama3_tiny hw=cpu precision=fp32 {SMALL}"


@pytest.fixture
def engine(tmp_path, tmp_path_factory, monkeypatch):
    require_clients("docker")
    monkeypatch.chdir(tmp_path)
    return StandIn(tmp_path_factory, monkeypatch)


def perf():
    return list(csv.DictReader(Path("perf.csv").read_text().splitlines()))


@pytest.mark.thorough
def test_mad_run_brings_the_image_to_two_nodes_and_trains_there(engine, cluster, tmp_path):
    slurm = {"partition": "gpu", "nodes": 2, "gpus_per_node": 1, "time": "00:10:00", "nodelist": "n[1-2]"}
    context = json.dumps({"slurm": slurm, "docker_env_vars": {"MAD_SECRET_HFTOKEN": "s3cret-t0ken"}})
    succeed(f"{MAD_RUN} run.dir=run --additional-context '{context}'")
    assert [line["step"] for line in metrics("run")] == [1, 2, 3, 4, 5]
    row = perf()[0]
    assert [row[name] for name in ("status", "nnodes", "n_gpus", "deployment_type")] == ["SUCCESS", "2", "2", "slurm"]
    assert row["machine_name"] == "n1,n2"
    assert [len(engine.calls(verb)) for verb in ("build", "save", "load", "run")] == [1, 1, 2, 2]
    assert all("HF_TOKEN" in values(call, "--env") for call in engine.calls("run"))  # named only if the node has it
    assert not files_holding("s3cret-t0ken", tmp_path, engine.state)
    wait_until(lambda: not cluster.ask("squeue", "-h"), pause=0.2)  # a run is completed before its ranks exit
    assert engine.containers == []


@pytest.mark.thorough
def test_a_named_model_trains_in_containers_on_two_nodes_as_it_does_here(engine, tmp_path):
    from tests.support.tiny_models import write_model

    require_clients("apptainer")
    line = f"hw=cpu model={write_model(tmp_path / 'qwen', 'qwen2')} train.seq_len=32 train.steps=3"
    (tmp_path / "primus.sif").touch()
    there = f"launcher=slurm launcher.wait=true nodes=2 container=apptainer container.image={tmp_path / 'primus.sif'}"
    succeed(f"{line} {there} run.dir=there")
    succeed(f"{line} gpus_per_node=2 run.dir=here")
    assert losses("there") == pytest.approx(losses("here"), rel=1e-6)


@pytest.mark.thorough
def test_a_timeout_takes_the_job_and_its_container_away(engine, cluster):
    assert primus(f"{MAD_RUN} train.steps=100000 checkpoint.every=0 launcher=slurm run.dir=run --timeout 2").status == 3
    assert (result("run")["reason"], perf()[0]["status"]) == ("it ran past --timeout 2", "FAILURE")
    assert cluster.ask("squeue", "-ht", "running,pending") == ""
    assert len(engine.calls("run")) == 1
    assert engine.containers == []


@pytest.mark.thorough
def test_a_node_whose_daemon_is_stopped_fails_the_job_and_is_named(engine):
    engine.break_verb("info", "Cannot connect to the Docker daemon")
    done = primus("hw=cpu container=docker launcher=slurm launcher.nodelist=n2 launcher.wait=true run.dir=run")
    assert done.status == 1
    assert result("run")["reason"].startswith("rank 0 on n2: Docker's daemon does not answer")
