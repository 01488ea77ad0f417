"""AITER's calls and their preconditions."""

from stand_in_attention import attend, attend_packed


def flash_attn_func(
    q, k, v, *, softmax_scale=None, causal=False, window_size=(-1, -1, 0), deterministic=True, return_lse=False
):
    assert return_lse or not q.requires_grad
    found = attend(q, k, v, softmax_scale, causal, window_size)
    return found if return_lse else found[0]


def flash_attn_varlen_func(
    q, k, v, *bounds, softmax_scale=None, causal=False, window_size=(-1, -1, 0), deterministic=False, return_lse=False
):
    assert return_lse or not q.requires_grad
    found = attend_packed(q, k, v, bounds, softmax_scale, causal, window_size)
    return found if return_lse else found[0]
