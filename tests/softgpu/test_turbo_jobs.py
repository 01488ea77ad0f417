"""DeepEP and MXFP4 on software GPUs, with a stand-in for Primus-Turbo: whole jobs, and steps at real size."""

import pytest

from benchmarks.whole_steps import planned_bytes
from tests.softgpu.steps import USUAL_WAITS, check_step
from tests.softgpu.test_full_size import step_of
from tests.support.command import losses, result, succeed
from tests.support.softgpu.counts import read_counts
from tests.support.softgpu.machine import STAND_INS, Machine

pytestmark = [pytest.mark.softgpu, pytest.mark.slow]
TINY = (
    "model=deepseek_v3_tiny model.n_layers=2 model.moe.n_dense_layers=0 model.moe.aux_loss=0.01 parallelism.ep=2 "
    "train.seq_len=32 train.local_batch_size=2 train.steps=3 tune=false kernels.attention=sdpa"
)
REAL_SIZE = "hw=mi355x tune=false model.n_layers=3 train.local_batch_size=4"
DEEPEP = "model=deepseek_v3_16b kernels.dispatch=deepep"


def further(line):
    return pytest.param(line, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    "line",
    [
        "train.compile=false",
        further("train.activation_checkpoint=projections"),
        further("precision=fp8 train.compile=false"),
    ],
)
def test_a_job_with_deepep_passes_its_check_and_waits_in_no_block(use_machine, monkeypatch, tmp_path, line):
    monkeypatch.syspath_prepend(STAND_INS)
    use_machine(Machine("mi355x", gpus=2, libraries=True, counts_file=str(tmp_path / "counts.jsonl")))
    succeed(f"{TINY} {line} kernels.dispatch=deepep run.dir={tmp_path}/run")
    assert result(tmp_path / "run")["kernels"]["dispatch"]["trials"]["deepep"]["problem"] is None
    assert losses(tmp_path / "run")[-1] < losses(tmp_path / "run")[0]
    counts = read_counts(tmp_path / "counts.jsonl")[-1]
    assert counts.host_waits == USUAL_WAITS
    assert counts.total("collective deepep").launches


@pytest.mark.parametrize(
    "line",
    [
        f"{DEEPEP} train.compile=false train.activation_checkpoint=projections",
        further(f"{DEEPEP} train.activation_checkpoint=none"),
        further(
            f"{DEEPEP} train.compile=false train.activation_checkpoint=full precision=fp8 kernels.grouped_mm=turbo_fp8"
        ),
        further("model=llama3_8b precision=mxfp4 train.activation_checkpoint=none model.n_layers=12"),
        further("model=llama3_8b precision=mxfp4 train.activation_checkpoint=full"),
    ],
)
def test_a_real_size_step_waits_in_no_block_and_is_within_5_percent_of_its_plan(line):
    counts = step_of(f"{REAL_SIZE} {line}").counts
    check_step(counts, waits=1)
    assert planned_bytes(f"{REAL_SIZE} {line}") == pytest.approx(counts.peak_bytes, rel=0.05)
