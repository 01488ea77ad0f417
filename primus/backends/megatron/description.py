"""What the Megatron backend can run, and a run in Megatron's own terms. Imports no torch."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from primus.backends import check_architecture, check_kind, check_words
from primus.backends.megatron import transformer_engine
from primus.backends.megatron.costs import collectives as collectives
from primus.backends.megatron.costs import expert_tp, micro_batch_size, stage_layers, uses_fsdp
from primus.backends.megatron.costs import tensors as tensors
from primus.backends.megatron.costs import work as work
from primus.config.limits import FAST_YAML
from primus.config.schema import Config, RunConfig
from primus.config.schema.model import Model
from primus.errors import Refusal, did_you_mean, one_of

PACKAGES = ("megatron-core",)
CHOOSES_KERNELS = EMULATES_FP8 = False
FULL_SIZE_OPTIONS = (
    *transformer_engine.OPTIONS,
    *("average_in_collective", "micro_batch_size", "moe_deepep_", "moe_flex_", "moe_hybridep_"),
    *("moe_shared_expert_overlap", "moe_token_dispatcher_type"),
)
UNPLANNED_OPTIONS = (
    *("activation_func_fp8_input_store", "attention_backend", "cpu_offloading", "disable_parameter_transpose_cache"),
    *("grad_reduce_in_fp32", "moe_expert_capacity_factor", "moe_token_dispatcher_type", "recompute_modules"),
)
ATTENTION = ("auto", "sdpa", "sdpa_flash", "sdpa_efficient", "sdpa_cudnn", "sdpa_math", "flash")

_OF_THE_DISTRIBUTED_OPTIMIZER = (
    *("average_in_collective", "bucket_size", "check_for_", "grad_reduce_in_fp32", "gradient_accumulation_fusion"),
    *("overlap_grad_reduce", "overlap_param_gather", "pad_buckets_"),
)
_COUNTS = ("micro_batch_size", "recompute_num_layers", "bucket_size")
_LISTS_OF = {
    "recompute_modules": ("core_attn", "moe_act", "layernorm", "mla_up_proj", "mlp", "moe", "shared_experts"),
    "moe_router_load_balancing_type": ("aux_loss", "seq_aux_loss", "global_aux_loss", "none"),
}


def check(config: RunConfig) -> list[str]:
    _check_model(config)
    _check_routing(config)
    check_overrides(config.backend.overrides)
    _check_layout(config)
    _check_kernels(config)
    _check_precision(config)
    return transformer_engine.check(config) + _notes(config) + _idle_overrides(config)


def batch_unit(config: Config) -> int:
    check_overrides(config.backend.overrides)
    return micro_batch_size(config) if config.parallelism.pp > 1 else 1


def native_options(config: RunConfig) -> dict[str, Any]:
    """On a GPU, as they are with Transformer Engine."""
    return settings_of(config, with_te=transformer_engine.is_wanted(config))


def _check_model(config: RunConfig) -> None:
    model = config.model
    check_architecture(config, ("llama3", "qwen3", "deepseek_v3"))
    if model.architecture == "llama3" and model.moe.n_experts:
        raise Refusal("A Llama has no experts. Use a Qwen3 model, or model.moe.n_experts=0.")
    if model.architecture == "qwen3" and (model.rope_scaling != 1 or model.moe.n_dense_layers):
        raise Refusal("A Qwen3 has no model.rope_scaling and no model.moe.n_dense_layers here. Leave them out.")


def _check_routing(config: RunConfig) -> None:
    moe, instead = config.model.moe, "or backend=torchtitan"
    if not config.model.n_moe_layers:
        return
    if moe.normalize and moe.top_k == 1:
        raise Refusal(f"Megatron does not normalise a single expert's score. Use model.moe.normalize=false, {instead}.")
    if moe.score == "sigmoid" and not moe.normalize and moe.top_k > 1:
        raise Refusal(f"Megatron always normalises sigmoid scores. Use model.moe.normalize=true, {instead}.")
    if moe.n_groups > 1 and moe.top_k // moe.top_groups != 2:
        raise Refusal(
            f"A group of experts is judged by its 2 best scores, and Megatron would take top_k / top_groups = "
            f"{moe.top_k // moe.top_groups}. Use model.moe.top_k={2 * moe.top_groups}, {instead}."
        )
    if moe.n_groups > 1 and moe.score == "softmax" and moe.normalize and not moe.bias_rate:
        raise Refusal(
            "With normalised softmax scores, Megatron judges a group of experts by its logits. "
            f"Use model.moe.normalize=false, {instead}."
        )


def _check_layout(config: RunConfig) -> None:
    layout, model, local = config.parallelism, config.model, config.train.local_batch_size
    if layout.cp > 1:
        raise Refusal("backend=megatron has no parallelism.cp. Use parallelism.tp, or backend=torchtitan.")
    if config.train.keep_gathered:
        raise Refusal("backend=megatron has no train.keep_gathered. Use parallelism=ddp, which keeps weights whole.")
    if config.backend.overrides.get("use_torch_fsdp2") and layout.pp * layout.ep > 1:
        raise Refusal(
            "Megatron's FSDP2 goes with neither parallelism.pp nor parallelism.ep. "
            "Leave out backend.overrides.use_torch_fsdp2, or use parallelism=fsdp."
        )
    if model.vocab_size % layout.tp:
        raise Refusal(
            f"Megatron splits the vocabulary evenly, and parallelism.tp={layout.tp} does not divide "
            f"{model.vocab_size}. Use model.vocab_size={-(-model.vocab_size // layout.tp) * layout.tp}."
        )
    if local % (size := micro_batch_size(config)):
        raise Refusal(f"train.local_batch_size={local} is not whole microbatches of {size}. Use a multiple of {size}.")


def _check_kernels(config: RunConfig) -> None:
    attention, model = config.kernels.attention, config.model
    if attention not in ATTENTION:
        raise Refusal(f"backend=megatron has no kernels.attention={attention}. Use {one_of(ATTENTION)}.")
    if attention_kernel(config) != attention:
        raise Refusal(f"kernels.attention={attention} needs a GPU. Use sdpa.")
    if attention == "sdpa_flash" and len(set(model.head_sizes)) > 1:
        raise Refusal(f"kernels.attention=sdpa_flash takes heads of one size, and {model.name} has two. Use sdpa.")
    if config.kernels.grouped_mm not in ("auto", "loop"):
        raise Refusal(
            f"backend=megatron has no kernels.grouped_mm={config.kernels.grouped_mm}. "
            "Use loop, or auto, which is Transformer Engine's grouped GEMM where that is installed."
        )
    if config.kernels.fp8_linear != "auto":
        raise Refusal(
            f"backend=megatron has no kernels.fp8_linear={config.kernels.fp8_linear}. "
            "Use auto: its FP8 layers are Transformer Engine's."
        )


def _check_precision(config: RunConfig) -> None:
    precision, model, tp = config.precision, config.model, config.parallelism.tp
    if precision.scaling is None:
        if asked := next((name for name in config.backend.overrides if name.startswith("fp8")), None):
            raise Refusal(
                f"backend.overrides.{asked} has no effect with precision={precision.name}. Use precision=fp8."
            )
        return
    if precision.scaling == "rowwise":
        raise Refusal("Transformer Engine has no FP8 with a scale per row. Use precision=fp8, or backend=torchtitan.")
    if model.n_moe_layers and not precision.experts:
        raise Refusal("Megatron cannot keep the experts out of FP8. Use precision.experts=true, or backend=torchtitan.")
    multiple = 32 if precision.scaling == "mx" else 16
    sizes = {"model.dim": (model.dim, multiple), "train.seq_len": (config.train.seq_len, multiple * tp)}
    if model.n_moe_layers < model.n_layers:
        sizes["model.ffn_dim"] = model.ffn_dim, multiple * tp
    if model.n_moe_layers:
        sizes["model.moe.ffn_dim"] = model.moe.ffn_dim, multiple * tp
    for key, (size, unit) in sizes.items():
        if size % unit and not config.on_cpu:
            raise Refusal(
                f"precision={precision.name} works on blocks of {multiple} values. Make {key} a multiple of {unit}."
            )


def _notes(config: RunConfig) -> list[str]:
    layout, precision, notes = config.parallelism, config.precision, []
    if layout.dp_shard > 1 and not uses_fsdp(config):
        cause = "parallelism.pp" if layout.pp > 1 else "parallelism.ep" if layout.ep > 1 else "use_torch_fsdp2=false"
        notes.append(
            f"With {cause}, Megatron shards the optimizer's state over the data-parallel ranks, "
            "and not the weights or gradients."
        )
    if precision.scaling and precision.all_gather and layout.dp > 1 and not config.on_cpu:
        notes.append("Megatron gathers weights in BF16: precision.all_gather has no effect.")
    if config.backend.overrides.get("fp8_recipe") == "delayed":
        notes.append("Delayed scaling's history is not saved, so a resumed run differs slightly from an unbroken one.")
    if config.train.even_routing:
        notes.append("Megatron's even routing picks experts at random, so their loads are equal only on average.")
    return notes


def _idle_overrides(config: RunConfig) -> list[str]:
    """A recipe may have set them, so they are noted and not refused."""
    mode, layout, overrides = config.train.activation_checkpoint, config.parallelism, config.backend.overrides
    idle = {
        ("recompute_num_layers",): mode != "full" and "without train.activation_checkpoint=full",
        ("recompute_modules",): mode != "selective" and "without train.activation_checkpoint=selective",
        ("micro_batch_size",): layout.pp == 1 and "without parallelism.pp",
        ("use_torch_fsdp2",): overrides.get("use_torch_fsdp2") and layout.dp_shard == 1 and "with dp_shard=1",
        ("moe_",): not config.model.n_moe_layers and "without experts",
        ("cross_entropy_fusion_impl",): config.train.loss != "compiled" and "without train.loss=compiled",
        _OF_THE_DISTRIBUTED_OPTIMIZER: uses_fsdp(config) and "under FSDP; it is for parallelism=ddp",
    }
    return [
        f"backend.overrides.{name} has no effect {reason}."
        for name in overrides
        for prefixes, reason in idle.items()
        if reason and name.startswith(prefixes)
    ]


def settings_of(config: RunConfig, *, with_te: bool) -> dict[str, Any]:
    """`with_te` says whether the layers are Transformer Engine's. Types and enums are given by name."""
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
        settings["gradient_accumulation_fusion"] = False  # it writes into a buffer that only the other wrapper has
    return settings | _recomputation(config)


