"""The lean mixture of experts against TorchTitan's own."""

import copy

import pytest
import torch

from primus.kernels.grouped_mm import grouped_mm_kernel

pytestmark = pytest.mark.usefixtures("torchtitan")
TOKENS, DIM, TOP_K = 48, 32, 3


def both(dtype, grouped=False):
    from torchtitan.models.moe import MoE, MoEArgs

    from primus.backends.torchtitan.moe import LeanExperts, LeanMoE, OpenRouter

    torch.manual_seed(0)
    stock = MoE(MoEArgs(top_k=TOP_K, score_before_experts=False, use_grouped_mm=grouped), DIM, 16)
    with torch.no_grad():
        stock.init_weights(0.2, torch.device("cpu"))
    lean = copy.deepcopy(stock.to(dtype))
    lean.__class__, lean.experts.__class__, lean.router.__class__ = LeanMoE, LeanExperts, OpenRouter
    lean.experts.multiply = grouped_mm_kernel("torch" if grouped else "loop")
    return stock, lean, torch.randn(2, TOKENS // 2, DIM, dtype=dtype, requires_grad=True)


def outcome(moe, x):
    out = moe(x)
    return out, torch.autograd.grad(out.square().sum(), (x, *moe.parameters()))


def test_the_lean_layer_has_the_output_and_gradients_of_torchtitans():
    stock, lean, x = both(torch.float32)
    torch.testing.assert_close(outcome(lean, x), outcome(stock, x))


@pytest.mark.parametrize("grouped", [False, True])
def test_in_bf16_the_lean_layer_keeps_no_float32_copy_of_the_routed_outputs(grouped):
    def float32_copies(moe):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
            out = moe(x)
        return out, sum(each.dtype == torch.float32 and each.numel() >= TOKENS * TOP_K * DIM for each in saved)

    stock, lean, x = both(torch.bfloat16, grouped)
    (expected, stock_copies), (actual, lean_copies) = float32_copies(stock), float32_copies(lean)
    assert (stock_copies, lean_copies) == (1, 0)
    assert (actual - expected).norm() < 2**-7 * expected.norm()


def test_counting_integers_on_the_cpu_agrees_with_bincount():
    chosen = torch.randint(7, (100,))
    assert torch.equal(torch.histc(chosen, bins=7, min=0, max=7), torch.bincount(chosen, minlength=7))


@pytest.mark.parametrize("received", [0, 1])
def test_a_rank_whose_experts_get_no_token_or_one_still_has_their_gradients(received):
    experts, counts = both(torch.float32)[1].experts, torch.zeros(16, dtype=torch.int64)
    rows, counts[11] = torch.randn(received, DIM, requires_grad=True), received
    out = experts(rows, counts)
    hidden = torch.nn.functional.silu(rows @ experts.w1[3].T) * (rows @ experts.w3[3].T)
    torch.testing.assert_close(out, hidden @ experts.w2[3].T)
    out.sum().backward()
    assert experts.w2.grad.flatten(1).any(1).nonzero().flatten().tolist() == [3] * received
