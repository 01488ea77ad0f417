"""The routed experts of backend=transformers on software GPUs: their kernels, their waits, and steps at real size."""

import pytest

from benchmarks.hollow import config_of
from tests.softgpu.steps import USUAL_WAITS
from tests.softgpu.test_full_size import spilling, step_of
from tests.support.command import losses, result, succeed
from tests.support.families import write_family
from tests.support.softgpu.counts import read_counts
from tests.support.softgpu.machine import STAND_INS, Machine

pytestmark = [pytest.mark.softgpu, pytest.mark.slow]
TINY = "backend=transformers data=mock parallelism.ep=2 train.seq_len=32 train.local_batch_size=2 train.steps=3"
QWEN = (
    "model=qwen3_30b_a3b hw=mi355x tune=false train.local_batch_size=4 train.grad_accum=1 train.even_routing=true "
    "train.activation_checkpoint=none train.keep_gathered=true"
)
TWO_LAYERS_ON_TORCHTITAN = 49.64 * 2**30
"""The `other_bytes` of `QWEN` with two layers. A third of them are the embedding's and the loss's."""


def further(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("family", "line", "kernel", "waits_in_a_layer"),
    [
        ("gpt_oss", "precision=fp8 train.compile=false", "turbo_fp8", 1),
        further("gpt_oss", "kernels.grouped_mm=turbo train.activation_checkpoint=none", "turbo", 1),
        further("gpt_oss", "kernels.grouped_mm=torch train.compile=false", "torch", 1 + 2 * 3),
        further("qwen3_moe", "kernels.dispatch=deepep train.compile=false", "turbo", 0),
    ],
)
def test_a_job_trains_with_the_experts_kernels_and_waits_only_where_they_must(
    use_machine, monkeypatch, tmp_path, family, line, kernel, waits_in_a_layer
):
    """The all-to-all waits for its sizes. ROCm's `_grouped_mm` reads its offsets, in three GEMMs for each matrix.

    New memory holds NaNs, so a bias's gradient would show a row that no GEMM wrote.
    """
    model = write_family(tmp_path / "model", family)
    monkeypatch.syspath_prepend(STAND_INS)
    use_machine(Machine("mi355x", gpus=2, libraries=True, counts_file=str(tmp_path / "counts.jsonl")))
    succeed(f"model={model} {TINY} tune=false optimizer.lr=1e-3 {line} run.dir={tmp_path}/run")
    final = result(tmp_path / "run")
    assert (final["kernels"]["grouped_mm"]["chosen"], final["engine"]["self_check"]["passed"]) == (kernel, True)
    assert losses(tmp_path / "run")[-1] < losses(tmp_path / "run")[0]
    counts = read_counts(tmp_path / "counts.jsonl")[-1]
    assert counts.host_waits <= USUAL_WAITS + 1 + 2 * waits_in_a_layer
    assert "deepep" in line or not counts.cpu_collectives  # DeepEP's stand-in exchanges Python objects


def test_two_layers_of_qwen3_move_at_most_a_tenth_more_bytes_than_torchtitans():
    counts = step_of(f"{QWEN} backend=transformers model.n_layers=2").counts
    assert counts.other_bytes <= 1.1 * TWO_LAYERS_ON_TORCHTITAN
    assert spilling(counts) == {}


@pytest.mark.exhaustive
def test_qwen3_30b_moves_at_most_15_percent_more_bytes_than_on_torchtitan_and_computes_the_same():
    ours, theirs = (step_of(f"{QWEN} backend={each}").counts for each in ("transformers", "torchtitan"))
    assert ours.other_bytes <= 1.15 * theirs.other_bytes
    assert ours.total("collective").bytes == pytest.approx(theirs.total("collective").bytes, rel=0.01)
    assert ours.total("gemm").flops == pytest.approx(theirs.total("gemm").flops, rel=0.001)


@pytest.mark.parametrize("line", ["model.n_layers=2 train.compile=false", further("")])
def test_gpt_oss_120b_takes_a_step_on_four_nodes_with_its_experts_spread(line):
    """The hollow card refuses an allocation past its memory."""
    line = f"model=gpt_oss_120b hw=mi355x nodes=4 {line}"
    config, counts = config_of(line), step_of(line).counts
    tokens = config.train.local_batch_size * config.train.seq_len * config.train.grad_accum
    sent_once = tokens * 4 * 2880 * 2  # four rows of BF16 for each token
    assert config.parallelism.ep == 8
    assert counts.total("collective alltoall").bytes >= 4 * config.model.n_layers * sent_once
