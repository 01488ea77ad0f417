"""Chooses the attention that a model of `transformers` is built with."""

from typing import Any

from primus.backends.transformers.attention import ATTENTION
from primus.config.schema import RunConfig


def fastest_attention(plain: Any, config: RunConfig, *, unmodified: bool = False) -> str | None:
    """Returns the library's name for the fastest attention that the model can take. None is its default."""
    if not unmodified and config.kernels.attention == "flex" and plain._supports_flex_attn:
        return "flex_attention"  # the library's flex attention has windows, sinks and caps
    if getattr(plain.config.get_text_config(), "attn_logit_softcapping", None):
        return "eager"  # SDPA has no cap on its scores, and some releases of the library drop it in silence
    return ATTENTION if not unmodified and plain._supports_attention_backend and plain._supports_sdpa else None
