"""Lists the architectures whose layers Primus knows, by `model_type`.

To add one, put a line in `ARCHITECTURES`. If its layers differ from a Llama's, give it a `mixer` or a `feed_forward`
function in `variants`, which puts them together from the parts of `Shapes`.
"""

from collections.abc import Collection
from functools import partial

from primus.weights.layers import Attention, Experts, Mlp, Recurrence, variants
from primus.weights.layers.shapes import EXPERT_COUNTS, Architecture, Settings, Shapes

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
_GRANITE = dict(zip(variants.GRANITE_MAMBA.split(), (128, 1, 256, 4, True, False), strict=True))
_GRANITE |= {"mamba_expand": 2, "shared_intermediate_size": 1024, "num_local_experts": 8, "num_experts_per_tok": 2}
_NEMOTRON = dict(zip(variants.NEMOTRON_MAMBA.split(), (128, 8, 128, 4, True, False), strict=True))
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
_qwen3_5 = Architecture(variants.qwen_hybrid, qk_norm="head", switches=_ATTENTION, defaults=_DELTA)
_qwen3_5_moe = _qwen3_5._replace(feed_forward=variants.qwen_experts, ignores=(), defaults=_DELTA | _SHARED)
_gemma = Architecture(norms=4, switches=_ATTENTION, has_windows=True)
_gemma4 = _gemma._replace(
    mixer=variants.gemma4_attention,
    feed_forward=variants.gemma4_feed_forward,
    qk_norm="head",
    refit=variants.refit_gemma4,
)
_glm = Architecture(switches=_INPUTS, joins=("gate_up",), defaults=_GLM)
_deepseek = Architecture(
    Shapes.latent_attention,
    variants.dense_then_experts,
    switches=_ATTENTION,
    ignores=("mlp_layer_types",),
    routes_in_float32=True,
)
_selecting = _deepseek._replace(mixer=Shapes.selecting_attention, ignores=(), refit=variants.refit_dense_layers)

ARCHITECTURES = {
    "llama": Architecture(switches=_BOTH),
    "mistral": _mistral,
    "ministral": _mistral,
    "ministral3": _mistral._replace(defaults=_EIGHT | {"head_dim": 128}),
    "mixtral": _mistral._replace(feed_forward=variants.only_experts, ignores=("moe_intermediate_size",)),
    "mistral4": _deepseek._replace(defaults=_DEEPSEEK_3 | {"first_k_dense_replace": 0}),
    "qwen2": Architecture(biases=("qkv",), has_windows=True, defaults=_UNLESS_SWITCHED),
    "qwen3": _qwen3._replace(defaults=_UNLESS_SWITCHED | {"head_dim": 128}),
    "qwen3_moe": _qwen3._replace(feed_forward=variants.qwen_experts, ignores=("shared_expert_intermediate_size",)),
    "qwen3_next": _qwen3_5_moe._replace(mixer=partial(variants.qwen_hybrid, is_joined=True)),
    "qwen3_5_text": _qwen3_5,
    "qwen3_5_moe_text": _qwen3_5_moe._replace(ignores=("mlp_only_layers", "decoder_sparse_step")),
    "phi3": Architecture(joins=("qkv", "gate_up"), has_windows=True),
    "granite": Architecture(switches=_BOTH),
    "granitemoehybrid": Architecture(
        variants.granite_mixer,
        variants.granite_feed_forward,
        switches=_ATTENTION,
        joins=("gate_up",),
        ignores=("moe_intermediate_size",),
        defaults=_GRANITE,
        refit=variants.refit_granite,
    ),
    "nemotron_h": Architecture(
        variants.nemotron_mixer,
        variants.nemotron_feed_forward,
        norms=1,
        switches={"mlp_bias": ("mlp",)},
        is_gated=False,
        ignores=(),
        routes_in_float32=True,
        defaults=_NEMOTRON,
    ),
    "lfm2": Architecture(
        variants.lfm2_mixer,
        variants.lfm2_feed_forward,
        qk_norm="head",
        defaults=_LFM2 | _LFM2_MLP,
        refit=variants.refit_lfm2,
    ),
    "lfm2_moe": Architecture(
        variants.lfm2_mixer,
        variants.dense_then_experts,
        qk_norm="head",
        ignores=(),
        defaults=_LFM2 | {"num_dense_layers": 2},
        refit=variants.refit_lfm2,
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
        feed_forward=variants.dense_then_experts,
        qk_norm="head",
        switches=_INPUTS,
        ignores=(),
        routes_in_float32=True,
        defaults=_GLM_MOE,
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
        feed_forward=variants.only_experts,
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
    return (variants.qwen_experts if is_like_qwen else variants.dense_then_experts)(shapes, index)


# Older files state `tie_word_embeddings` only if it is false.
ANY_OTHER = Architecture(_any_mixer, _any_feed_forward, has_windows=True, ignores=(), defaults=_TIED)
"""The guess for an architecture that is not in `ARCHITECTURES`."""
