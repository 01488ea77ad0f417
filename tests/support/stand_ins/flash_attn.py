"""FlashAttention 2.8's calls and their preconditions. As on ROCm, they take a `softcap` and ignore it."""

from stand_in_attention import attend, attend_packed


def flash_attn_func(
    q, k, v, *, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, return_attn_probs=False
):
    assert k.shape == v.shape
    out, lse = attend(q, k, v, softmax_scale, causal, window_size)
    return (out, lse, None) if return_attn_probs else out


def flash_attn_varlen_func(
    q, k, v, *bounds, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, return_attn_probs=False
):
    assert k.shape == v.shape
    out, lse = attend_packed(q, k, v, bounds, softmax_scale, causal, window_size)
    return (out, lse, None) if return_attn_probs else out
