"""AITER's call and its preconditions."""

from stand_in_attention import Attention


def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, *, deterministic=True, return_lse=False):
    assert return_lse or not q.requires_grad
    return Attention.apply(q, k, v, causal, softmax_scale, return_lse)
