"""What a real-size block executes, counted without a GPU, against arithmetic and against stock."""

import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from benchmarks import trace

pytestmark = [pytest.mark.slow, pytest.mark.thorough]
GEMMS = "train.activation_checkpoint=gemms"
TOKENS, DIM, FFN, KEYS = 8192, 4096, 14336, 1024


@pytest.fixture(scope="module")
def count():
    processes = {side: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for side in ("Primus", "stock")}

    @functools.cache
    def counted(model, overrides="", side="Primus"):
        return processes[side].submit(trace.count_step, side, f"{trace.MODELS[model]} {overrides}").result()

    yield counted
    for process in processes.values():
        process.shutdown()


def test_the_gemms_rung_keeps_their_outputs_and_repeats_none_even_in_fp8(count):
    block = count("llama-8b", f"precision=fp8 {GEMMS}")["block"]
    assert block["gemm_flops"] == 6 * TOKENS * DIM * (2 * DIM + 2 * KEYS + 3 * FFN)
    assert block["attention_flops"] == 7 * TOKENS * TOKENS * DIM
    assert block["kept_bytes"] == pytest.approx(2 * TOKENS * (4 * DIM + 2 * KEYS + 2 * FFN), rel=0.01)


def test_the_loss_reads_and_writes_its_logits_once(count):
    loss = count("llama-8b", f"precision=fp8 {GEMMS}")["loss"]
    assert loss["other_bytes"] == pytest.approx(2 * 2 * TOKENS * 128256, rel=0.1)


def test_wans_checkpoint_is_compiled_with_its_adapters_and_ulysses(count):
    """A graph break within it would leave the block eager, at some hundred kernels more."""
    line = "lora.rank=16 parallelism.cp=2"
    plain, checkpointed = (count("wan-1.3b", each)["block"] for each in (line, f"{line} {GEMMS}"))
    assert checkpointed["attention_flops"] == plain["attention_flops"]
    assert checkpointed["gemm_flops"] < 1.02 * plain["gemm_flops"]
    assert checkpointed["kept_bytes"] < 0.7 * plain["kept_bytes"]
    assert checkpointed["launches"] < 1.3 * plain["launches"]


def test_a_layer_of_experts_moves_fewer_bytes_than_stocks_and_waits_only_under_ep(count):
    ours, stock = (count("deepseek-16b", side=side)["block"] for side in ("Primus", "stock"))
    assert ours["other_bytes"] <= 0.6 * stock["other_bytes"]
    assert (ours["host_waits"], count("deepseek-16b-no-ep")["block"]["host_waits"]) == (1, 0)


@pytest.mark.parametrize(
    ("model", "line"), [("wan-1.3b", "lora.rank=16 parallelism.cp=2"), ("llama-8b", "precision=fp8")]
)
def test_a_lighter_layer_does_not_run_the_graph_that_was_compiled_for_the_layer_before(count, model, line):
    mixed = f"{line} model.n_layers=2 train.activation_checkpoint=projections train.lighter_layers=1"
    assert count(model, mixed)["block"]["gemm_flops"] == count(model, f"{line} {GEMMS}")["block"]["gemm_flops"]
