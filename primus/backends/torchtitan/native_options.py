"""A run as the options of TorchTitan's job config. Imports no torch."""

from typing import Any

from primus.backends.torchtitan.placement import NATIVE_MODES, reshard_policy
from primus.config.schema import RunConfig
from primus.kernels.catalog import TURBO_FP8
from primus.kernels.collectives import gathers_in_fp8

TURBO_MXFP8 = "primus_turbo.mxfp8"
"""The name of the converter that Primus registers for MXFP8 on AMD's GPUs."""
TURBO_MXFP4, EMULATED_MXFP4 = "primus_turbo.mxfp4", "primus.mxfp4_emulated"
"""The names of its converters for MXFP4, on a GPU and on a CPU."""

# The output layer and the router decide between close alternatives, which FP8 would blur.
_NEVER_FP8 = ["output", "router.gate"]


def native_options(config: RunConfig) -> dict[str, Any]:
    """Returns the run's options by their dotted names in TorchTitan. `backend.overrides` beats all others."""
    train, optimizer, layout = config.train, config.optimizer, config.parallelism
    compiled = [part for part, is_on in (("model", train.compile), ("loss", train.loss == "compiled")) if is_on]
    policy = train.activation_checkpoint
    options = {
        "debug.seed": config.seed,
        "debug.moe_force_load_balance": train.even_routing,
        "training.steps": train.steps,
        "training.seq_len": train.seq_len,
        "training.local_batch_size": train.local_batch_size,
        "training.global_batch_size": config.global_batch_size,
        "training.mixed_precision_param": config.precision.dtype,
        "training.mixed_precision_reduce": config.precision.reduce_dtype,
        "training.max_norm": optimizer.max_grad_norm,
        "optimizer.implementation": "fused",
        "optimizer.lr": optimizer.lr,
        "optimizer.beta1": optimizer.beta1,
        "optimizer.beta2": optimizer.beta2,
        "optimizer.eps": optimizer.eps,
        "optimizer.weight_decay": optimizer.weight_decay,
        "lr_scheduler.warmup_steps": optimizer.warmup_steps,
        "lr_scheduler.decay_type": optimizer.decay_shape,
        "lr_scheduler.decay_ratio": optimizer.decay_ratio,
        "lr_scheduler.min_lr_factor": optimizer.min_lr_factor,
        "parallelism.data_parallel_shard_degree": layout.dp_shard,
        "parallelism.data_parallel_replicate_degree": layout.dp_replicate,
        "parallelism.tensor_parallel_degree": layout.tp,
        "parallelism.pipeline_parallel_degree": layout.pp,
        "parallelism.context_parallel_degree": layout.cp,
        "parallelism.expert_parallel_degree": layout.ep,
        "parallelism.fsdp_reshard_after_forward": reshard_policy(config),
        "activation_checkpoint.mode": policy if policy in NATIVE_MODES else "selective",
        "activation_checkpoint.selective_ac_option": "op",
        "compile.enable": bool(compiled),
        "compile.components": compiled,
    }
    return options | _quantization(config) | config.backend.overrides


def _quantization(config: RunConfig) -> dict[str, Any]:
    scaling = config.precision.scaling
    if scaling is None or config.lora.rank:  # a LoRA quantises its frozen layers itself
        return {}
    if config.precision.bits == 4:
        converter = EMULATED_MXFP4 if config.on_cpu else TURBO_MXFP4
        return {"model.converters": [converter], "quantize.linear.mx.filter_fqns": _NEVER_FP8}
    if needs_turbo(config):
        return {"model.converters": [TURBO_MXFP8], "quantize.linear.mx.filter_fqns": _NEVER_FP8}
    if scaling == "mx":
        return {
            "model.converters": ["quantize.linear.mx"],
            "quantize.linear.mx.filter_fqns": _NEVER_FP8,
            "quantize.linear.mx.recipe_name": "mxfp8_emulated" if config.on_cpu else "mxfp8_cublas",
            "quantize.linear.mx.mxfp8_dim1_cast_kernel_choice": "torch" if config.on_cpu else "triton",
        }
    gathers = gathers_in_fp8(config)
    return {
        "model.converters": [TURBO_FP8 if config.kernels.fp8_linear == "turbo" else "quantize.linear.float8"],
        "quantize.linear.float8.filter_fqns": _NEVER_FP8,
        "quantize.linear.float8.recipe_name": "rowwise" if scaling == "rowwise" else None,
        "quantize.linear.float8.enable_fsdp_float8_all_gather": gathers,
        "quantize.linear.float8.precompute_float8_dynamic_scale_for_fsdp": gathers,
        "quantize.linear.float8.emulate": config.on_cpu,
    }


def needs_turbo(config: RunConfig) -> bool:
    """Returns whether the run's precision needs Primus-Turbo, as MXFP8 and MXFP4 on an AMD GPU do."""
    return config.precision.scaling == "mx" and config.hw.vendor == "amd" and not config.on_cpu
