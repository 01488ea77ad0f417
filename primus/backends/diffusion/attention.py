"""Wan's attention over `primus.kernels`, and Ulysses sequence parallelism."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.nn.functional import scaled_dot_product_attention

from primus.data.video.shapes import TEXT_TOKENS, tokens_in
from primus.kernels.attention import Attend


class Ulysses:
    """A rank has a part of the tokens, except in self-attention, where it has all the tokens of a part of the heads.

    A sequence that does not divide is padded, and attention never sees the padding. Every weight's gradient on a rank
    is that of its own tokens, so the ranks' gradients must be summed.
    """

    def __init__(self, mesh: DeviceMesh) -> None:
        self._mesh, self._group, self._size, self._rank = mesh, mesh.get_group(), mesh.size(), mesh.get_local_rank()
        self._tokens = 0

    def attach(self, transformer: Any) -> None:
        transformer.register_forward_pre_hook(self._split_timesteps, with_kwargs=True)
        transformer.patch_embedding.register_forward_hook(self._split_patches)
        transformer.proj_out.register_forward_hook(self._join)

    def to_heads(self, mine: Tensor, tokens: int) -> Tensor:
        """`[batch, tokens / size, heads, dim]` to `[batch, tokens, heads / size, dim]`."""
        received = self._exchange(mine.unflatten(2, (self._size, -1)).movedim(2, 0))
        return received.movedim(0, 1).flatten(1, 2)[:, :tokens]

    def to_tokens(self, mine: Tensor) -> Tensor:
        received = self._exchange(self._padded(mine).unflatten(1, (self._size, -1)).movedim(1, 0))
        return received.movedim(0, 2).flatten(2, 3)

    def _exchange(self, parts: Tensor) -> Tensor:
        return all_to_all_single_autograd(parts.contiguous(), None, None, self._group)

    def _padded(self, tensor: Tensor) -> Tensor:
        missing = -tensor.shape[1] % self._size
        return torch.cat([tensor, tensor.new_zeros(len(tensor), missing, *tensor.shape[2:])], 1) if missing else tensor

    def _own(self, tensor: Tensor) -> Tensor:
        return self._padded(tensor).chunk(self._size, 1)[self._rank]

    def _split_timesteps(self, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        self._tokens, timestep = tokens_in(kwargs["hidden_states"].shape), kwargs["timestep"]
        return args, kwargs | {"timestep": self._own(timestep) if timestep.ndim == 2 else timestep}

    def _split_patches(self, _: nn.Module, __: Any, patches: Tensor) -> Tensor:
        return self._own(patches.flatten(2).transpose(1, 2)).transpose(1, 2)

    def _join(self, _: nn.Module, __: Any, mine: Tensor) -> Tensor:
        return DTensor.from_local(mine, self._mesh, [Shard(1)], run_check=False).full_tensor()[:, : self._tokens]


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
