"""Steps at real size on the hollow device, compiled, against arithmetic, the planner and the stock program."""

import functools

import numpy as np
import pytest

from benchmarks.hollow import Step, config_of, variables_for
from benchmarks.whole_steps import planned_bytes, recipe_commands
from primus.training.checkpointing_policies import layer_policies
from tests.softgpu.steps import check_step, mirrored_step
from tests.support.command import result, succeed
from tests.support.ranks import on_ranks
from tests.support.softgpu.counts import read_counts
from tests.support.softgpu.machine import Machine

pytestmark = [pytest.mark.softgpu, pytest.mark.slow]
IN_CI = {
    "backend=diffusion model=wan2.1_t2v_1.3b hw=mi355x precision=bf16",
    "backend=megatron model=llama3_70b hw=mi300x precision=bf16 +backend.overrides.transformer_impl=local",
    "backend=torchtitan model=deepseek_v3_16b hw=mi355x precision=bf16",
}
"""With the headline command, they cover both cards, dense blocks, experts, Megatron and Wan."""
TOKENS, DIM, FFN, KEYS, VOCAB = 8192, 4096, 14336, 1024, 128256
FEW_LAYERS = "hw=mi300x recipe=none train.local_batch_size=1 train.keep_gathered=false model.n_layers=3"


@functools.cache
def step_of(line, side="Primus"):
    preload = f"{config_of(line).backend.name}-gpu Inductor-gpu" if side == "Primus" else ""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables_for(line).items():
            patch.setenv(name, value)
        return Step.from_json(on_ranks(1, mirrored_step, {"step": [line, side]}, preload=preload)["step"])


def spilling(counts):
    return {name: registers for name, registers in counts.spills.items() if registers}


def test_the_headline_command_takes_its_tuned_path_within_its_plan(use_machine, tmp_path):
    """Two of the step's twelve passes are enough to reach its peak, and to show what each pass computes.

    It names Triton's kernels, since the software GPU's times would decide a race by chance.
    """
    line = "model=llama3_70b hw=mi355x precision=fp8 kernels.fused=triton"
    tuned = config_of(line).train
    line += f" train.local_batch_size={tuned.local_batch_size} train.grad_accum=2"
    line += f" train.activation_checkpoint={tuned.activation_checkpoint} train.lighter_layers={tuned.lighter_layers}"
    use_machine(Machine("mi355x", gpus=8, hollow=True, counts_file=str(tmp_path / "counts.jsonl")))
    planned = planned_bytes(line)
    succeed(f"{line} task=measure run.dir={tmp_path / 'run'}")
    final, counts = result(tmp_path / "run"), read_counts(tmp_path / "counts.jsonl")[-1]
    assert (final["trials"]["compiled"], final["engine"]["fp8_layers"]) == (True, 80 * 4)  # with fused projections
    assert planned == pytest.approx(counts.peak_bytes, rel=0.05)
    assert (len(counts.spills) > 20, spilling(counts)) == (True, {})
    check_step(counts)

    # Every weight of a block is in three GEMMs. The layers that are not on `gemms` repeat the MLP's first two.
    tokens, dim, ffn = 2 * 8192, 8192, 28672
    weights = dim * (2 * dim + 2 * KEYS + 3 * ffn)
    repeated = layer_policies(config_of(line)).count("projections") * 2 * dim * ffn
    assert counts.total("gemm fp8").flops == 2 * tokens * (80 * 3 * weights + repeated)
    assert counts.total("gemm bfloat16").flops == 6 * tokens * dim * VOCAB
    assert counts.total("attention").flops == 80 * (2 + 5) * tokens * 8192 * dim


@pytest.mark.parametrize(
    "line", [pytest.param(each, marks=[pytest.mark.exhaustive] * (each not in IN_CI)) for each in recipe_commands()]
)
def test_a_recipe_takes_a_step_within_5_percent_of_its_plan_and_spills_no_registers(line):
    line += " tune=false"
    counts = step_of(line).counts
    assert planned_bytes(line) == pytest.approx(counts.peak_bytes, rel=0.05)
    assert spilling(counts) == {}


