"""A model's shape as TorchTitan's arguments, and TorchTitan's model built from them."""

from typing import Any

from torch import nn
from torchtitan.models.deepseek_v3 import DeepSeekV3ModelArgs
from torchtitan.models.llama3.model.args import RoPEScalingArgs, TransformerModelArgs
from torchtitan.models.moe import MoE, MoEArgs
from torchtitan.models.qwen3 import Qwen3ModelArgs
from torchtitan.protocols.train_spec import get_train_spec

from primus.backends.torchtitan.layers import LeanMoE, chosen, use_kernels
from primus.config.schema import RunConfig
from primus.config.schema.model import Model


def model_args(config: RunConfig) -> Any:
    model = config.model
    shared = {
        "dim": model.dim,
        "n_layers": model.n_layers,
        "n_heads": model.n_heads,
        "vocab_size": model.vocab_size,
        "norm_eps": model.norm_eps,
        "rope_theta": model.rope_theta,
        "max_seq_len": config.train.seq_len,
    }
    if model.family == "llama3":
        return TransformerModelArgs(**shared, **_llama(model))
    shared |= {"moe_inter_dim": model.moe.ffn_dim, "moe_args": _experts(config)}
    if model.family == "qwen3":
        return Qwen3ModelArgs(**shared, **_qwen(model))
    return DeepSeekV3ModelArgs(**shared, **_deepseek(model, config.uses_yarn))


def build_model(config: RunConfig, args: Any) -> nn.Module:
    model = config.model
    if model.has_latent_attention:
        # TorchTitan applies YaRN if and only if this is past the original length. It also sizes the rotary table.
        args.max_seq_len = max(args.max_seq_len, model.rope_original_len + 1 if config.uses_yarn else 0)
    built = get_train_spec(model.family).model_cls(args)
    built.norm.eps = model.norm_eps  # TorchTitan's DeepSeek leaves its last norm at the default
    if model.tie_embeddings:
        tie_embeddings(built)
    for module in built.modules():
        if type(module) is MoE:
            module.__class__ = LeanMoE
    use_kernels(built, config)
    return built


def tie_embeddings(model: Any) -> None:
    model.output.weight = model.tok_embeddings.weight


def _llama(model: Model) -> dict[str, Any]:
    # TorchTitan takes the feed-forward size as int(multiplier * int(8 * dim / 3)).
    multiplier = (model.ffn_dim + 0.5) / int(8 * model.dim / 3)
    scaling = RoPEScalingArgs(model.rope_scaling, original_max_position_embeddings=model.rope_original_len)
    return {
        "n_kv_heads": model.kv_heads,
        "ffn_dim_multiplier": multiplier,
        "multiple_of": 1,
        "rope_scaling_args": scaling,
    }


def _qwen(model: Model) -> dict[str, Any]:
    return {
        "n_kv_heads": model.kv_heads,
        "head_dim": model.head_size,
        "hidden_dim": model.ffn_dim,
        "moe_enabled": model.n_moe_layers > 0,
    }


def _deepseek(model: Model, with_yarn: bool) -> dict[str, Any]:
    return {
        "inter_dim": model.ffn_dim,
        "n_dense_layers": model.n_layers - model.n_moe_layers,
        "q_lora_rank": model.mla.q_rank,
        "kv_lora_rank": model.mla.kv_rank,
        "qk_nope_head_dim": model.mla.nope_head_dim,
        "qk_rope_head_dim": model.mla.rope_head_dim,
        "v_head_dim": model.mla.v_head_dim,
        "mscale": model.mla.yarn_mscale,
        "rope_factor": model.rope_scaling if with_yarn else 1.0,
        "original_seq_len": model.rope_original_len,
    }


def _experts(config: RunConfig) -> MoEArgs:
    moe = config.model.moe
    return MoEArgs(
        num_experts=moe.n_experts or 1,
        num_shared_experts=moe.n_shared,
        top_k=moe.top_k,
        score_func=moe.score,
        route_norm=moe.normalize,
        route_scale=moe.scale,
        score_before_experts=False,
        num_expert_groups=moe.n_groups if moe.n_groups > 1 else None,
        num_limited_groups=moe.top_groups if moe.n_groups > 1 else None,
        use_grouped_mm=chosen(config, "grouped_mm") != "loop",
        load_balance_coeff=moe.bias_rate or None,
    )
