"""What Megatron's local layers lack for these models, on any device."""

import contextlib
from typing import Any

import torch
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.moe import moe_utils, router
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import sdpa_kernel

from primus.kernels.attention import SDPA_BACKENDS, on_this_build


def fill_gaps() -> None:
    vars(moe_utils).setdefault("te_general_gemm", None)  # the router reads it even where it was not imported
    vars(multi_latent_attention)["HAVE_TE"] = HAVE_TE  # it takes Megatron's placeholders for Transformer Engine
    vars(multi_latent_attention)["Linear"] = ReplicatedLinear  # latent attention accepts only classes that it names
    vars(router)["topk_routing_with_score_function"] = _route


class RMSNorm(nn.RMSNorm):
    """Megatron's own refuses sequence parallelism, for which the weight's gradient only has to be summed."""

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps)
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel


class ReplicatedLinear(nn.Linear):
    """Latent attention's down projections, whole on each tensor-parallel rank as with Transformer Engine.

    Megatron's local spec splits them, and then never sums the gradient of the rotary key that all heads share.
    """

    def __init__(self, inputs: int, outputs: int, *, config: Any, **_: Any) -> None:
        super().__init__(inputs, outputs, bias=False)
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel

    def forward(self, hidden: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return super().forward(hidden), None


class Attention(nn.Module):
    """PyTorch's causal attention. Megatron's local one keeps every score, and takes heads of one size only."""

    kernel = "sdpa"

    def __init__(self, config: Any, softmax_scale: float | None = None, **_: Any) -> None:
        super().__init__()
        self._kernel, self._scale, self._dropout = (
            SDPA_BACKENDS.get(self.kernel),
            softmax_scale,
            config.attention_dropout,
        )

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
        """From `[sequence, batch, heads, size]` to `[sequence, batch, heads * size]`."""
        query, key, value = (each.permute(1, 2, 0, 3) for each in (query, key, value))
        with sdpa_kernel(self._kernel) if self._kernel else contextlib.nullcontext():
            out = on_this_build(functional.scaled_dot_product_attention)(
                query,
                key,
                value,
                dropout_p=self._dropout * self.training,
                is_causal=True,
                scale=self._scale,
                enable_gqa=query.shape[1] != key.shape[1],
            )
        return out.permute(2, 0, 1, 3).flatten(2)


def _route(logits: Tensor, topk: int, **how: Any) -> tuple[Tensor, Tensor]:
    """Megatron's routing, which has an expert bias for sigmoid scores only, with one for softmax too."""
    if how["score_function"] != "softmax" or how["expert_bias"] is None:
        return moe_utils.topk_routing_with_score_function(logits, topk, **how)
    scores = logits.softmax(-1, dtype=torch.float32)
    biased = scores.detach() + how["expert_bias"]
    if how["group_topk"]:
        _, chosen = moe_utils.group_limited_topk(biased, topk, *biased.shape, how["num_groups"], how["group_topk"])
    else:
        chosen = biased.topk(topk).indices
    routing_map = torch.zeros_like(scores, dtype=torch.bool).scatter(1, chosen, True)
    weights = scores * routing_map
    if not how["use_pre_softmax"]:
        weights = weights / weights.sum(-1, keepdim=True)
    return (weights * (how["scaling_factor"] or 1)).type_as(logits), routing_map
