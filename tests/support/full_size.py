"""The sizes of published models, as configs without weights."""

import json
from pathlib import Path


def _sizes(kind, dim, layers, heads, kv_heads, ffn_dim, vocab_size, **others):
    sizes = {"hidden_size": dim, "num_hidden_layers": layers, "num_attention_heads": heads, "vocab_size": vocab_size}
    sizes |= {"num_key_value_heads": kv_heads, "intermediate_size": ffn_dim, "max_position_embeddings": 131072}
    return {"model_type": kind, "rope_theta": 1e6} | sizes | others


def _routed(count, top_k, width, name="n_routed_experts"):
    return {name: count, "num_experts_per_tok": top_k, "moe_intermediate_size": width}


def _gemma(period, layers, **others):
    kinds = (["sliding_attention"] * (period - 1) + ["full_attention"]) * (layers // period)
    return {"layer_types": kinds, "head_dim": 256, "global_head_dim": 512, "final_logit_softcapping": 30.0} | others


_QWEN = {"layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 16, "linear_num_value_heads": 48}
_GRANITE = {"layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4, "position_embedding_type": "nope"}
_GRANITE |= {"mamba_n_heads": 128, "mamba_d_head": 64, "mamba_d_state": 128, "tie_word_embeddings": True}
_GRANITE |= {"num_local_experts": 72, "num_experts_per_tok": 10, "shared_intermediate_size": 1536}
_NEMOTRON = {"hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME", "mamba_num_heads": 64}
_NEMOTRON |= _routed(128, 6, 1856) | {"moe_shared_expert_intermediate_size": 3712}
_LFM2 = _routed(32, 4, 1792, "num_experts")
_LFM2 |= {"layer_types": ["full_attention" if at in (2, 6, 10, 14, 18, 21) else "conv" for at in range(24)]}
_GLOBAL = {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "sliding_window": 1024}
_GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
_GEMMA_EXPERTS |= _gemma(6, 30, num_global_key_value_heads=2, **_GLOBAL)
_PER_LAYER = _gemma(5, 35, num_kv_shared_layers=20, use_double_wide_mlp=True)
_GLM = _routed(128, 8, 1408) | {"head_dim": 128, "attention_bias": True}
_NEXT = _routed(512, 10, 512, "num_experts") | {"shared_expert_intermediate_size": 512}
_KIMI = _routed(384, 8, 2048) | {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}

CONFIGS = {
    "qwen3.5-27b": _sizes("qwen3_5_text", 5120, 64, 24, 4, 17408, 248320, **_QWEN),
    "qwen3.5-35b-a3b": _sizes("qwen3_5_moe_text", 2048, 40, 16, 2, 512, 248320, **_routed(256, 8, 512, "num_experts")),
    "qwen3-next-80b-a3b": _sizes("qwen3_next", 2048, 48, 16, 2, 5120, 151936, **_NEXT),
    "granite-4.0-h-small": _sizes("granitemoehybrid", 4096, 40, 32, 8, 768, 100352, **_GRANITE),
    "nemotron-3-nano": _sizes("nemotron_h", 2688, 52, 32, 2, 1856, 131072, **_NEMOTRON),
    "lfm2-1.2b": _sizes(
        "lfm2", 2048, 16, 32, 8, 12288, 65536, block_ff_dim=12288, full_attn_idxs=[2, 5, 8, 10, 12, 14]
    ),
    "lfm2-8b-a1b": _sizes("lfm2_moe", 2048, 24, 32, 8, 7168, 65536, **_LFM2),
    "gemma-4-e2b": _sizes("gemma4_text", 1536, 35, 8, 1, 6144, 262144, **_PER_LAYER),
    "gemma-4-26b-a4b": _sizes("gemma4_text", 2816, 30, 16, 8, 2112, 262144, **_GEMMA_EXPERTS),
    "gemma-4-31b": _sizes(
        "gemma4_text", 5376, 60, 32, 16, 21504, 262144, **_gemma(6, 60, num_global_key_value_heads=4, **_GLOBAL)
    ),
    "glm-4-9b": _sizes("glm4", 4096, 40, 32, 2, 13696, 151552),
    "glm-4.5-air": _sizes("glm4_moe", 4096, 46, 96, 8, 10944, 151552, **_GLM),
    "glm-5": _sizes("glm_moe_dsa", 6144, 78, 64, 64, 12288, 154880, **_routed(256, 8, 2048)),
    "gpt-oss-20b": _sizes("gpt_oss", 2880, 24, 64, 8, 2880, 201088, num_local_experts=32, num_experts_per_tok=4),
    "ministral-3-8b": _sizes("ministral3", 4096, 34, 32, 8, 14336, 131072),
    "kimi-k2": _sizes("deepseek_v3", 7168, 61, 64, 64, 18432, 163840, **_KIMI),
}


def write_config(folder, name):
    """Writes a folder that holds only the model's `config.json`, and returns it."""
    (folder := Path(folder, name)).mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    return folder
