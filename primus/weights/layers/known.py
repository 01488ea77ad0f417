"""Lists the architectures whose layers Primus knows, by `model_type`.

To add one, put a line in `ARCHITECTURES`. If its layers differ from a Llama's, give it a `mixer` or a `feed_forward`
function that puts them together from the parts of `Shapes`.
"""

import math
from collections.abc import Collection
from dataclasses import replace
from functools import partial

from primus.config.schema.model import Model
from primus.weights.layers import Attention, Experts, Linear, Mlp, Recurrence
from primus.weights.layers.shapes import EXPERT_COUNTS, Architecture, Settings, Shapes

_MAMBA = ("M", "mamba", "linear_attention")
"""What Mamba layers are called in Nemotron-H's pattern, in transformers 5.10, and in later releases."""
_GRANITE_MAMBA = (
    "mamba_n_heads mamba_n_groups mamba_d_state mamba_d_conv mamba_conv_bias mamba_proj_bias"
)
_NEMOTRON_MAMBA = "mamba_num_heads n_groups ssm_state_size conv_kernel use_conv_bias use_bias"


def _dense_then_experts(shapes: Shapes, index: int) -> list[Mlp | Experts]:
    """Builds DeepSeek's feed-forward parts: an MLP in the first layers, and then experts beside any shared ones."""
    moe, stated = shapes.model.moe, shapes.of_layer("mlp_layer_types", index)
    if not moe.n_experts or (stated == "dense" if stated else index < moe.n_dense_layers):
        return [shapes.mlp()]
    shared = shapes.fields.get("n_shared_experts") or 0
    return [shapes.experts(), shapes.mlp(shared * moe.ffn_dim)] if shared else [shapes.experts()]


def _refit_dense_layers(fields: Settings, model: Model, changed: Collection[str]) -> Settings:
    kinds = ["dense" if index < model.moe.n_dense_layers else "sparse" for index in range(model.n_layers)]
    return {"mlp_layer_types": kinds} if "moe.n_dense_layers" in changed else {}


def _only_experts(shapes: Shapes, index: int) -> list[Mlp | Experts]:
    return [shapes.experts()]


def _qwen_experts(shapes: Shapes, index: int) -> list[Mlp | Experts]:
    fields, period = shapes.fields, shapes.fields.get("decoder_sparse_step") or 1
    if not shapes.model.moe.n_experts or index in (fields.get("mlp_only_layers") or ()) or (index + 1) % period:
        return [shapes.mlp()]
    if "shared_expert_intermediate_size" not in fields:
        return [shapes.experts()]
    shared = shapes.mlp(fields["shared_expert_intermediate_size"])
    return [shapes.experts(), replace(shared, linears=(Linear(1, shapes.model.dim), *shared.linears))]  # with its gate


def _qwen_hybrid(shapes: Shapes, index: int, *, is_joined: bool = False) -> Attention | Recurrence:
    stated = shapes.of_layer("layer_types", index)
    if stated == "linear_attention" if stated else (index + 1) % shapes.fields["full_attention_interval"]:
        return shapes.delta_rule(is_joined=is_joined)
    return shapes.attention(index, is_gated=True)


def _granite_mixer(shapes: Shapes, index: int) -> Attention | Recurrence:
    if (shapes.of_layer("layer_types", index) or shapes.of_layer("layers_block_type", index) or "mamba") in _MAMBA:
        return shapes.mamba(_GRANITE_MAMBA, inner=int(shapes.fields["mamba_expand"] * shapes.model.dim))
    return shapes.attention(index)


def _granite_feed_forward(shapes: Shapes, index: int) -> list[Mlp | Experts]:
    shared = shapes.mlp(shapes.fields["shared_intermediate_size"])
    return [shapes.experts(), shared] if shapes.model.moe.n_experts else [shared]


def _refit_granite(fields: Settings, model: Model, changed: Collection[str]) -> Settings:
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


def _nemotron_mixer(shapes: Shapes, index: int) -> Attention | Recurrence | None:
    if (kind := _nemotron_kind(shapes, index)) in _MAMBA:  # peft refuses an adapter on its output projection
        inner = shapes.fields["mamba_num_heads"] * shapes.fields["mamba_head_dim"]
        return shapes.mamba(_NEMOTRON_MAMBA, inner=inner, adapts_output=False)
    return shapes.attention(index) if kind in ("*", "attention", "full_attention") else None


