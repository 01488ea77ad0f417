import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.functional import scaled_dot_product_attention

from primus.kernels.head_shares import head_shares
from primus.kernels.ulysses import Ulysses
from tests.support.ranks import on_ranks, on_tier

HEADS = [(4, 2), (4, 1), (6, 3), (3, 3), (9, 3), (3, 1), (1, 1), (14, 2)]


def attend(q, k, v, gain):
    heads_first = (each.transpose(1, 2) for each in (q, k, v.float()))
    return scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True).transpose(1, 2) * gain[:, None]


def largest_error(counts):
    ulysses, (heads, kv_heads) = Ulysses(init_device_mesh("cpu", (dist.get_world_size(),))), counts
    torch.manual_seed(0)
    q, k, weights = torch.randn(2, 12, heads, 8), torch.randn(2, 12, kv_heads, 8), torch.randn(2, 12, heads, 4)
    v, gain = torch.randn(2, 12, kv_heads, 4, dtype=torch.float64), torch.randn(heads)
    inputs = [each.requires_grad_() for each in (q, k, v, gain)]
    expected = (attend(*inputs) * weights).sum()
    mine = ulysses.by_heads(attend, [ulysses.split(each) for each in (q, k, v)], [gain])
    found = ulysses.total(ulysses.split(ulysses.gather(mine) * weights).sum())
    gradients = torch.autograd.grad(found, inputs)
    for each in gradients:
        dist.all_reduce(each)
    pairs = zip((found, *gradients), (expected, *torch.autograd.grad(expected, inputs)), strict=True)
    return max(((ours - theirs).norm() / theirs.norm()).item() for ours, theirs in pairs)


@pytest.mark.parametrize("ranks", [on_tier(2, 2), on_tier(4, 4)])
def test_attention_over_split_tokens_gives_the_whole_result_for_any_numbers_of_heads(ranks):
    errors = on_ranks(ranks, largest_error, {str(each): each for each in HEADS})
    assert {each: errors[str(each)] for each in HEADS} == pytest.approx(dict.fromkeys(HEADS, 0), abs=1e-5)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "ranks", "expected"),
    [(32, 8, 4, (8, 2)), (32, 4, 8, (4, 1)), (28, 4, 8, (4, 1)), (12, 12, 8, (2, 2)), (12, 3, 2, (6, 3))],
)
def test_a_rank_gets_as_few_heads_as_divide_evenly(heads, kv_heads, ranks, expected):
    shares = head_shares(heads, kv_heads, ranks)
    assert (shares.heads, shares.kv_heads) == expected
