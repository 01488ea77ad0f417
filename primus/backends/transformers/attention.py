"""Primus's attention, as transformers calls it. Its kernels take only the calls that come without a mask."""

from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import AttentionMaskInterface, eager_mask, sdpa_mask

from primus.kernels.attention import attention_kernel
from primus.kernels.packed_attention import packed_kernel

ATTENTION = "primus"
"""The name under which the library knows Primus's attention."""
MASKED_ATTENTION = "primus_masked"
"""The name of Primus's attention with every mask written out, which models that compute with their mask need."""
DOCUMENTS = "primus_positions"
"""The keyword under which a packed sample's positions reach Primus's attention."""


def register_attention(kernel_name: str) -> None:
    """Registers Primus's attention with the library, under both names, to compute with the named kernel."""
    kernel, within_documents = attention_kernel(kernel_name), packed_kernel(kernel_name)

    def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
        if (positions := options.get(DOCUMENTS)) is not None:
            query = _with_temperature_of(positions, module, query)
        is_causal = options.get("is_causal") is not False and getattr(module, "is_causal", True)
        q, k, v = (each.transpose(1, 2) for each in (query, key, value))
        is_plain = attention_mask is None and options.get("position_bias") is None and q.shape[1] == k.shape[1]
        if not (is_causal and is_plain):
            return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
        if positions is not None:
            return within_documents(q, k, v, positions, options.get("scaling")).contiguous(), None
        return kernel(q, k, v, causal=True, scale=options.get("scaling")).contiguous(), None

    for name, mask in ((ATTENTION, sdpa_mask), (MASKED_ATTENTION, eager_mask)):
        transformers.AttentionInterface.register(name, attend)
        AttentionMaskInterface.register(name, mask)


def _with_temperature_of(positions: Tensor, module: Any, query: Tensor) -> Tensor:
    """Returns the queries scaled by their positions in their documents. Llama 4 has used those in the whole sample."""
    if not getattr(module, "attn_temperature_tuning", False) or module.use_rope or query.shape[2] < module.floor_scale:
        return query

    def temperature(places: Tensor) -> Tensor:
        return torch.log1p(torch.floor((places.float() + 1) / module.floor_scale)) * module.attn_scale + 1

    correction = temperature(positions) / temperature(torch.arange(query.shape[2], device=query.device))
    return (query * correction[:, None, :, None]).to(query.dtype)