def _nemotron_feed_forward(shapes: Shapes, index: int) -> list[Mlp | Experts]:
    if (kind := _nemotron_kind(shapes, index)) in ("E", "moe"):
        shared = shapes.mlp(shapes.fields["moe_shared_expert_intermediate_size"])
        return [shapes.experts(latent=shapes.fields.get("moe_latent_size")), shared]
    return [shapes.mlp()] if kind in ("-", "mlp") else []


def _lfm2_mixer(shapes: Shapes, index: int) -> Attention | Recurrence:
    stated, attending = shapes.of_layer("layer_types", index), shapes.fields.get("full_attn_idxs")
    is_attention = stated != "conv" if stated else attending is None or index in attending
    return shapes.attention(index) if is_attention else shapes.convolution()


def _lfm2_feed_forward(shapes: Shapes, index: int) -> list[Mlp | Experts]:
    fields = shapes.fields
    hidden = fields.get("block_ff_dim") or shapes.model.ffn_dim
    if fields["block_auto_adjust_ff_dim"]:
        hidden, factor, multiple = 2 * hidden // 3, fields["block_ffn_dim_multiplier"], fields["block_multiple_of"]
        hidden = hidden if factor is None else -(-int(factor * hidden) // multiple) * multiple
    return [shapes.mlp(hidden)]


def _refit_lfm2(fields: Settings, model: Model, changed: Collection[str]) -> Settings:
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


def _gemma4_attention(shapes: Shapes, index: int) -> Attention:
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


def _gemma4_feed_forward(shapes: Shapes, index: int) -> list[Mlp | Experts]:
    fields, dim = shapes.fields, shapes.model.dim
    is_wider = bool(fields.get("use_double_wide_mlp")) and _reuses_keys(shapes, index)
    parts: list[Mlp | Experts] = [shapes.mlp(shapes.model.ffn_dim * (1 + is_wider))]
    if fields.get("enable_moe_block"):  # three more norms, and the router's scales for its input and each expert
        experts = shapes.experts()
        parts.append(replace(experts, others=experts.others + 4 * dim + experts.count, norms=3))
    if width := fields.get("hidden_size_per_layer_input"):  # the layer's own embedding gates a small MLP
        parts.append(Mlp(linears=(Linear(width, dim), Linear(dim, width)), others=dim, hidden=width))
    return parts


def _refit_gemma4(fields: Settings, model: Model, changed: Collection[str]) -> Settings:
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


_ATTENTION: dict[str, tuple[str, ...]] = {"attention_bias": ("qkv", "out")}
_BOTH = _ATTENTION | {"mlp_bias": ("mlp",)}
_INPUTS: dict[str, tuple[str, ...]] = {"attention_bias": ("qkv",)}
_TIED, _EIGHT = {"tie_word_embeddings": True}, {"num_key_value_heads": 8}
_UNLESS_SWITCHED = {"use_sliding_window": False}
_GEMMA = _TIED | {"head_dim": 256}
_GEMMA_2 = _GEMMA | {"attn_logit_softcapping": 50.0, "sliding_window": 4096, "sliding_window_pattern": 2}
_GEMMA_3 = _GEMMA | {"num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 262208}
_GEMMA_3 |= {"sliding_window": 4096, "sliding_window_pattern": 6}
_GEMMA_4 = _GEMMA_3 | {"vocab_size": 262144, "sliding_window": 512, "global_head_dim": 512}
_PER_LAYER = {"vocab_size_per_layer_input": 262144, "hidden_size_per_layer_input": 256}
_GPT_OSS = {"head_dim": 64, "attention_bias": True, "sliding_window": 128, "sliding_window_pattern": 2}
_DELTA = {"head_dim": 256, "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128}
_DELTA |= {"linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32}
_SHARED = {"shared_expert_intermediate_size": 512}
_GRANITE = dict(zip(_GRANITE_MAMBA.split(), (128, 1, 256, 4, True, False), strict=True))
_GRANITE |= {"mamba_expand": 2, "shared_intermediate_size": 1024, "num_local_experts": 8, "num_experts_per_tok": 2}
_NEMOTRON = dict(zip(_NEMOTRON_MAMBA.split(), (128, 8, 128, 4, True, False), strict=True))
_NEMOTRON |= _EIGHT | {"head_dim": 128, "mamba_head_dim": 64, "moe_shared_expert_intermediate_size": 7688}
_LFM2: Settings = _TIED | _EIGHT | {"conv_L_cache": 3}
_LFM2_MLP = {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256}
_GLM = {"head_dim": 128, "num_key_value_heads": 2, "attention_bias": True, "pad_token_id": 151329}
_GLM_MOE = _EIGHT | {"n_shared_experts": 1, "first_k_dense_replace": 1, "use_qk_norm": False}
_LATENT = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_DEEPSEEK_3 = _LATENT | {"n_shared_experts": 1, "first_k_dense_replace": 3}
_GLM_LATENT = _DEEPSEEK_3 | {"qk_nope_head_dim": 192, "v_head_dim": 256}
_INDEXER = {"index_topk": 2048, "index_head_dim": 128}

_mistral = Architecture(has_windows=True, defaults=_EIGHT)
_qwen3 = Architecture(qk_norm="head", switches=_ATTENTION, has_windows=True, defaults=_UNLESS_SWITCHED)
_qwen3_5 = Architecture(_qwen_hybrid, qk_norm="head", switches=_ATTENTION, defaults=_DELTA)
_qwen3_5_moe = _qwen3_5._replace(feed_forward=_qwen_experts, ignores=(), defaults=_DELTA | _SHARED)
_gemma = Architecture(norms=4, switches=_ATTENTION, has_windows=True)
_gemma4 = _gemma._replace(
    mixer=_gemma4_attention, feed_forward=_gemma4_feed_forward, qk_norm="head", refit=_refit_gemma4
)
_glm = Architecture(switches=_INPUTS, joins=("gate_up",), defaults=_GLM)
_deepseek = Architecture(
    Shapes.latent_attention, _dense_then_experts, switches=_ATTENTION, ignores=("mlp_layer_types",)
)
_selecting = _deepseek._replace(mixer=Shapes.selecting_attention, ignores=(), refit=_refit_dense_layers)

ARCHITECTURES = {
    "llama": Architecture(switches=_BOTH),
    "mistral": _mistral,
    "ministral": _mistral,
    "ministral3": _mistral._replace(defaults=_EIGHT | {"head_dim": 128}),
    "mixtral": _mistral._replace(feed_forward=_only_experts, ignores=("moe_intermediate_size",)),
    "mistral4": _deepseek._replace(defaults=_DEEPSEEK_3 | {"first_k_dense_replace": 0}),
    "qwen2": Architecture(biases=("qkv",), has_windows=True, defaults=_UNLESS_SWITCHED),
    "qwen3": _qwen3._replace(defaults=_UNLESS_SWITCHED | {"head_dim": 128}),
    "qwen3_moe": _qwen3._replace(feed_forward=_qwen_experts, ignores=("shared_expert_intermediate_size",)),
    "qwen3_next": _qwen3_5_moe._replace(mixer=partial(_qwen_hybrid, is_joined=True)),
    "qwen3_5_text": _qwen3_5,
    "qwen3_5_moe_text": _qwen3_5_moe._replace(ignores=("mlp_only_layers", "decoder_sparse_step")),
    "phi3": Architecture(joins=("qkv", "gate_up"), has_windows=True),
    "granite": Architecture(switches=_BOTH),
    "granitemoehybrid": Architecture(
        _granite_mixer,
        _granite_feed_forward,
        switches=_ATTENTION,
        joins=("gate_up",),
        ignores=("moe_intermediate_size",),
        defaults=_GRANITE,
        refit=_refit_granite,
    ),
    "nemotron_h": Architecture(
        _nemotron_mixer,
        _nemotron_feed_forward,
        norms=1,
        switches={"mlp_bias": ("mlp",)},
        is_gated=False,
        ignores=(),
        defaults=_NEMOTRON,
    ),
    "lfm2": Architecture(
        _lfm2_mixer, _lfm2_feed_forward, qk_norm="head", defaults=_LFM2 | _LFM2_MLP, refit=_refit_lfm2
    ),
    "lfm2_moe": Architecture(
        _lfm2_mixer,
        _dense_then_experts,
        qk_norm="head",
        ignores=(),
        defaults=_LFM2 | {"num_dense_layers": 2},
        refit=_refit_lfm2,
    ),
    "smollm3": Architecture(switches=_BOTH, defaults=_TIED),
    "olmo2": Architecture(qk_norm="projection", switches=_ATTENTION),
    "gemma": Architecture(switches=_ATTENTION, defaults=_GEMMA),
    "gemma2": _gemma._replace(defaults=_GEMMA_2),
    "gemma3_text": _gemma._replace(qk_norm="head", defaults=_GEMMA_3),
    "gemma4_text": _gemma4._replace(ignores=(), defaults=_GEMMA_4 | _PER_LAYER),
    "gemma4_unified_text": _gemma4._replace(
        ignores=(*EXPERT_COUNTS, "enable_moe_block", *_PER_LAYER), defaults=_GEMMA_4 | {"sliding_window": 1024}
    ),
    "glm": _glm,
    "glm4": _glm._replace(norms=4),
    "glm4_moe": Architecture(
        feed_forward=_dense_then_experts, qk_norm="head", switches=_INPUTS, ignores=(), defaults=_GLM_MOE
    ),
    "glm4_moe_lite": _selecting._replace(
        mixer=Shapes.latent_attention, defaults=_GLM_LATENT | {"q_lora_rank": 768, "first_k_dense_replace": 1}
    ),
    "glm_moe_dsa": _selecting._replace(defaults=_GLM_LATENT | _INDEXER | {"q_lora_rank": 2048, "index_n_heads": 32}),
    "deepseek_v2": _deepseek._replace(switches=_BOTH, defaults=_LATENT | {"n_shared_experts": 2}),
    "deepseek_v3": _deepseek._replace(defaults=_DEEPSEEK_3),
    "kimi_k2": _deepseek._replace(defaults=_DEEPSEEK_3),
    "deepseek_v32": _selecting._replace(defaults=_DEEPSEEK_3 | _INDEXER | {"index_n_heads": 64}),
    "gpt_oss": Architecture(
        feed_forward=_only_experts,
        biases=("mlp", "router"),
        switches=_ATTENTION,
        has_sinks=True,
        has_windows=True,
        ignores=("moe_intermediate_size",),
        defaults=_GPT_OSS,
    ),
    "gpt2": Architecture(
        biases=("qkv", "out", "mlp", "norm"),
        joins=("qkv",),
        is_gated=False,
        learns_positions=True,
        ignores=("intermediate_size", "num_key_value_heads", "head_dim", *EXPERT_COUNTS),
        defaults=_TIED | {"n_positions": 1024},
    ),
}


def _any_mixer(shapes: Shapes, index: int) -> Attention | Recurrence:
    """Guesses a layer's mixer from the fields that it shares with a known architecture."""

    def states(names: Collection[str]) -> bool:
        return all(isinstance(shapes.fields.get(name), int) for name in names)

    if shapes.of_layer("layer_types", index) == "linear_attention" and states(
        _DELTA.keys() - {"full_attention_interval"}
    ):
        return shapes.delta_rule()
    if states(_LATENT.keys() - {"q_lora_rank"}) and "q_lora_rank" in shapes.fields:
        return shapes.latent_attention(index)
    return shapes.attention(index)


def _any_feed_forward(shapes: Shapes, index: int) -> list[Mlp | Experts]:
    is_like_qwen = isinstance(shapes.fields.get("shared_expert_intermediate_size"), int)
    return (_qwen_experts if is_like_qwen else _dense_then_experts)(shapes, index)


# Older files state `tie_word_embeddings` only if it is false.
ANY_OTHER = Architecture(_any_mixer, _any_feed_forward, has_windows=True, ignores=(), defaults=_TIED)
"""The guess for an architecture that is not in `ARCHITECTURES`."""
