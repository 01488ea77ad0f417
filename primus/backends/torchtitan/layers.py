"""What `patches` puts in place of TorchTitan's own MoE, attention, rotary embedding and output layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.nn.functional import silu
from torchtitan.models.attention import ScaledDotProductAttentionWrapper
from torchtitan.models.deepseek_v3.model import model as deepseek
from torchtitan.models.llama3.model import model as llama
from torchtitan.models.moe import MoE
from torchtitan.models.moe import moe as titan_moe
from torchtitan.models.moe.utils import set_token_group_alignment_size_m

from primus.config.schema import RunConfig
from primus.kernels.attention import Attend, attention_kernel, on_this_build, sdpa_backends
from primus.kernels.catalog import candidates, is_traceable
from primus.kernels.fused_loss import VocabShard, linear_cross_entropy
from primus.kernels.grouped_mm import PADDING_ROWS, grouped_mm_kernel

RunExperts = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
_rotate_llama, _rotate_deepseek = llama.apply_rotary_emb, deepseek.apply_rotary_emb


class LeanMoE(MoE):
    """TorchTitan's router, experts and weights, joined differently.

    TorchTitan weighs the experts' outputs in float32, and so keeps a float32 copy of each for the
    backward pass. Here they stay in their own type; the product still accumulates in float32.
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


def chosen(config: RunConfig, kind: str) -> str:
    return candidates(config, kind)[0]


def use_kernels(model: nn.Module, config: RunConfig) -> None:
    name = chosen(config, "attention")
    for module in model.modules():
        if isinstance(module, ScaledDotProductAttentionWrapper):
            module.sdpa_backends = sdpa_backends(name)
            if not is_traceable(name):
                module.forward = _as_titan_calls_it(attention_kernel(name))
            elif config.model.has_latent_attention:
                module.forward = on_this_build(module.forward)
    llama.apply_rotary_emb, deepseek.apply_rotary_emb = _llama_rotary, _deepseek_rotary
    if config.model.n_moe_layers:
        titan_moe._run_experts_for_loop = titan_moe._run_experts_grouped_mm = run_experts(config)
        if chosen(config, "grouped_mm") == "turbo_fp8":
            set_token_group_alignment_size_m(PADDING_ROWS)


def run_experts(config: RunConfig) -> RunExperts:
    name = chosen(config, "grouped_mm")
    multiply = grouped_mm_kernel(name, config.precision.scaling)

    def run(w1: Tensor, w2: Tensor, w3: Tensor, x: Tensor, counts: Tensor) -> Tensor:
        if name == "loop":
            return multiply(silu(multiply(x, w1, counts)) * multiply(x, w3, counts), w2, counts)
        rows, w1, w2, w3 = (each.bfloat16() for each in (x, w1, w2, w3))  # autocast does not know these kernels
        return multiply(silu(multiply(rows, w1, counts)) * multiply(rows, w3, counts), w2, counts).type_as(x)

    return run


def _as_titan_calls_it(attend: Attend) -> Callable[..., Tensor]:
    def forward(*qkv: Tensor, scale: float | None = None, is_causal: bool = True, **_: Any) -> Tensor:
        q, k, v = ((each.to_local() if isinstance(each, DTensor) else each).transpose(1, 2) for each in qkv)
        # Autocast leaves normalised queries and keys in float32, and does not know these kernels.
        return attend(q.type_as(v), k.type_as(v), v, causal=is_causal, scale=scale).transpose(1, 2)

    return forward


def _llama_rotary(q: Tensor, k: Tensor, freqs_cis: Tensor, positions: Tensor | None = None) -> tuple[Tensor, Tensor]:
    if positions is not None or not torch.compiler.is_compiling():
        return _rotate_llama(q, k, freqs_cis, positions)
    return _rotate(q, freqs_cis), _rotate(k, freqs_cis)


def _deepseek_rotary(x: Tensor, freqs_cis: Tensor, positions: Tensor | None = None) -> Tensor:
    if positions is not None or not torch.compiler.is_compiling():
        return _rotate_deepseek(x, freqs_cis, positions)
    return _rotate(x, freqs_cis)


def _rotate(heads: Tensor, freqs_cis: Tensor) -> Tensor:
    """The compiler has no complex numbers, so TorchTitan's product is cut off from the casts around it."""
    cos, sin = torch.view_as_real(freqs_cis)[None, : heads.shape[1], None].unbind(-1)
    first, second = heads.float().unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([first * cos - second * sin, first * sin + second * cos], -1).flatten(-2).type_as(heads)


def fuse_loss(model: Any, *, compiled: bool) -> None:
    """The model then takes `labels=` and returns the summed loss. A pipeline's earlier stages drop them."""
    pending: list[Tensor] = []

    def take_labels(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        pending[:] = [kwargs["labels"]]
        return args, {name: value for name, value in kwargs.items() if name != "labels"}

    model.register_forward_pre_hook(take_labels, with_kwargs=True)
    if (output := model.output) is not None:
        output.forward = lambda hidden: _loss(hidden, output.weight, pending[0], compiled)


def total(loss: Tensor, _labels: Tensor) -> Tensor:
    """What is left for TorchTitan's loss function to do: adding up the tensor-parallel ranks' shares."""
    return (loss.full_tensor() if isinstance(loss, DTensor) else loss).sum()


def _loss(hidden: Tensor, weight: Tensor, labels: Tensor, compiled: bool) -> Tensor:
    if not isinstance(weight, DTensor):
        return linear_cross_entropy(hidden, weight, labels, compiled=compiled).unsqueeze(0).clone()
    assert isinstance(hidden, DTensor)
    mesh = weight.device_mesh
    shard = VocabShard(-(-weight.shape[0] // mesh.size()) * mesh.get_local_rank(), mesh.get_group())
    local = hidden.to_local(grad_placements=[Partial()])
    share = linear_cross_entropy(local, weight.to_local(), labels, shard=shard, compiled=compiled)
    # Sharded on its last dimension like the logits it replaces, as the layer's TP hook expects.
    return DTensor.from_local(share.unsqueeze(0), mesh, [Shard(0)], run_check=False)
