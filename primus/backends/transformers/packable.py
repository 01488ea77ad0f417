"""Tells from a model's config whether its packed documents can be kept apart. This module imports no torch.

A model is packed only if its type is listed here. To add one, see that `tests/backends/transformers/sweep.py` finds it
right in AMD's image too, and that no option of its config adds another way of mixing tokens, as Qwen4's does.
"""

import functools

from primus.config.schema.model import Model
from primus.weights.architectures import HUGGING_FACE, stored_settings, text_section

_ATTENTION_ONLY = """
    afmoe apertus apertus1p5_text arcee aria_text axk1 axk2 beam biogpt bitnet bloom codegen cohere cohere2 cohere2_moe
    cwm deepseek_v2 deepseek_v3 deepseek_v32 diffllama doge dory dots1 ergo ernie4_5 ernie4_5_moe exaone exaone4
    exaone_moe falcon flex_olmo flint gemma gemma2 gemma3_text gemma3n_text gemma4_text gemma4_unified_text glm glm4
    glm4_moe glm4_moe_lite glm_moe_dsa gpt-sw3 gpt2 gpt_bigcode gpt_neo gpt_neox gpt_neox_japanese gpt_oss gptj granite
    granite_swa granitemoe granitemoe_swa granitemoeshared helium hunyuan_v1_dense hunyuan_v1_moe hy_v3 hy_v4
    hyperclovax internlm3 iquestcoder jais2 jetmoe kolibri1 laguna llama llama4_text longcat_flash mellum mimo_v2_flash
    minicpm3 minicpm5_moe minimax_m2 ministral ministral3 mistral mistral4 mixtral modernbert-decoder mpt nanochat
    nemotron olmo olmo2 olmo3 olmoe opt param2moe persimmon phi phi3 phi4_multimodal phimoe qwen2 qwen2_moe qwen3
    qwen3_moe qwen3_vl_moe_text qwen3_vl_text sarvam_mla sarvam_moe seed_oss smollm3 solar_open stablelm starcoder2
    vaultgemma xglm youtu
"""
"""The types whose tokens meet only in attention, and which take positions that start again in each document."""
_WITH_BOUNDS = """
    bamba falcon_h1 granitemoehybrid inkling_text kimi_linear lara_mini lfm2 lfm2_moe lfm3 mamba2 nemotron_h olmo_hybrid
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
    if text_section(settings).get("alibi"):  # Falcon's option. It needs a mask for padding, and takes no other.
        return "its ALiBi counts positions from the start of the sample"
    return None
