"""Wan's attention over `primus.kernels`, split by heads among the ranks of Ulysses."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from primus.backends.diffusion.ulysses import Ulysses
from primus.config.video import TEXT_TOKENS
from primus.kernels.attention import Attend


class Processor:
    """Stands in for diffusers' `WanAttnProcessor`, and computes the same."""

    def __init__(self, attend: Attend, ulysses: Ulysses | None) -> None:
        self._attend, self._ulysses = attend, ulysses

    def __call__(
        self, layer: Any, hidden: Tensor, text: Tensor | None, _mask: None, rotary: tuple[Tensor, Tensor] | None
    ) -> Tensor:
        source = hidden if text is None else text
        projected = layer.norm_q(layer.to_q(hidden)), layer.norm_k(layer.to_k(source)), layer.to_v(source)
        q, k, v = (each.unflatten(2, (layer.heads, -1)) for each in projected)
        if rotary is None:
            out = self._attend(q, k, v, causal=False) if k.shape[1] == TEXT_TOKENS else _attend_to_trimmed(q, k, v)
        else:
            if self._ulysses:
                q, k, v = (self._ulysses.to_heads(each, rotary[0].shape[1]) for each in (q, k, v))
            out = self._attend(_rotate(q, *rotary), _rotate(k, *rotary), v, causal=False)
            if self._ulysses:
                out = self._ulysses.to_tokens(out)
        return layer.to_out[0](out.flatten(2))


def _attend_to_trimmed(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """A prompt's padding rows are all alike, so the last two stand for those left out, by a bias on their scores.

    Two, since BF16 would round one logarithm by up to 2%. The first is exact in it, and the second is what is left.
    """
    rows = k.shape[1]
    count = TEXT_TOKENS - rows + 2
    exact = math.floor(32 * math.log(count - 1)) / 32
    place = torch.arange(rows, device=q.device)
    bias = (place == rows - 2) * exact + (place == rows - 1) * math.log(count - math.exp(exact))
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    return scaled_dot_product_attention(q, k, v, attn_mask=bias.to(q.dtype).view(1, 1, 1, rows)).transpose(1, 2)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = cos[..., ::2], sin[..., ::2]
    return torch.stack([first * cos - second * sin, first * sin + second * cos], -1).flatten(-2).type_as(heads)
