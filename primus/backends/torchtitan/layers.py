"""The layers that Primus puts in place of TorchTitan's: attention, rotary embeddings and the loss."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Shard
from torchtitan.models.deepseek_v3.model.model import apply_rotary_emb as _stock_deepseek_rotary
from torchtitan.models.llama3.model.model import apply_rotary_emb as _stock_llama_rotary

from primus.kernels.attention import Attend
from primus.kernels.fused_loss import VocabShard, linear_cross_entropy


def attention_forward(attend: Attend) -> Callable[..., Tensor]:
    def forward(*qkv: Tensor, scale: float | None = None, is_causal: bool = True, **_: Any) -> Tensor:
        q, k, v = ((each.to_local() if isinstance(each, DTensor) else each).transpose(1, 2) for each in qkv)
        # Autocast leaves normalised queries and keys in float32, and does not know these kernels.
        return attend(q.type_as(v), k.type_as(v), v, causal=is_causal, scale=scale).transpose(1, 2)

    return forward


def llama_rotary(q: Tensor, k: Tensor, freqs_cis: Tensor, positions: Tensor | None = None) -> tuple[Tensor, Tensor]:
    if positions is not None or not torch.compiler.is_compiling():
        return _stock_llama_rotary(q, k, freqs_cis, positions)
    return _rotate(q, freqs_cis), _rotate(k, freqs_cis)


def deepseek_rotary(x: Tensor, freqs_cis: Tensor, positions: Tensor | None = None) -> Tensor:
    if positions is not None or not torch.compiler.is_compiling():
        return _stock_deepseek_rotary(x, freqs_cis, positions)
    return _rotate(x, freqs_cis)


def _rotate(heads: Tensor, freqs_cis: Tensor) -> Tensor:
    """In real arithmetic: Inductor has no complex numbers, and could not fuse TorchTitan's with the casts around it."""
    cos, sin = torch.view_as_real(freqs_cis)[None, : heads.shape[1], None].split(1, -1)
    pairs, signs = heads.float().unflatten(-1, (-1, 2)), torch.arange(2, device=heads.device) * 2 - 1
    return (pairs * cos + pairs.flip(-1) * (sin * signs)).flatten(-2).type_as(heads)


def fused_loss(hidden: Tensor, weight: Tensor, labels: Tensor, compiled: bool) -> Tensor:
    """One element for each tensor-parallel rank. They add up to the summed cross-entropy."""
    if not isinstance(weight, DTensor):
        return linear_cross_entropy(hidden, weight, labels, compiled=compiled).unsqueeze(0).clone()
    assert isinstance(hidden, DTensor)
    mesh = weight.device_mesh
    shard = VocabShard(-(-weight.shape[0] // mesh.size()) * mesh.get_local_rank(), mesh.get_group())
    local = hidden.to_local(grad_placements=[Partial()])
    share = linear_cross_entropy(local, weight.to_local(), labels, shard=shard, compiled=compiled)
    # Sharded on its last dimension like the logits it replaces, as the layer's TP hook expects.
    return DTensor.from_local(share.unsqueeze(0), mesh, [Shard(0)], run_check=False)
