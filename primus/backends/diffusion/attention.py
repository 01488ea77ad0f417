"""Wan's attention over `primus.kernels`, split by heads among the ranks of Ulysses."""

from typing import Any

import torch
from torch import Tensor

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
            out = self._attend(q, _with_padding(k), _with_padding(v), causal=False)
        else:
            if self._ulysses:
                q, k, v = (self._ulysses.to_heads(each, rotary[0].shape[1]) for each in (q, k, v))
            out = self._attend(_rotate(q, *rotary), _rotate(k, *rotary), v, causal=False)
            if self._ulysses:
                out = self._ulysses.to_tokens(out)
        return layer.to_out[0](out.flatten(2))


def _with_padding(rows: Tensor) -> Tensor:
    """A prompt's padding rows are all alike, so only a few are projected, and the last is repeated here."""
    missing = TEXT_TOKENS - rows.shape[1]
    return torch.cat([rows, rows[:, -1:].expand(-1, missing, -1, -1)], 1) if missing else rows


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = cos[..., ::2], sin[..., ::2]
    return torch.stack([first * cos - second * sin, first * sin + second * cos], -1).flatten(-2).type_as(heads)
