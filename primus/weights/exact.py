"""Tells whether a `config.json` describes a model that TorchTitan and Megatron build exactly, and with which keys."""

from typing import Any

from primus.config.convert import format_value, updated
from primus.config.schema import Config
from primus.config.schema.model import Model
from primus.errors import Refusal
from primus.weights.architectures import Settings, architecture_of
from primus.weights.context import rope_of
from primus.weights.hf_config import KEYS, differences, hf_config, stated_fields

_FAMILIES = {"llama": "llama3", "qwen3": "qwen3", "qwen3_moe": "qwen3"}
_FAMILIES |= dict.fromkeys(("deepseek_v2", "deepseek_v3"), "deepseek_v3")
_NO_BEARING = {
    *("architectures", "auto_map", "transformers_version", "transformers.js_config", "is_llama_config", "use_cache"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "initializer_range", "max_position_embeddings"),
    *("pretraining_tp", "rope_parameters", "unsloth_fixed", "unsloth_version"),
    *("sliding_window", "max_window_layers"),  # they do nothing without `use_sliding_window`
    *("router_aux_loss_coef", "aux_loss_alpha", "seq_aux"),  # they weigh a loss
    *("num_nextn_predict_layers", "num_mtp_layers", "ep_size"),  # transformers ignores them too
}
"""The fields that change nothing in the logits."""
_USUAL = {
    **dict.fromkeys(("attention_bias", "mlp_bias", "use_sliding_window", "output_router_logits"), False),
    **{"hidden_act": "silu", "tie_word_embeddings": False, "attention_dropout": 0, "rope_interleaved": False},
    **{"decoder_sparse_step": 1, "mlp_only_layers": [], "moe_layer_freq": 1, "rope_interleave": True},
}
"""The value that a field has if a config leaves it out."""


class Inexact(Exception):
    """Raised for a model that Primus's built-in families cannot reproduce. Its text says why."""


def exact_keys(settings: Settings) -> dict[str, Any]:
    """Returns the keys of `model` that give the same logits as the config, or raises `Inexact`.

    A field that is not known here counts as a difference.
    """
    if (kind := settings["model_type"]) not in _FAMILIES:
        raise Inexact(f"it is a {kind} model")
    theirs = _comparable(settings)
    try:
        keys = _keys(theirs)
        config = updated(Config(), keys)
        written = hf_config(config)
    except (Refusal, KeyError, TypeError):
        raise Inexact("it has sizes or a rotary embedding that only transformers has") from None
    ours = _USUAL | _implied(config.model) | written | rope_of(written)
    stated = [name for name in theirs | written if name not in _NO_BEARING]
    reasons = [
        f"its {name} is {format_value(theirs.get(name))}" for name in stated if ours.get(name) != theirs.get(name)
    ]
    if reasons := reasons or [*differences(config.model), *_unbuilt(config.model)]:
        raise Inexact(reasons[0])
    return keys


def _comparable(settings: Settings) -> Settings:
    """Returns the fields in one canonical form, with the defaults of transformers filled in."""
    kind, fields = settings["model_type"], stated_fields(settings)
    usual = {"num_key_value_heads": fields.get("num_attention_heads")} if kind == "llama" else {}
    if _FAMILIES[kind] != "deepseek_v3" and fields.get("num_attention_heads"):
        usual |= {"head_dim": fields["hidden_size"] // fields["num_attention_heads"]} | architecture_of(
            settings
        ).defaults
    if kind == "deepseek_v3":
        usual |= {"topk_method": "noaux_tc"}
    return _USUAL | usual | fields | rope_of(fields)


def _keys(fields: Settings) -> dict[str, Any]:
    kind, rope = fields["model_type"], fields["rope_scaling"]
    keys = {KEYS[name]: fields[name] for name in KEYS.keys() & fields.keys() - {"rope_scaling"}}
    keys["model.family"] = family = _FAMILIES[kind]
    if rope != 1:
        keys["model.rope_scaling"], keys["model.rope_original_len"] = (
            rope["factor"],
            rope["original_max_position_embeddings"],
        )
    if family == "deepseek_v3":
        keys |= {"model.mla.yarn": rope != 1} | ({"model.mla.yarn_mscale": rope["mscale"]} if rope != 1 else {})
        keys |= {"model.head_dim": None, "model.moe.score": "sigmoid" if kind == "deepseek_v3" else "softmax"}
    if kind == "deepseek_v2":
        keys["model.moe.group_score"] = "best"
    if family == "llama3" and fields["head_dim"] * fields["num_attention_heads"] == fields["hidden_size"]:
        keys["model.head_dim"] = None
    if fields["num_key_value_heads"] == fields["num_attention_heads"]:
        keys["model.n_kv_heads"] = None
    return keys


def _implied(model: Model) -> Settings:
    """Returns the fields that some configs state, and that others leave to follow from the rest."""
    if model.has_latent_attention:
        heads = {"head_dim": model.mla.rope_head_dim, "qk_head_dim": model.head_sizes[0]}
        return heads | {"scoring_func": model.moe.score}
    return {"layer_types": ["full_attention"] * model.n_layers}


def _unbuilt(model: Model) -> list[str]:
    """Returns the reasons that TorchTitan and Megatron cannot build a model whose keys are otherwise exact."""
    obstacles = {
        "its heads are not as wide together as its hidden_size": model.family == "llama3" and model.head_dim,
        "its latent attention has fewer key-value heads": model.has_latent_attention and model.n_kv_heads,
    }
    return [reason for reason, holds in obstacles.items() if holds]
