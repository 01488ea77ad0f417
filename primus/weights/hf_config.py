"""Writes a model's shape as a `config.json` of `transformers`, and finds where the two would compute differently."""

from operator import attrgetter
from typing import Any

from primus.config.schema import Config
from primus.config.schema.model import Model
from primus.errors import Refusal
from primus.weights.architectures import HUGGING_FACE, resized_settings
from primus.weights.context import with_context, yarn_of

KEYS = {
    "hidden_size": "model.dim",
    "num_hidden_layers": "model.n_layers",
    "num_attention_heads": "model.n_heads",
    "num_key_value_heads": "model.n_kv_heads",
    "head_dim": "model.head_dim",
    "intermediate_size": "model.ffn_dim",
    "vocab_size": "model.vocab_size",
    "tie_word_embeddings": "model.tie_embeddings",
    "rms_norm_eps": "model.norm_eps",
    "rope_theta": "model.rope_theta",
    "rope_scaling": "model.rope_scaling",
    "num_experts": "model.moe.n_experts",
    "n_routed_experts": "model.moe.n_experts",
    "n_shared_experts": "model.moe.n_shared",
    "num_experts_per_tok": "model.moe.top_k",
    "moe_intermediate_size": "model.moe.ffn_dim",
    "first_k_dense_replace": "model.moe.n_dense_layers",
    "norm_topk_prob": "model.moe.normalize",
    "routed_scaling_factor": "model.moe.scale",
    "n_group": "model.moe.n_groups",
    "topk_group": "model.moe.top_groups",
    "q_lora_rank": "model.mla.q_rank",
    "kv_lora_rank": "model.mla.kv_rank",
    "qk_nope_head_dim": "model.mla.nope_head_dim",
    "qk_rope_head_dim": "model.mla.rope_head_dim",
    "v_head_dim": "model.mla.v_head_dim",
}
"""Each field of `config.json` that has a key of its own in Primus."""
_ROUTING = ("num_experts_per_tok", "moe_intermediate_size", "norm_topk_prob")
EXPERT_BIAS = "e_score_correction_bias"
_LATENT_NORM_EPS = 1e-6
_GROUP_SCORES = {"best": "best score", "best_two": "two best scores"}


def hf_config(config: Config) -> dict[str, Any]:
    """Returns the model's `config.json`, in the older form that most files on the Hub have and transformers still
    reads."""
    model = config.model
    if model.family == HUGGING_FACE:
        return with_context(resized_settings(model), model)
    specific = _deepseek(config) if model.has_latent_attention else _grouped_query(model)
    extended = int(model.rope_scaling * model.rope_original_len) if specific["rope_scaling"] else 0
    sizes = _fields(model, "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "vocab_size")
    return (specific | sizes | _fields(model, "tie_word_embeddings", "rms_norm_eps", "rope_theta")) | {
        "num_key_value_heads": model.kv_heads,
        "hidden_act": "silu",
        "attention_bias": False,
        "max_position_embeddings": max(config.train.seq_len, extended, model.context_len or 0),
    }


def stated_fields(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields that are not null, with the number of experts under the name that `hf_config` gives it.

    transformers 5 saves that number under another name.
    """
    fields = {name: value for name, value in settings.items() if value is not None}
    if "num_local_experts" in fields:
        name = "num_experts" if "qwen3" in str(fields.get("model_type")) else "n_routed_experts"
        fields[name] = fields.pop("num_local_experts")
    return fields


def has_expert_bias(model: Model) -> bool:
    """Returns whether the model's `transformers` class has a routing bias. Only sigmoid-routed DeepSeek V3 does."""
    return model.has_latent_attention and model.moe.score == "sigmoid"


def differences(model: Model) -> list[str]:
    """Returns the ways in which `transformers` would compute something else from the same weights."""
    moe, found = model.moe, []
    if model.has_latent_attention and model.norm_eps != _LATENT_NORM_EPS:
        found.append(f"its latent attention's norms use an epsilon of {_LATENT_NORM_EPS}, not {model.norm_eps}")
    if not model.n_moe_layers or model.family == HUGGING_FACE:
        return found
    if moe.n_groups > 1 and not (model.has_latent_attention and has_expert_bias(model) == (moe.group_score != "best")):
        found.append(
            f"its class for this model does not choose groups of experts by their {_GROUP_SCORES[moe.group_score]}"
        )
    if has_expert_bias(model):
        return found
    if moe.bias_rate:
        found.append("its class for this model has no expert bias, so some tokens would go to other experts")
    if model.has_latent_attention and moe.normalize:
        found.append("its softmax-routed DeepSeek does not normalise the chosen scores")
    if not model.has_latent_attention and (moe.score != "softmax" or moe.scale != 1):
        found.append("its Qwen3 routes by unscaled softmax only")
    return found


def _grouped_query(model: Model) -> dict[str, Any]:
    """Returns the fields that are particular to a Llama or a Qwen3."""
    fields: dict[str, Any] = {"head_dim": model.head_size, "rope_scaling": None}
    if model.architecture == "llama3":
        if model.rope_scaling != 1:
            fields["rope_scaling"] = {
                "rope_type": "llama3",
                "factor": model.rope_scaling,
                "original_max_position_embeddings": model.rope_original_len,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
            }
        return _named("llama", "Llama") | fields
    if model.rope_scaling != 1:
        fields["rope_scaling"] = yarn_of(model)
    if not model.n_moe_layers:
        return _named("qwen3", "Qwen3") | fields
    if model.moe.n_shared:
        raise Refusal("transformers has no Qwen3 with shared experts. Use model.moe.n_shared=0.")
    return _named("qwen3_moe", "Qwen3Moe") | fields | _fields(model, *_ROUTING, "num_experts")


def _deepseek(config: Config) -> dict[str, Any]:
    model, moe, mla = config.model, config.model.moe, config.model.mla
    if model.n_moe_layers and not moe.n_shared:
        raise Refusal("transformers has no DeepSeek without shared experts. Use model.moe.n_shared=1 or more.")
    yarn = yarn_of(model) | {
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "mscale": mla.yarn_mscale,
        "mscale_all_dim": mla.yarn_mscale,
    }
    name = _named("deepseek_v3", "DeepseekV3") if has_expert_bias(model) else _named("deepseek_v2", "DeepseekV2")
    groups = _fields(model, "n_routed_experts", "n_shared_experts", "routed_scaling_factor", "n_group", "topk_group")
    attention = _fields(model, "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    by_softmax = "group_limited_greedy" if moe.n_groups > 1 else "greedy"
    return (name | _fields(model, *_ROUTING) | groups | attention) | {
        "rope_scaling": yarn if config.uses_yarn else None,
        "first_k_dense_replace": model.n_layers - model.n_moe_layers,
        "topk_method": "noaux_tc" if has_expert_bias(model) else by_softmax,
        "q_lora_rank": mla.q_rank or None,
    }


def _fields(model: Model, *names: str) -> dict[str, Any]:
    return {name: attrgetter(KEYS[name].removeprefix("model."))(model) for name in names}


def _named(model_type: str, prefix: str) -> dict[str, Any]:
    return {"model_type": model_type, "architectures": [f"{prefix}ForCausalLM"]}
