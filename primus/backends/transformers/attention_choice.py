"""Chooses the attention that a model of `transformers` is built with."""

import inspect
from typing import Any

from primus.backends.transformers.masks import ATTENTION
from primus.config.schema import RunConfig


def fastest_attention(plain: Any, config: RunConfig, *, unmodified: bool = False) -> str | None:
    """Returns the library's name for the fastest attention that the model can take. None is its default."""
    if not unmodified and (plain._supports_attention_backend or _calls_attention_by_name(plain)):
        return ATTENTION
    # SDPA has no cap on its scores, and some releases of the library drop it in silence.
    return "eager" if getattr(plain.config.get_text_config(), "attn_logit_softcapping", None) else None


def _calls_attention_by_name(model: Any) -> bool:
    """Returns whether the model's layers look their attention up in the library's table. Not all that do say so."""
    forwards = {type(each).forward for each in model.modules()}
    codes = (getattr(inspect.unwrap(each), "__code__", None) for each in forwards)
    return any(code and "ALL_ATTENTION_FUNCTIONS" in code.co_names for code in codes)
