"""The layers that Primus puts in place of TorchTitan's: attention, rotary embeddings and the loss."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.nn.functional import scaled_dot_product_attention
from torchtitan.models.deepseek_v3.model.model import apply_rotary_emb as _stock_deepseek_rotary
from torchtitan.models.llama3.model.model import apply_rotary_emb as _stock_llama_rotary

from primus.kernels.attention import Attend
from primus.kernels.fused_loss import VocabShard, linear_cross_entropy
from primus.kernels.packed_attention import AttendWithin
from primus.kernels.ulysses import Ulysses


def attention_forward(attend: Attend) -> Callable[..., Tensor]:
    def forward(*qkv: Tensor, scale: float | None = None, is_causal: bool = True, **_: Any) -> Tensor:
        q, k, v = ((each.to_local() if isinstance(each, DTensor) else each).transpose(1, 2) for each in qkv)
        return attend(q, k, v, causal=is_causal, scale=scale).transpose(1, 2)

    return forward


def masked_attention_forward(within: AttendWithin) -> Callable[..., Tensor]:
    """Returns a forward pass for packed documents or for decoding, which replaces that of FlexAttention.

    FlexAttention's mask is the only argument that TorchTitan hands down to the kernel, so it carries the positions or
    the key-value cache.
    """

    def forward(*qkv: Tensor, block_mask: "Tensor | KeyValueCache", scale: float | None = None, **_: Any) -> Tensor:
        q, k, v = (each.to_local() if isinstance(each, DTensor) else each for each in qkv)
        if isinstance(block_mask, KeyValueCache):
            return block_mask.attend(q, k, v, scale)
        return within(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), block_mask, scale).transpose(1, 2)

    return forward


def across_ranks(forward: Callable[..., Tensor], ulysses: Ulysses) -> Callable[..., Tensor]:
    """Returns an attention's forward pass that takes and returns this rank's tokens, and attends over all ranks'."""

    def split_forward(*qkv: Tensor, **options: Any) -> Tensor:
        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            grouped = {"enable_gqa": q.shape[2] != k.shape[2]}
            return forward(*(each.transpose(1, 2) for each in (q, k, v)), **options | grouped).transpose(1, 2)

        local = [(each.to_local() if isinstance(each, DTensor) else each).transpose(1, 2) for each in qkv]
        return ulysses.by_heads(attend, local).transpose(1, 2)

    return split_forward


class KeyValueCache:
    """Every layer's keys and values during decoding. It relies on the layers coming in the same order in each pass."""

    def __init__(self) -> None:
        self.length = 0
        self._layers: list[tuple[Tensor, Tensor]] = []

    def extend(self, is_token: Tensor) -> None:
        """Prepares for a pass over the tokens after `length`. Nothing attends to padding, except the padding itself."""
        keys = torch.arange(is_token.shape[1], device=is_token.device)
        queries = keys[self.length :, None]
        self._visible = (is_token[:, None, None] & (keys <= queries)) | (keys == queries)
        self._earlier, self._layers, self.length = self._layers[::-1], [], is_token.shape[1]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        if self._earlier:
            k, v = (torch.cat(both, 2) for both in zip(self._earlier.pop(), (k, v), strict=True))
        self._layers.append((k, v))
        return scaled_dot_product_attention(q, k, v, self._visible, scale=scale, enable_gqa=q.shape[1] != k.shape[1])


def llama_rotary(q: Tensor, k: Tensor, freqs_cis: Tensor, positions: Tensor | None = None) -> tuple[Tensor, Tensor]:
    if isinstance(positions, DTensor) or not torch.compiler.is_compiling():
        return _stock_llama_rotary(q, k, freqs_cis, positions)
    return _rotate(q, freqs_cis, positions), _rotate(k, freqs_cis, positions)


def deepseek_rotary(x: Tensor, freqs_cis: Tensor, positions: Tensor | None = None) -> Tensor:
    if isinstance(positions, DTensor) or not torch.compiler.is_compiling():
        return _stock_deepseek_rotary(x, freqs_cis, positions)
    return _rotate(x, freqs_cis, positions)


def _rotate(heads: Tensor, freqs_cis: Tensor, positions: Tensor | None) -> Tensor:
    """Applies the rotary embedding in real arithmetic.

    TorchTitan's uses complex numbers, which Inductor lacks, and so cannot fuse with the casts around them.
    """
    table = torch.view_as_real(freqs_cis)
    cos, sin = (table[None, : heads.shape[1]] if positions is None else table[positions])[:, :, None].split(1, -1)
    pairs, signs = heads.float().unflatten(-1, (-1, 2)), torch.arange(2, device=heads.device) * 2 - 1
    return (pairs * cos + pairs.flip(-1) * (sin * signs)).flatten(-2).type_as(heads)


def fused_loss(hidden: Tensor, weight: Tensor, labels: Tensor, **options: Any) -> Tensor:
    """Returns one element for each tensor-parallel rank. The elements add up to the summed cross-entropy."""
    if not isinstance(weight, DTensor):
        return linear_cross_entropy(hidden, weight, labels, **options).unsqueeze(0).clone()
    assert isinstance(hidden, DTensor)
    mesh = weight.device_mesh
    shard = VocabShard(-(-weight.shape[0] // mesh.size()) * mesh.get_local_rank(), mesh.get_group())
    local = hidden.to_local(grad_placements=[Partial()])
    part = linear_cross_entropy(local, weight.to_local(), labels, shard=shard, **options)
    # Sharded on its last dimension like the logits it replaces, as the layer's TP hook expects.
    return DTensor.from_local(part.unsqueeze(0), mesh, [Shard(0)], run_check=False)
