"""Wan's attention through Primus's kernels, on a trimmed prompt, and with its tokens split by Ulysses."""

from typing import Any

import torch
from torch import Tensor, nn

from primus.data.video.shapes import LatentSpace
from primus.families.wan import TEXT_TOKENS
from primus.kernels.attention import Attend
from primus.kernels.ulysses import Ulysses


def split_tokens(transformer: Any, ulysses: Ulysses, space: LatentSpace) -> None:
    """Has the blocks see only this rank's tokens, while the transformer still takes and returns whole clips."""
    tokens = 0

    def split_timesteps(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        nonlocal tokens
        tokens, timestep = space.tokens_in(kwargs["hidden_states"].shape), kwargs["timestep"]
        return args, kwargs | {"timestep": ulysses.split(timestep) if timestep.ndim == 2 else timestep}

    def split_patches(_: nn.Module, __: Any, patches: Tensor) -> Tensor:
        return ulysses.split(patches.flatten(2).transpose(1, 2)).transpose(1, 2)

    transformer.register_forward_pre_hook(split_timesteps, with_kwargs=True)
    transformer.patch_embedding.register_forward_hook(split_patches)
    transformer.proj_out.register_forward_hook(lambda _, __, mine: ulysses.join(mine, tokens))


class Processor:
    """A replacement for diffusers' `WanAttnProcessor`, which computes the same."""

    def __init__(self, attend: Attend, ulysses: Ulysses | None) -> None:
        self._attend, self._ulysses = attend, ulysses

    def __call__(
        self, layer: Any, hidden: Tensor, text: Tensor | None, _mask: None, rotary: tuple[Tensor, Tensor] | None
    ) -> Tensor:
        source = hidden if text is None else text
        projected = layer.norm_q(layer.to_q(hidden)), layer.norm_k(layer.to_k(source)), layer.to_v(source)
        q, k, v = (each.unflatten(2, (layer.heads, -1)) for each in projected)
        if rotary is None:
            out = self._attend(q, _untrimmed(k), _untrimmed(v), causal=False)
        else:
            if self._ulysses:
                q, k, v = (self._ulysses.to_heads(each, rotary[0].shape[1]) for each in (q, k, v))
            out = self._attend(_rotate(q, *rotary), _rotate(k, *rotary), v, causal=False)
            if self._ulysses:
                out = self._ulysses.to_tokens(out)
        return layer.to_out[0](out.flatten(2))


def _untrimmed(heads: Tensor) -> Tensor:
    """Repeats the last row of a trimmed prompt's keys or values, which stands for the padding that was left out.

    A bias on that row's score would save the repeats. But AOTriton scales a bias in BF16, which changes the
    padding's weight by up to 3%, and the fastest kernels take no bias at all.
    """
    if not (missing := TEXT_TOKENS - heads.shape[1]):
        return heads
    return torch.cat([heads, heads[:, -1:].expand(-1, missing, -1, -1)], 1)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = cos[..., ::2], sin[..., ::2]
    return torch.stack([first * cos - second * sin, first * sin + second * cos], -1).flatten(-2).type_as(heads)