def attention_kernel(config: RunConfig) -> str:
    """As asked for, but on a CPU, which has only some of PyTorch's."""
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
        "moe_router_enable_expert_bias": moe.bias_rate > 0,
        "moe_router_bias_update_rate": moe.bias_rate,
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
        "num_distributed_optimizer_instances": layout.dp_replicate if sharded else 1,
    }
    if not sharded:
        overlaps = layout.dp > 1 and config.backend.overrides.get("overlap_grad_reduce", True)
        settings |= {"grad_reduce_in_fp32": True, "overlap_grad_reduce": overlaps, "overlap_param_gather": overlaps}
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
    """Both recipes take their scales from the tensor at hand, so there is no history to save."""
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


@functools.cache
def known_options() -> dict[str, dict[str, list[str]]]:
    return yaml.load(Path(__file__).with_name("options.yaml").read_bytes(), FAST_YAML)


def check_overrides(overrides: Mapping[str, Any]) -> None:
    for name, value in overrides.items():
        key, kinds = f"backend.overrides.{name}", known_options()["open"].get(name)
        if kinds is None:
            raise Refusal(f"{key} {_why_closed(name)}")
        check_kind(key, value, kinds)
        if name in _LISTS_OF:
            check_words(key, value, _LISTS_OF[name])
        if name in _COUNTS and value < 1:
            raise Refusal(f"{key}={value} is not valid: it must be 1 or more.")


def _why_closed(name: str) -> str:
    options = known_options()
    for instead, names in options["set elsewhere"].items():
        if name in names:
            return f"follows from Primus's own keys. Use {instead}."
    for reason, names in options["not run"].items():
        if name in names:
            return f"is not supported: {reason}. Leave it out."
    hint = did_you_mean(name, options["open"]) or " Those that can be set are in primus/backends/megatron/options.yaml."
    return f"is not an option of Megatron Core 0.16.{hint}"
