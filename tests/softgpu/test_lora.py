"""A step of Llama 70B's LoRA on FP8 weights, at full size on the hollow device."""

import pytest

from benchmarks.whole_steps import planned_bytes
from tests.softgpu.steps import check_step
from tests.softgpu.test_full_size import spilling, step_of

pytestmark = [pytest.mark.softgpu, pytest.mark.slow, pytest.mark.exhaustive]
LINE = "model=llama3_70b hw=mi355x precision=fp8 lora.rank=16 train.local_batch_size=1 train.grad_accum=1"
TOKENS, LINEAR_WEIGHTS, ADAPTERS = 8192, 68_451_041_280, 207_093_760


@pytest.mark.parametrize("backend", ["torchtitan", "transformers"])
def test_it_computes_in_fp8_gathers_only_its_adapters_and_moves_little_else(backend):
    counts = step_of(line := f"{LINE} backend={backend}").counts
    assert counts.total("gemm fp8").flops == pytest.approx(4 * TOKENS * LINEAR_WEIGHTS, rel=1e-3)
    assert counts.total("gemm fp8").flops > 0.95 * counts.total("gemm").flops
    assert counts.total("collective allgather").bytes == 2 * ADAPTERS
    assert counts.other_bytes < 1000 * 2**30 and counts.total().launches < 10_000
    assert planned_bytes(line) == pytest.approx(counts.peak_bytes, rel=0.05)
    assert spilling(counts) == {}
    check_step(counts)
