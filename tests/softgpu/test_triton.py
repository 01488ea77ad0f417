"""Triton's kernels on the software GPU, Inductor's too, against what eager PyTorch computes on the CPU."""

import importlib

import pytest
import torch

from tests.support.softgpu.counts import take_counts
from tests.support.softgpu.machine import this_machine

pytestmark = [pytest.mark.gpu, pytest.mark.software_only, pytest.mark.slow]


@pytest.fixture
def kernels():
    return importlib.import_module("tests.softgpu.triton_kernels")


def assortment(x, indices, fp8):
    return (
        torch.nn.functional.layer_norm(x, x.shape[1:]),
        x.log_softmax(1).argmax(1),
        x.cumsum(1),
        torch.nn.functional.gelu(x.T).contiguous().bfloat16(),
        (x * 100).clamp(-200, 200).to(fp8).view(torch.uint8),
        x.new_zeros(7, x.shape[1]).index_add(0, indices, x),
        torch.stack([(indices - 3) // 2, (indices - 3) % 4, indices << 3]),
    )


def test_inductors_kernels_compute_what_the_cpus_operators_do():
    torch.manual_seed(0)
    fp8 = torch.float8_e4m3fnuz if this_machine().card.has_fnuz else torch.float8_e4m3fn
    x, indices = torch.randn(37, 1500), torch.randint(7, (37,))
    take_counts()
    got = torch.compile(assortment, fullgraph=True)(x.cuda(), indices.cuda(), fp8)
    assert sum(name.startswith("triton_") for name in take_counts().work) >= 3
    for ours, eager in zip(got, assortment(x, indices, fp8), strict=True):
        tolerance = {"rtol": 1e-4, "atol": 1e-4} if eager.dtype == torch.float32 else {}
        torch.testing.assert_close(ours.cpu(), eager, **tolerance)


def test_programs_may_return_early_loop_for_different_lengths_and_add_atomically(kernels):
    values, lengths = torch.randn(3, 40), [40, 0, 17]
    sums, total = torch.empty(3, device="cuda"), torch.zeros(1, device="cuda")
    kernels.ragged_sums[(5,)](values.cuda(), torch.tensor(lengths).cuda(), sums, total, 3, 40, 16)
    wanted = torch.stack([row[:length].sum() for row, length in zip(values, lengths, strict=True)])
    torch.testing.assert_close((sums.cpu(), total.cpu()[0]), (wanted, wanted.sum()))


def test_a_product_of_bf16_blocks_adds_up_in_float32(kernels):
    a, b, out = torch.randn(32, 32).bfloat16(), torch.randn(32, 32).bfloat16(), torch.empty(32, 32, device="cuda")
    kernels.product[(1,)](a.cuda(), b.cuda(), out, 32)
    torch.testing.assert_close(out.cpu(), a.float() @ b.float().T)


def test_a_false_hint_about_neighbouring_offsets_is_an_error(kernels):
    kernels.promises_runs_of_eight[(1,)](values := torch.empty(128, device="cuda"), 8)
    with pytest.raises(RuntimeError, match="promises"):
        kernels.promises_runs_of_eight[(1,)](values, 4)


def test_a_kernel_may_reach_neither_past_its_tensor_nor_into_the_cpus_memory(kernels):
    target = torch.empty(64, device="cuda")
    with pytest.raises(RuntimeError, match="illegal memory access"):
        kernels.copy[(1,)](torch.ones(48, device="cuda"), target, 64)
    with pytest.raises(ValueError, match="cannot be accessed from Triton"):
        kernels.copy[(1,)](torch.ones(64), target, 64)


def test_spilled_registers_are_read_from_the_cards_machine_code(kernels):
    take_counts()
    compiled = kernels.copy[(1,)](torch.ones(64, device="cuda"), torch.empty(64, device="cuda"), 64)
    kernels.holds_too_much[(1,)](torch.ones(2**17, device="cuda"), 2**17, num_warps=16)
    assert this_machine().card.arch in compiled.asm["amdgcn"]
    assert {name: spills > 0 for name, spills in take_counts().spills.items()} == {
        "copy": False,
        "holds_too_much": True,
    }
