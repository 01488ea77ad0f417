"""The software GPU's own rules, against what ROCm's source says, and its arithmetic, against the CPU's."""

import pytest
import torch
from torch.nn.attention import SDPBackend
from torch.nn.functional import rms_norm, scaled_dot_product_attention

from primus.kernels.comparison import TOLERANCES, forward_and_backward
from tests.support.compiling import worst_error
from tests.support.ranks import on_ranks
from tests.support.softgpu.counts import take_counts
from tests.support.softgpu.machine import this_machine

pytestmark = [pytest.mark.gpu, pytest.mark.software_only]
FLASH, EFFICIENT, MATH = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH
BF16 = torch.bfloat16


def heads(dtype=BF16, kv_heads=4, sizes=(64, 64), keys=32):
    """Returns attention's inputs, token-major, as a model's projections leave them."""
    torch.manual_seed(0)
    shapes = [(32, 4, sizes[0]), *((keys, kv_heads, size) for size in sizes)]
    return [torch.randn(2, *shape, dtype=dtype, device="cuda").transpose(1, 2) for shape in shapes]


@pytest.mark.parametrize(
    ("shape", "options", "kernel"),
    [
        ({}, {"is_causal": True}, FLASH),
        ({"kv_heads": 2}, {"enable_gqa": True}, FLASH),
        ({"sizes": (512, 512)}, {}, FLASH),
        ({"sizes": (520, 520)}, {}, MATH),
        ({"sizes": (192, 128)}, {"is_causal": True}, EFFICIENT),
        ({"keys": 48}, {"is_causal": True}, EFFICIENT),
        ({"dtype": torch.float32}, {}, EFFICIENT),
        ({"dtype": torch.float32, "kv_heads": 2}, {"enable_gqa": True}, MATH),
        ({}, {"attn_mask": BF16}, EFFICIENT),
        ({}, {"attn_mask": torch.float32}, MATH),
    ],
)
def test_attention_takes_rocms_kernel_and_computes_what_the_cpu_does(shape, options, kernel):
    inputs = heads(**shape)
    if "attn_mask" in options:
        options = {"attn_mask": torch.randn(32, 32, dtype=options["attn_mask"], device="cuda")}
    assert SDPBackend(torch._fused_sdp_choice(*inputs, **options)) == kernel

    def attend(q, k, v):
        moved = {name: each.to(q.device) if torch.is_tensor(each) else each for name, each in options.items()}
        return scaled_dot_product_attention(q, k, v, **moved).sin().cumsum(2).sum(0).float()

    def with_gradients(device):
        leaves = [each.detach().to(device).requires_grad_() for each in inputs]
        out = attend(*leaves)
        return [each.cpu() for each in (out, *torch.autograd.grad(out.square().sum(), leaves))]

    assert worst_error(with_gradients("cuda"), with_gradients("cpu")) < TOLERANCES[inputs[0].dtype]


def test_flash_attention_returns_its_queries_layout_and_the_efficient_kernel_a_token_major_one():
    by_heads = [each.contiguous() for each in heads()]
    assert scaled_dot_product_attention(*heads()).transpose(1, 2).is_contiguous()
    assert scaled_dot_product_attention(*by_heads).is_contiguous()
    assert scaled_dot_product_attention(*(each.float() for each in by_heads)).transpose(1, 2).is_contiguous()


def test_the_fused_norm_has_the_gradients_of_the_unfused_one():
    inputs = [torch.randn(shape, device="cuda") for shape in ((3, 5, 32), (32,))]
    fused = forward_and_backward(lambda x, weight: rms_norm(x, [32], weight, 1e-5), inputs)
    plain = forward_and_backward(lambda x, weight: x * (x.square().mean(-1, True) + 1e-5).rsqrt() * weight, inputs)
    assert worst_error(fused, plain) < TOLERANCES[torch.float32]


def fp8(*shape):
    dtype = torch.float8_e4m3fnuz if this_machine().card.has_fnuz else torch.float8_e4m3fn
    return torch.randint(-4, 5, shape, device="cuda").to(dtype)


def scales(*shape):
    return torch.rand(shape, device="cuda")


