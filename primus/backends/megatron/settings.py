"""A run as the fields of Megatron's configs. Imports no torch."""

from typing import Any

from primus.backends.megatron import transformer_engine
from primus.backends.megatron.placement import expert_tp, micro_batch_size, stage_layers, uses_fsdp
from primus.config.schema import RunConfig
from primus.config.schema.model import Model


def native_options(config: RunConfig) -> dict[str, Any]:
    """Returns the settings that a plan shows. For a GPU it assumes that Transformer Engine is installed."""
    return settings_of(config, with_te=transformer_engine.is_wanted(config))


def settings_of(config: RunConfig, *, with_te: bool) -> dict[str, Any]:
    """Returns the run's values for the fields of Megatron's configs. Types and enums are given by name.

    `with_te` says whether the layers are Transformer Engine's.
    """
    settings = _shape(config.model) | _layout(config) | _computation(config, with_te) | _optimizer(config)
    if config.model.has_latent_attention:
        settings |= _latent_attention(config)
    if config.model.n_moe_layers:
        settings |= _experts(config, with_te)
    if config.precision.scaling and with_te:
        settings |= _fp8(config)
    settings |= config.backend.overrides
    settings["use_torch_fsdp2"] = uses_fsdp(config)
    if settings["use_torch_fsdp2"]:
        settings["gradient_accumulation_fusion"] = False  # it writes into a buffer that only Megatron's DDP has
    return settings | _recomputation(config)


def attention_kernel(config: RunConfig) -> str:
    """Returns `kernels.attention`, or plain `sdpa` on a CPU in place of a PyTorch kernel that only GPUs have."""
    lacking = config.on_cpu and config.kernels.attention in ("sdpa_efficient", "sdpa_cudnn")
    return "sdpa" if lacking else config.kernels.attention


def _shape(model: Model) -> dict[str, Any]:
    return {
        "num_layers": model.n_layers,
        "hidden_size": model.dim,
        "num_attention_heads": model.n_heads,
        "num_query_groups": model.kv_heads,
        "kv_channels": model.head_size,
        "ffn_hidden_size": model.ffn_dim,
        "normalization": "RMSNorm",
        "layernorm_epsilon": model.norm_eps,
        "qk_layernorm": model.architecture != "llama3",
        "gated_linear_unit": True,
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "perform_initialization": False,
    }


def _latent_attention(config: RunConfig) -> dict[str, Any]:
    model, mla = config.model, config.model.mla
    settings = {
        "q_lora_rank": mla.q_rank or None,
        "kv_lora_rank": mla.kv_rank,
        "qk_head_dim": mla.nope_head_dim,
        "qk_pos_emb_head_dim": mla.rope_head_dim,
        "v_head_dim": mla.v_head_dim,
        "kv_channels": mla.v_head_dim,
        "rotary_base": model.rope_theta,
        "rope_type": "rope",
    }
    if not config.uses_yarn:
        return settings
    return settings | {
        "rope_type": "yarn",
        "rotary_scaling_factor": model.rope_scaling,
        "original_max_position_embeddings": model.rope_original_len,
        "mscale": mla.yarn_mscale,
        "mscale_all_dim": mla.yarn_mscale,
    }


def _experts(config: RunConfig, with_te: bool) -> dict[str, Any]:
    model, moe = config.model, config.model.moe
    return {
        "num_moe_experts": moe.n_experts,
        "moe_layer_freq": [0] * (model.n_layers - model.n_moe_layers) + [1] * model.n_moe_layers,
        "moe_ffn_hidden_size": moe.ffn_dim,
        "moe_shared_expert_intermediate_size": moe.n_shared * moe.ffn_dim or None,
        "moe_router_topk": moe.top_k,
        "moe_router_score_function": moe.score,
        "moe_router_pre_softmax": not moe.normalize,
        "moe_router_topk_scaling_factor": moe.scale,
        "moe_router_num_groups": moe.n_groups if moe.n_groups > 1 else None,
        "moe_router_group_topk": moe.top_groups if moe.n_groups > 1 else None,
        "moe_router_dtype": "fp32",
        "moe_router_force_load_balancing": config.train.even_routing,
        "moe_token_dispatcher_type": "alltoall",
        "moe_grouped_gemm": with_te and config.kernels.grouped_mm == "auto",
    }


def _layout(config: RunConfig) -> dict[str, Any]:
    layout, sharded = config.parallelism, uses_fsdp(config)
    settings: dict[str, Any] = {
        "tensor_model_parallel_size": layout.tp,
        "sequence_parallel": layout.tp > 1,
        "pipeline_model_parallel_size": layout.pp,
        "expert_model_parallel_size": layout.ep,
        "expert_tensor_parallel_size": expert_tp(layout),
        "micro_batch_size": micro_batch_size(config),
        "use_distributed_optimizer": not sharded,
        "grad_reduce_in_fp32": config.precision.reduce_dtype == "float32",
        "num_distributed_optimizer_instances": layout.dp_replicate if sharded else 1,
    }
    if not sharded:
        overlaps = layout.dp > 1 and config.backend.overrides.get("overlap_grad_reduce", True)
        settings |= {"overlap_grad_reduce": overlaps, "overlap_param_gather": overlaps}
    if layout.pp > 1:
        stages = [["decoder"] * len(stage) for stage in stage_layers(config.model, layout.pp)]
        stages[0].insert(0, "embedding")
        stages[-1].append("loss")
        settings |= {"pipeline_model_parallel_layout": stages, "deallocate_pipeline_outputs": True}
    return settings


def _computation(config: RunConfig, with_te: bool) -> dict[str, Any]:
    train = config.train
    return {
        "transformer_impl": "transformer_engine" if with_te else "local",
        "params_dtype": config.precision.dtype,
        "bf16": config.precision.dtype == "bfloat16",
        "attention_backend": transformer_engine.attention_backend(config) if with_te else "auto",
        "apply_rope_fusion": with_te and not config.model.has_latent_attention,
        "bias_activation_fusion": train.compile,
        "bias_dropout_fusion": train.compile,
        "cross_entropy_loss_fusion": train.loss == "compiled",
    }


def _fp8(config: RunConfig) -> dict[str, Any]:
    """Returns the FP8 settings. Both recipes take scales from the tensor at hand, so there is no history to save."""
    mx = config.precision.scaling == "mx"
    return {
        "fp8": "e4m3" if mx else "hybrid",
        "fp8_recipe": "mxfp8" if mx else "tensorwise",
        # The cache would keep every layer whole, which is what FSDP is there to avoid.
        "disable_parameter_transpose_cache": uses_fsdp(config),
    }


def _recomputation(config: RunConfig) -> dict[str, Any]:
    mode = config.train.activation_checkpoint
    if mode == "full":
        layers = config.backend.overrides.get("recompute_num_layers", config.model.n_layers)
        return {"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": layers}
    if mode == "none":
        return {"recompute_num_layers": None}
    # Megatron's default is the attention's core, of which a fused kernel keeps next to nothing anyway.
    modules = config.backend.overrides.get("recompute_modules", ["mlp", "moe"])
    return {"recompute_granularity": "selective", "recompute_modules": modules, "recompute_num_layers": None}


def _optimizer(config: RunConfig) -> dict[str, Any]:
    optimizer = config.optimizer
    return {
        "lr": optimizer.lr,
        "adam_beta1": optimizer.beta1,
        "adam_beta2": optimizer.beta2,
        "adam_eps": optimizer.eps,
        "weight_decay": optimizer.weight_decay,
        "clip_grad": optimizer.max_grad_norm,
    }