def test_the_recipes_that_ci_runs_exist():
    assert set(recipe_commands()) > IN_CI


def test_compiled_fp8_layers_under_two_policies_each_keep_and_repeat_what_their_own_says():
    """Every second layer is on `gemms`, and must not run the graph that was compiled for the others."""
    line = f"model=llama3_8b precision=fp8 {FEW_LAYERS} model.n_layers=4 train.activation_checkpoint=projections"
    step = step_of(f"{line} train.lighter_layers=2")
    repeated = 2 * (2 * TOKENS * DIM * 2 * FFN)
    assert step.counts.total("gemm fp8").flops == 4 * 6 * TOKENS * DIM * (2 * DIM + 2 * KEYS + 3 * FFN) + repeated
    assert step.counts.total("attention").flops == 4 * 7 * TOKENS * TOKENS * DIM
    fp8_shards = DIM * (2 * DIM + 2 * KEYS + 3 * FFN) // 8  # a block's first gather makes them, and the step keeps them
    # The third figure also holds the output layer's weight, whose gather the last block starts.
    on_projections, on_gemms, _ = (each - fp8_shards for each in step.kept_bytes)
    assert on_gemms == pytest.approx(2 * TOKENS * (4 * DIM + 2 * KEYS + 2 * FFN), rel=0.01)
    assert on_projections == pytest.approx(2 * TOKENS * (4 * DIM + 2 * KEYS), rel=0.01)

    (loss,) = [work for name, work in step.counts.work.items() if "logsumexp" in name and work.bytes > TOKENS * VOCAB]
    assert loss.bytes == pytest.approx(2 * 2 * TOKENS * VOCAB, rel=0.1), "it reads and writes its logits once"


def test_wans_checkpoints_are_compiled_with_its_adapters_and_ulysses():
    """A graph break within one would leave its block eager, at some hundred kernels more."""
    line = f"model=wan2.1_t2v_1.3b {FEW_LAYERS} lora.rank=16 parallelism.cp=2"
    plain, mixed = (
        step_of(f"{line} {each}")
        for each in (
            "train.activation_checkpoint=none",
            "train.activation_checkpoint=projections train.lighter_layers=2",
        )
    )
    assert mixed.counts.total("attention").flops == plain.counts.total("attention").flops
    tokens, dim, ffn = 21 * 30 * 52 // 2, 1536, 8960
    repeated = mixed.counts.total("gemm").flops - plain.counts.total("gemm").flops
    # The gates are frozen, so nothing needs the output of the MLP's second GEMM. No policy keeps an adapter's.
    adapters = 3 * 2 * tokens * 16 * (6 * 2 * dim + dim + 2 * ffn)
    assert repeated == pytest.approx(2 * tokens * dim * ffn + adapters, rel=0.001), "only one layer repeats its MLP"
    assert mixed.kept_bytes[-1] < 0.7 * plain.kept_bytes[-1]
    assert mixed.counts.total().launches < 1.3 * plain.counts.total().launches


def test_a_block_of_experts_moves_fewer_bytes_than_stock_torchtitans():
    """A block's work is that by which three layers exceed two, without FSDP's copies and the optimizer."""

    def passes(layers, side):
        line = f"backend=torchtitan model=deepseek_v3_16b hw=mi355x precision=bf16 model.n_layers={layers} tune=false"
        counts = step_of(line, side).counts
        around = sum(counts.total(name).bytes for name in ("_chunk_cat", "split_with_sizes", "_foreach", "_fused_adam"))
        return np.array([counts.other_bytes - around, counts.total("attention").flops])

    ours, stock = (passes(3, side) - passes(2, side) for side in ("Primus", "stock"))
    moved, attention = ours / stock
    assert moved <= 0.6
    assert attention == 1
