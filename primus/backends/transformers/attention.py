"""Primus's attention, as transformers calls it."""

from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from primus.backends.transformers.masks import ATTENTION, MASKED_ATTENTION, register_masks
from primus.kernels.attention import causal_kernel
from primus.kernels.attention_band import Band
from primus.kernels.attention_masked import masked_attention
from primus.kernels.ulysses import ULYSSES, mixed_by_heads


class _Layer(NamedTuple):
    """What the library's SDPA reads of an attention layer. Under context parallelism, a rank has other groups."""

    num_key_value_groups: int
    is_causal: bool


def register_attention(kernel_name: str) -> None:
    """Registers Primus's attention with the library, under both names, to compute with the named kernel."""
    kernel = causal_kernel(kernel_name)

    def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
        is_causal = options.get("is_causal") is not False and getattr(module, "is_causal", True)
        has_tensors = options.get("position_bias") is not None or options.get("sinks") is not None

        def whole_samples(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
            mask = Band() if attention_mask is None and is_causal else attention_mask
            if isinstance(mask, Band) and q.shape[1] == k.shape[1] and not has_tensors:
                return kernel(q, k, v, mask, options.get("scaling"), sinks, options.get("softcap") or 0.0)
            return _under_mask(q, k, v, attention_mask, sinks, is_causal, options)

        heads = [each.transpose(1, 2) for each in (_with_temperature(module, query, attention_mask), key, value)]
        return mixed_by_heads(module, whole_samples, heads, [options.get("s_aux")]).contiguous(), None

    register_masks()
    for name in (ATTENTION, MASKED_ATTENTION):
        transformers.AttentionInterface.register(name, attend)


def _under_mask(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, sinks: Tensor | None, is_causal: bool, options: dict[str, Any]
) -> Tensor:
    """Attends under a mask as a tensor. The heads and the result are `[batch, tokens, heads, size]`."""
    query, key, value = (each.transpose(1, 2) for each in (q, k, v))
    if isinstance(mask, Band):
        mask = mask.written_out(len(query), query.shape[2], query.device)
    sinks = options.get("sinks") if sinks is None else sinks.view(-1, 1, 1)  # the first are each token's own
    cap = options.get("softcap") or 0.0
    if sinks is None and not cap:  # SDPA has neither, and some releases of the library drop both in silence
        layer: Any = _Layer(query.shape[1] // key.shape[1], is_causal)
        return sdpa_attention_forward(layer, query, key, value, mask, **options)[0]
    if mask is None and is_causal and query.shape[2] > 1:
        mask = query.new_ones(query.shape[2], key.shape[2], dtype=torch.bool).tril()
    if (bias := options.get("position_bias")) is not None:
        lowest = torch.finfo(bias.dtype).min
        mask = bias if mask is None else bias.where(mask, lowest) if mask.dtype == torch.bool else bias + mask
    return masked_attention(query, key, value, mask, options.get("scaling"), sinks, cap).transpose(1, 2)


def _with_temperature(module: Any, query: Tensor, mask: Any) -> Tensor:
    """Returns the queries scaled by their positions in their documents. Llama 4 has used their places in its input."""
    if not getattr(module, "attn_temperature_tuning", False) or module.use_rope:
        return query
    positions, tokens = mask.positions if isinstance(mask, Band) else None, query.shape[2]
    if (ulysses := getattr(module, ULYSSES, None)) is not None:
        whole = torch.arange(tokens * ulysses.size, device=query.device)[None]
        positions = ulysses.split(whole if positions is None else positions)
    elif positions is None or tokens < module.floor_scale:
        return query

    def temperature(places: Tensor) -> Tensor:
        return torch.log1p(torch.floor((places.float() + 1) / module.floor_scale)) * module.attn_scale + 1

    correction = temperature(positions) / temperature(torch.arange(tokens, device=query.device))
    return (query * correction[:, None, :, None]).to(query.dtype)
