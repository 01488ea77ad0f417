"""FlashAttention 2.8's call and its preconditions."""

from stand_in_attention import Attention


def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0):
    assert k.shape == v.shape
    return Attention.apply(q, k, v, causal, softmax_scale, False)
