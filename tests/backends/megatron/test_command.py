"""The backend from the command line, with real processes."""

import contextlib
import csv
import shutil
import signal

import psutil
import pytest

from primus.backends.megatron.transformer_engine import is_installed
from tests.support.command import losses, metrics, processes_of, result, start, succeed, wait_until
from tests.support.configs import SMALL

pytestmark = pytest.mark.slow
STEPS = 13


def numbers(folder):
    return [[line[name] for name in ("step", "loss", "grad_norm", "lr")] for line in metrics(folder)]


@pytest.mark.parametrize("layout", [pytest.param("fsdp", marks=pytest.mark.thorough), "ddp"])
def test_a_killed_run_resumes_bit_identically(layout, tmp_path):
    """The steps after the last checkpoint are taken twice: before the kill, and after it."""
    folder = tmp_path / "run"
    launcher = start(
        f"backend=megatron hw=cpu gpus_per_node=2 parallelism={layout} {SMALL} train.steps=100000 run.dir={folder} "
        "optimizer.warmup_steps=2 optimizer.min_lr_factor=1.0 checkpoint.every=8 checkpoint.keep=1000"
    )
    try:
        saved = folder / "checkpoints/step-8"
        wait_until(lambda: (saved.exists() and len(metrics(folder)) >= STEPS) or launcher.poll() is not None)
    finally:
        children = psutil.Process(launcher.pid).children(recursive=True) if launcher.poll() is None else []
        for process in (launcher, *children):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        log = launcher.communicate()[0]
    assert launcher.returncode == -signal.SIGKILL, log
    wait_until(lambda: not processes_of(folder))
    attempt, unbroken = metrics(folder)[0]["attempt"], numbers(folder)[:STEPS]
    for later in set((folder / "checkpoints").glob("step-*")) - {saved}:  # if the kill came late
        shutil.rmtree(later)

    succeed(f"resume {folder} train.steps={STEPS}")
    assert [line["attempt"] == attempt for line in metrics(folder)] == [True] * 8 + [False] * (STEPS - 8)
    assert numbers(folder) == unbroken
    assert result(folder)["status"] == "completed"


@pytest.mark.thorough
def test_a_sweep_prints_the_two_backends_side_by_side_under_the_variables_of_amds_image(tmp_path, monkeypatch):
    monkeypatch.setenv("NVTE_FLASH_ATTN", "0")
    monkeypatch.setenv("NVTE_FUSED_ATTN", "1")
    done = succeed(f"-m backend=torchtitan,megatron hw=cpu {SMALL} run.dir={tmp_path}")
    rows = list(csv.DictReader((tmp_path / "summary.csv").open()))
    assert [(row["backend"], row["status"]) for row in rows] == [("torchtitan", "completed"), ("megatron", "completed")]
    table = [line for line in done.text.splitlines() if "completed" in line][-2:]
    assert "torchtitan" in table[0] and "megatron" in table[1]
    assert "megatron-core" in result(tmp_path / "1")["versions"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "model", ["llama3_tiny", pytest.param("qwen3_tiny", marks=pytest.mark.exhaustive), "deepseek_v3_tiny"]
)
@pytest.mark.one_card(name="mi355x")
def test_a_gpu_computes_what_the_cpu_does_from_the_same_weights(model, tmp_path):
    line = f"backend=megatron model={model} gpus_per_node=1 train.steps=5 model.n_layers=2 train.local_batch_size=2"
    succeed(f"{line} hw=cpu checkpoint.every=5 run.dir={tmp_path / 'first'}")
    line += f" checkpoint.init_from={tmp_path / 'first'}"
    succeed(f"{line} hw=cpu run.dir={tmp_path / 'cpu'}")
    tolerances = {"precision=bf16": 2**-7, "+backend.overrides.transformer_impl=local": 2**-7}
    tolerances |= {"precision=fp8": 2**-4} if is_installed() else {}
    for index, (setting, tolerance) in enumerate(tolerances.items()):
        succeed(f"{line} {setting} run.dir={tmp_path / str(index)}")
        assert losses(tmp_path / str(index)) == pytest.approx(losses(tmp_path / "cpu"), rel=tolerance), setting
    assert bool(result(tmp_path / "0")["engine"]["transformer_engine"]) == is_installed()
