"""Puts together the layers of the architectures that differ from a Llama, and refits their configs."""

import math
from collections.abc import Collection
from dataclasses import replace

from primus.config.schema.model import Model
from primus.weights.layers import Attention, Experts, Linear, Mlp, Recurrence
from primus.weights.layers.shapes import Settings, Shapes

_MAMBA = ("M", "mamba", "linear_attention")
"""What Mamba layers are called in Nemotron-H's pattern, in transformers 5.10, and in later releases."""
GRANITE_MAMBA = "mamba_n_heads mamba_n_groups mamba_d_state mamba_d_conv mamba_conv_bias mamba_proj_bias"
NEMOTRON_MAMBA = "mamba_num_heads n_groups ssm_state_size conv_kernel use_conv_bias use_bias"


def dense_then_experts(shapes: Shapes, index: int) -> list[Mlp | Experts]:
    """Builds DeepSeek's feed-forward parts: an MLP in the first layers, and then experts beside any shared ones."""
    moe, stated = shapes.model.moe, shapes.of_layer("mlp_layer_types", index)
    if not moe.n_experts or (stated == "dense" if stated else index < moe.n_dense_layers):
        return [shapes.mlp()]
    shared = shapes.fields.get("n_shared_experts") or 0
    return [shapes.experts(), shapes.mlp(shared * moe.ffn_dim)] if shared else [shapes.experts()]


def refit_dense_layers(fields: Settings, model: Model, changed: Collection[str]) -> Settings:
    kinds = ["dense" if index < model.moe.n_dense_layers else "sparse" for index in range(model.n_layers)]
    return {"mlp_layer_types": kinds} if "moe.n_dense_layers" in changed else {}


def only_experts(shapes: Shapes, index: int) -> list[Mlp | Experts]:
    return [shapes.experts()]


def qwen_experts(shapes: Shapes, index: int) -> list[Mlp | Experts]:
    fields, period = shapes.fields, shapes.fields.get("decoder_sparse_step") or 1
    if not shapes.model.moe.n_experts or index in (fields.get("mlp_only_layers") or ()) or (index + 1) % period:
        return [shapes.mlp()]
    if "shared_expert_intermediate_size" not in fields:
        return [shapes.experts()]
    shared = shapes.mlp(fields["shared_expert_intermediate_size"])
    return [shapes.experts(), replace(shared, linears=(Linear(1, shapes.model.dim), *shared.linears))]  # with its gate


def qwen_hybrid(shapes: Shapes, index: int, *, is_joined: bool = False) -> Attention | Recurrence:
    stated = shapes.of_layer("layer_types", index)
    if stated == "linear_attention" if stated else (index + 1) % shapes.fields["full_attention_interval"]:
        return shapes.delta_rule(is_joined=is_joined)
    return shapes.attention(index, is_gated=True)


def granite_mixer(shapes: Shapes, index: int) -> Attention | Recurrence:
    if (shapes.of_layer("layer_types", index) or shapes.of_layer("layers_block_type", index) or "mamba") in _MAMBA:
        return shapes.mamba(GRANITE_MAMBA, inner=int(shapes.fields["mamba_expand"] * shapes.model.dim))
    return shapes.attention(index)


def granite_feed_forward(shapes: Shapes, index: int) -> list[Mlp | Experts]:
    shared = shapes.mlp(shapes.fields["shared_intermediate_size"])
    return [shapes.experts(), shared] if shapes.model.moe.n_experts else [shared]