def test_a_scaled_gemm_applies_its_scales():
    a, b, by_row, by_column = fp8(8, 32), fp8(16, 32).T, scales(8, 1), scales(1, 16)
    wanted = (a.cpu().float() * by_row.cpu()) @ (b.cpu().float() * by_column.cpu())
    torch.testing.assert_close(torch._scaled_mm(a, b, by_row, by_column, out_dtype=BF16).cpu(), wanted.to(BF16))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: (fp8(8, 32), fp8(32, 16), scales(), scales()), "row-major and column-major"),
        (lambda: (fp8(8, 24), fp8(16, 24).T, scales(), scales()), "divisible by 16"),
        (lambda: (fp8(8, 32), fp8(16, 32).T, scales(8), scales(16)), "Invalid scaling"),
        (lambda: (fp8(8, 32), fp8(16, 32).T, scales(8, 1), scales(1, 16)), "only supports BFloat16"),
        (lambda: (fp8(8, 32), fp8(16, 32).T, torch.tensor(1.0), scales()), "a scale is on the CPU"),
    ],
)
def test_a_scaled_gemm_refuses_what_hipblaslt_does(call, message):
    with pytest.raises(RuntimeError, match=message):
        torch._scaled_mm(*call(), out_dtype=torch.float32)


def test_a_grouped_gemm_waits_for_its_offsets_and_leaves_the_rows_past_them_unwritten():
    rows, weights = torch.randn(12, 16, device="cuda"), torch.randn(2, 16, 8, device="cuda")
    offsets = torch.tensor([4, 10], device="cuda")
    with pytest.raises(RuntimeError, match="int32"):
        torch._grouped_mm(rows, weights, offsets)
    take_counts()
    out = torch._grouped_mm(rows, weights, offsets.int())
    assert take_counts().host_waits == 1
    torch.testing.assert_close(out[:10], torch.cat([rows[:4] @ weights[0], rows[4:10] @ weights[1]]))
    assert out[10:].isnan().all()


@pytest.mark.parametrize(
    ("read", "waits"),
    [
        (lambda x: x.sum().item(), 1),
        (lambda x: (x.tolist(), x.tolist()), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: x + torch.tensor([1.0], device="cuda"), 1),
        (lambda x: x + torch.ones(4).pin_memory().to("cuda", non_blocking=True), 0),
        (lambda x: torch.empty(4, pin_memory=True).copy_(x, non_blocking=True), 0),
        (lambda x: x * torch.tensor(2.0), 0),
    ],
)
def test_the_host_waits_when_it_needs_a_value_or_copies_from_pageable_memory(read, waits):
    x = torch.ones(4, device="cuda")
    take_counts()
    read(x + 1)
    assert take_counts().host_waits == waits


def test_work_and_memory_are_counted_as_arithmetic_gives_them():
    a, b = (torch.ones(shape, dtype=BF16, device="cuda") for shape in ((128, 64), (64, 32)))
    take_counts()
    before = torch.cuda.memory_allocated()
    (a @ b).exp()
    counts = take_counts()
    assert counts.work == {"gemm bfloat16": (1, 0, 2 * 128 * 64 * 32), "exp": (1, 2 * 2 * 128 * 32, 0)}
    assert counts.peak_bytes - before == 2 * 2 * 128 * 32


def test_more_than_the_cards_memory_is_refused():
    with pytest.raises(torch.OutOfMemoryError, match="HIP out of memory"):
        torch.empty((this_machine().card.memory_gib << 30) + 1, dtype=torch.uint8, device="cuda")


def over_rccl(_):
    import torch.distributed as dist

    group, found = dist.new_group(backend="nccl"), {}
    ones = torch.ones(4, 4, device=torch.device("cuda", dist.get_rank()))
    calls = {
        "premultiplied": lambda: dist.all_reduce(ones, dist.ReduceOp.PREMUL_SUM(0.25), group) or ones[0, 0].item(),
        "on the cpu": lambda: dist.all_reduce(ones.cpu(), group=group),
        "strided": lambda: dist.all_reduce(ones[:, ::2], group=group),
        "int16": lambda: dist.broadcast(ones.short(), 0, group),
        "fp8 sum": lambda: dist.all_reduce(ones.to(torch.float8_e4m3fnuz), group=group),
        "bitwise": lambda: dist.all_reduce(ones.int(), dist.ReduceOp.BOR, group),
    }
    for name, call in calls.items():
        try:
            found[name] = call()
        except (RuntimeError, TypeError, ValueError) as error:
            found[name] = str(error)
    return found


@pytest.mark.slow
def test_collectives_take_and_refuse_what_rccl_does():
    found = on_ranks(2, over_rccl, {"calls": None}, preload="")["calls"]
    assert found.pop("premultiplied") == 0.5
    wanted = (
        "device type cpu",
        "must be contiguous",
        "is not supported",
        "is not supported",
        "Cannot use ReduceOp.BOR",
    )
    assert [message in said for message, said in zip(wanted, found.values(), strict=True)] == [True] * 5, found
