"""The MoE, expert, attention, rotary and loss functions that `patches` puts in place of TorchTitan's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.nn.functional import silu
from torchtitan.models.deepseek_v3.model.model import apply_rotary_emb as _stock_deepseek_rotary
from torchtitan.models.llama3.model.model import apply_rotary_emb as _stock_llama_rotary
from torchtitan.models.moe import MoE

from primus.config.schema import RunConfig
from primus.kernels.attention import Attend
from primus.kernels.fused_loss import VocabShard, linear_cross_entropy
from primus.kernels.grouped_mm import grouped_mm_kernel


class LeanMoE(MoE):
    """TorchTitan's router, experts and weights, with a combine step that takes less memory.

    TorchTitan weighs the experts' outputs in float32, and so keeps a float32 copy of each for the
    backward pass. Here they stay in their own dtype; the GEMM still accumulates in float32.
    """

    tp_mesh: DeviceMesh | None = None
    splits_tokens: bool = False
    """With TP and EP together, each TP rank routes its own share of the tokens."""

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.view(-1, x.shape[-1])
        routed, counts, scores, order = self.route(tokens)
        return self.combine(tokens, self.experts(routed, counts), scores, order).view(x.shape)

    def route(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The tokens sorted by expert, how many each expert has, and their scores and places."""
        scores, chosen, counts = self.router(tokens, self.expert_bias)
        with torch.no_grad():
            self.tokens_per_expert.add_(counts)
        _, order, counts = self.reorderer(scores, chosen)

        # Under TP a rank computes a part of the output, so its gradients here are parts too.
        # TorchTitan takes them for the whole, and the router learns from one rank's part.
        scores = _sum_gradient(scores, self.tp_mesh)
        routed = _sum_gradient(tokens, self.tp_mesh if self.splits_tokens else None)[order // self.router.top_k]
        return routed, counts, scores, order

    def combine(self, tokens: Tensor, routed: Tensor, scores: Tensor, order: Tensor) -> Tensor:
        shared, top_k = self.shared_experts(tokens) if self.shared_experts is not None else None, self.router.top_k
        by_token = routed.new_zeros(len(tokens) * top_k, tokens.shape[1]).index_put_((order,), routed)
        out = torch.bmm(scores.to(routed.dtype).unsqueeze(1), by_token.view(len(tokens), top_k, -1)).squeeze(1)
        return out if shared is None else out + shared


def _sum_gradient(tensor: Tensor, mesh: DeviceMesh | None) -> Tensor:
    if mesh is None:
        return tensor
    return DTensor.from_local(tensor, mesh, [Replicate()], run_check=False).to_local(grad_placements=[Partial()])


def forget_routing(model: nn.Module) -> None:
    """Clears the counts that balance the experts, after a pass that was not training."""
    for module in model.modules():
        if isinstance(module, MoE):
            module.tokens_per_expert.zero_()


def run_experts(config: RunConfig, name: str) -> Callable[..., Tensor]:
    multiply = grouped_mm_kernel(name, config.precision.scaling)

    def run(w1: Tensor, w2: Tensor, w3: Tensor, x: Tensor, counts: Tensor) -> Tensor:
        if name == "loop":
            return multiply(silu(multiply(x, w1, counts)) * multiply(x, w3, counts), w2, counts)
        rows, w1, w2, w3 = (each.bfloat16() for each in (x, w1, w2, w3))  # autocast does not know these kernels
        return multiply(silu(multiply(rows, w1, counts)) * multiply(rows, w3, counts), w2, counts).type_as(x)

    return run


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
    cos, sin = torch.view_as_real(freqs_cis)[None, : heads.shape[1], None].unbind(-1)
    first, second = heads.float().unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([first * cos - second * sin, first * sin + second * cos], -1).flatten(-2).type_as(heads)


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