def refit_granite(fields: Settings, model: Model, changed: Collection[str]) -> Settings:
    """Keeps Mamba's heads as wide together as its class requires, and gives `model.ffn_dim` to the shared MLP."""
    follow: Settings = {"shared_intermediate_size": model.ffn_dim} if "ffn_dim" in changed else {}
    if "dim" in changed and isinstance(fields.get("mamba_d_head"), int):
        inner = int(fields["mamba_expand"] * model.dim)
        size = math.gcd(inner, fields["mamba_d_head"])
        follow |= {"mamba_d_head": size, "mamba_n_heads": inner // size}
        follow["mamba_n_groups"] = math.gcd(fields["mamba_n_groups"], inner // size)
    return follow


def _nemotron_kind(shapes: Shapes, index: int) -> str:
    names = ("layers_block_type", "layer_types", "hybrid_override_pattern")
    return next(filter(None, (shapes.of_layer(name, index) for name in names)), "M")


def nemotron_mixer(shapes: Shapes, index: int) -> Attention | Recurrence | None:
    if (kind := _nemotron_kind(shapes, index)) in _MAMBA:  # peft refuses an adapter on its output projection
        inner = shapes.fields["mamba_num_heads"] * shapes.fields["mamba_head_dim"]
        return shapes.mamba(NEMOTRON_MAMBA, inner=inner, adapts_output=False)
    return shapes.attention(index) if kind in ("*", "attention", "full_attention") else None


def nemotron_feed_forward(shapes: Shapes, index: int) -> list[Mlp | Experts]:
    if (kind := _nemotron_kind(shapes, index)) in ("E", "moe"):
        shared = shapes.mlp(shapes.fields["moe_shared_expert_intermediate_size"])
        return [shapes.experts(latent=shapes.fields.get("moe_latent_size")), shared]
    return [shapes.mlp()] if kind in ("-", "mlp") else []


def lfm2_mixer(shapes: Shapes, index: int) -> Attention | Recurrence:
    stated, attending = shapes.of_layer("layer_types", index), shapes.fields.get("full_attn_idxs")
    is_attention = stated != "conv" if stated else attending is None or index in attending
    return shapes.attention(index) if is_attention else shapes.convolution()


def lfm2_feed_forward(shapes: Shapes, index: int) -> list[Mlp | Experts]:
    fields = shapes.fields
    hidden = fields.get("block_ff_dim") or shapes.model.ffn_dim
    if fields["block_auto_adjust_ff_dim"]:
        hidden, factor, multiple = 2 * hidden // 3, fields["block_ffn_dim_multiplier"], fields["block_multiple_of"]
        hidden = hidden if factor is None else -(-int(factor * hidden) // multiple) * multiple
    return [shapes.mlp(hidden)]


def refit_lfm2(fields: Settings, model: Model, changed: Collection[str]) -> Settings:
    """Sets the older names of two sizes too, since its class prefers them."""
    older = {"block_ff_dim": ("ffn_dim", model.ffn_dim), "tie_embedding": ("tie_embeddings", model.tie_embeddings)}
    return {name: value for name, (key, value) in older.items() if name in fields and key in changed}


def _reuses_keys(shapes: Shapes, index: int) -> bool:
    return index >= shapes.model.n_layers - (shapes.fields.get("num_kv_shared_layers") or 0)


def _global_sizes(fields: Settings) -> Settings:
    """Returns the fields that differ in Gemma 4's layers of full attention."""
    if by_layer := fields.get("per_layer_config"):  # newer releases save them so
        return dict(next(iter(by_layer.values())))
    heads = fields.get("num_global_key_value_heads") if fields.get("attention_k_eq_v") else None
    size = {} if "per_layer_config" in fields else {"head_dim": fields["global_head_dim"]}
    return size | ({"num_key_value_heads": heads} if heads else {})


def gemma4_attention(shapes: Shapes, index: int) -> Attention:
    """Builds attention whose global layers have other heads, and may take their values from their keys' projection."""
    is_global = not shapes.window(index) or index == shapes.model.n_layers - 1
    own = _global_sizes(shapes.fields) if is_global else {}
    built = shapes.attention(index, size=own.get("head_dim", 0), kv_heads=own.get("num_key_value_heads", 0))
    (query, key, value, out), window = built.linears, None if is_global else built.window
    if _reuses_keys(shapes, index):
        return replace(
            built, linears=(query, out), others=built.key, normed=query.rows, window=window, shares_keys=True
        )
    linears = (query, key, out) if is_global and shapes.fields.get("attention_k_eq_v") else built.linears
    return replace(built, linears=linears, normed=built.normed + value.rows, window=window)


def gemma4_feed_forward(shapes: Shapes, index: int) -> list[Mlp | Experts]:
    fields, dim = shapes.fields, shapes.model.dim
    is_wider = bool(fields.get("use_double_wide_mlp")) and _reuses_keys(shapes, index)
    parts: list[Mlp | Experts] = [shapes.mlp(shapes.model.ffn_dim * (1 + is_wider))]
    if fields.get("enable_moe_block"):  # three more norms, and the router's scales for its input and each expert
        experts = shapes.experts()
        parts.append(replace(experts, others=experts.others + 4 * dim + experts.count, norms=3))
    if width := fields.get("hidden_size_per_layer_input"):  # the layer's own embedding gates a small MLP
        parts.append(Mlp(linears=(Linear(width, dim), Linear(dim, width)), others=dim, hidden=width))
    return parts


def refit_gemma4(fields: Settings, model: Model, changed: Collection[str]) -> Settings:
    """Keeps the last layer global, as its class would, and fits the global layers and the layers' own embeddings."""
    follow: Settings = {"vocab_size_per_layer_input": model.vocab_size} if "vocab_size" in changed else {}
    own = _global_sizes(fields)
    if heads := own.get("num_key_value_heads"):
        own["num_key_value_heads"] = follow["num_global_key_value_heads"] = math.gcd(heads, model.n_heads)
    if kinds := fields.get("layer_types"):
        follow["layer_types"] = kinds = [*kinds[:-1], "full_attention"]
        if fields.get("per_layer_config"):
            follow["per_layer_config"] = {str(at): own for at, kind in enumerate(kinds) if kind == "full_attention"}
    return follow
