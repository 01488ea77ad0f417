"""The catalogue of tiny models: one of each family that the manual's table lists, in the form in which it is published.

Each has every kind of layer that its family has, and windows that a short conversation passes. Heads, groups and
experts come in even numbers, so that two ranks can share them. All of them can be written by transformers 5.10 too.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers

from primus.backends.transformers.mamba import scan_in_one_chunk
from tests.support.published_models import write_published
from tests.support.tiny_models import LATENT, SIZES

WINDOW = 8
"""The length of every window, chunk and threshold."""


@dataclass(frozen=True)
class Family:
    title: str
    kind: str
    """The `model_type` of its config."""
    fields: dict = field(default_factory=dict)
    """What its language model's config has beyond `published_models.py` and `tiny_models.py`."""
    has_experts: bool = False
    is_recurrent: bool = False
    """Whether it has recurrent or convolution layers."""


_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN_EXPERTS = _ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 32, "router_aux_loss_coef": 0.1}
_DELTA_RULE = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
_DELTA_RULE |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
_DELTA_RULE |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_GRANITE = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32, "router_aux_loss_coef": 0.1}
_GRANITE |= {"position_embedding_type": "nope", "tie_word_embeddings": True, "logits_scaling": 2.0}
_GRANITE |= {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.125}
_NEMOTRON = _ROUTED | {"layers_block_type": ["mamba", "moe", "attention", "mlp"], "num_hidden_layers": 4, "n_groups": 2}
_NEMOTRON |= {"n_routed_experts": 4, "moe_shared_expert_intermediate_size": 32, "routed_scaling_factor": 2.5}
_LLAMA_4 = {"num_local_experts": 4, "intermediate_size": 32, "moe_layers": [1], "interleave_moe_layer_step": 2}
_LLAMA_4 |= {"no_rope_layers": [1, 0], "attention_chunk_size": WINDOW, "floor_scale": WINDOW, "attn_scale": 1.0}
_LENGTH = {"original_max_position_embeddings": 3 * WINDOW}
_LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
_GEMMA_4 = {"global_head_dim": 32, "final_logit_softcapping": 3.0, "hidden_size_per_layer_input": 16}
_SHARED_KEYS = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
_SHARED_KEYS |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
_GEMMA_EXPERTS |= {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 2}
_SELECTION = {"index_topk": WINDOW, "index_n_heads": 32, "index_head_dim": 16}

FAMILIES = {
    "llama": Family("Llama", "llama"),
    "llama4": Family("Llama 4", "llama4", _LLAMA_4, has_experts=True),
    "qwen3_moe": Family("Qwen3-MoE", "qwen3_moe", {"norm_topk_prob": True}, has_experts=True),
    "qwen3_next": Family("Qwen3-Next", "qwen3_next", _DELTA_RULE | _QWEN_EXPERTS, has_experts=True, is_recurrent=True),
    "qwen3_5": Family("Qwen3.5", "qwen3_5", _DELTA_RULE, is_recurrent=True),
    "qwen3_5_moe": Family(
        "Qwen3.5-MoE", "qwen3_5_moe", _DELTA_RULE | _QWEN_EXPERTS, has_experts=True, is_recurrent=True
    ),
    "granitemoehybrid": Family("Granite 4.0-H", "granitemoehybrid", _GRANITE, has_experts=True, is_recurrent=True),
    "nemotron_h": Family("Nemotron-H", "nemotron_h", _NEMOTRON, has_experts=True, is_recurrent=True),
    "lfm2": Family("LFM2", "lfm2", {"full_attn_idxs": [1], "block_multiple_of": 16}, is_recurrent=True),
    "mistral3": Family("Mistral 3", "mistral3"),
    "mixtral": Family("Mixtral", "mixtral", has_experts=True),
    "gpt_oss": Family("GPT-OSS", "gpt_oss", has_experts=True),
    "deepseek_v3": Family("DeepSeek V3", "deepseek_v3", {"n_group": 2}, has_experts=True),
    "kimi_k2": Family("Kimi K2", "kimi_k2", has_experts=True),
    "gemma2": Family("Gemma 2", "gemma2"),
    "gemma3": Family("Gemma 3", "gemma3"),
    "gemma4": Family("Gemma 4", "gemma4", _GEMMA_4 | _SHARED_KEYS),
    "gemma4_moe": Family("Gemma 4 with experts", "gemma4", _GEMMA_4 | _GEMMA_EXPERTS, has_experts=True),
    "glm4_moe": Family("GLM-4.5", "glm4_moe", _ROUTED | {"use_qk_norm": True}, has_experts=True),
    "glm_moe_dsa": Family("GLM-5", "glm_moe_dsa", LATENT | _SELECTION, has_experts=True),
    "phi3": Family("Phi-3", "phi3", _LENGTH | {"rope_parameters": _LONGROPE | _LENGTH}),
}
OTHERS = {"jamba": Family("Jamba", "jamba", {"intermediate_size": 32}, has_experts=True, is_recurrent=True)}
"""A family whose documents cannot be kept apart."""


def write_family(folder, name, **fields):
    """Writes the family's tiny model with a chat tokenizer. `fields` change its language model's config."""
    family = (FAMILIES | OTHERS)[name]
    fields = family.fields | fields
    if family.kind == "glm_moe_dsa":  # transformers 5.10 would make the first three layers dense, whatever it is told
        layers = range((SIZES | fields)["num_hidden_layers"])
        kinds = ["dense" if layer < fields["first_k_dense_replace"] else "sparse" for layer in layers]
        fields = {"mlp_layer_types": kinds} | fields
    return write_published(Path(folder), family.kind, **fields)


def load_in_own_class(folder, attention="eager"):
    """Loads a model in the class that its config names, which may be a multimodal wrapper, in float32."""
    settings = json.loads(Path(folder, "config.json").read_text())
    own = getattr(transformers, settings["architectures"][0])
    if (kind := settings["model_type"]) not in transformers.CONFIG_MAPPING:
        kind = own.config_class.model_type  # transformers converts Kimi K2's tensors only as DeepSeek V3's
    config = transformers.CONFIG_MAPPING[kind].from_pretrained(folder)
    config.model_type = kind
    model = own.from_pretrained(folder, config=config, attn_implementation=attention, dtype=torch.float32)
    scan_in_one_chunk(model, SIZES["max_position_embeddings"])  # transformers 5.10 joins Nemotron-H's chunks wrongly
    return model.eval()
