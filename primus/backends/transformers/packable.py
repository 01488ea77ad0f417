"""Tells from a model's config whether its packed documents can be kept apart. This module imports no torch.

A model is packed only if its type is listed here. `tests/backends/transformers/sweep.py` finds the types.
"""

import functools

from primus.config.schema.model import Model
from primus.weights.architectures import HUGGING_FACE, stored_settings, text_section

_ATTENTION_ONLY = """
    afmoe cohere deepseek_v2 deepseek_v3 gemma gemma2 gemma3_text gemma4_text glm4_moe glm_moe_dsa gpt2 gpt_neox gpt_oss
    granite llama llama4_text ministral3 mistral mixtral olmo2 opt phi phi3 phimoe qwen2 qwen2_moe qwen3 qwen3_moe
    smollm3
"""
"""The types whose tokens meet only in attention, and which take positions that start again in each document."""
_WITH_BOUNDS = """
    bamba falcon_h1 granitemoehybrid kimi_linear lara_mini lfm2 lfm2_moe lfm3 mamba2 nemotron_h olmo_hybrid
    qwen3_5_moe_text qwen3_5_text qwen3_next zamba2
"""
"""The types whose recurrent and convolution layers are given the documents' bounds."""
PACKABLE = frozenset(f"{_ATTENTION_ONLY} {_WITH_BOUNDS}".split())


@functools.lru_cache(maxsize=64)
def why_not_kept_apart(model: Model) -> str | None:
    """Returns the reason that the model's packed documents might see each other, or None if they cannot."""
    if model.family != HUGGING_FACE:
        return None
    if model.trust_remote_code:
        return "Primus cannot tell how its own code mixes tokens"
    settings = stored_settings(model)
    kind = text_section(settings).get("model_type") or f"{settings['model_type']}_text"
    if kind not in PACKABLE:
        return f"Primus cannot tell the layers of {settings['model_type']} models where a document ends"
    return None
