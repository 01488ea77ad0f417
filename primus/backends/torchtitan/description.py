"""What the TorchTitan backend can run, and a run in TorchTitan's own terms. Imports no torch."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from primus.backends.checks import check_architecture, check_kind, check_words, optimizer_choices
from primus.backends.torchtitan.placement import NATIVE_MODES, reshard_policy
from primus.config.schema import Config, RunConfig
from primus.errors import Refusal, did_you_mean
from primus.kernels.catalog import TURBO_FP8, is_installed
from primus.plugins import task_of

TURBO_MXFP8 = "primus_turbo.mxfp8"
"""Primus's own converter, for AMD's GPUs."""

# The output layer and the router decide between close alternatives, which FP8 would blur.
_NEVER_FP8 = ["output", "router.gate"]
RENAMED = {
    "training.steps": "train.steps",
    "training.seq_len": "train.seq_len",
    "training.local_batch_size": "train.local_batch_size",
    "training.global_batch_size": "train.global_batch_size",
    "parallelism.data_parallel_shard_degree": "parallelism.dp_shard",
    "parallelism.data_parallel_replicate_degree": "parallelism.dp_replicate",
    "parallelism.tensor_parallel_degree": "parallelism.tp",
    "parallelism.pipeline_parallel_degree": "parallelism.pp",
    "parallelism.context_parallel_degree": "parallelism.cp",
    "parallelism.expert_parallel_degree": "parallelism.ep",
    "debug.seed": "seed",
    "debug.moe_force_load_balance": "train.even_routing",
}
"""Options that are set only by Primus's key, which takes the same values."""
# Options that the loop, the data or the layout checks also depend on, or that belong to parts of
# TorchTitan that Primus does not run. Set here alone, they would be wrong or ignored.
_SET_ELSEWHERE = {
    **RENAMED,
    "training.gc_": "train.gc_every",
    "training.data": "data=text or data=hub",
    "model.name": "model=",
    "model.flavor": "model=",
    "model.hf_assets_path": "data.tokenizer",
    "model.tokenizer_path": "data.tokenizer",
    "checkpoint.": "checkpoint.every, .keep and .init_from",
    "validation.": "eval.every",
    "metrics.": "wandb.mode, or the run's metrics.jsonl",
    "comm.": "train.timeout_seconds",
    "job.": "run.dir and run.name",
    "fault_tolerance.": "checkpoint.every",
    "memory_estimation.": "task=plan",
    "profiling.": "profile.steps",
}
_EARLY_STEP = "optimizer.early_step_in_backward"
_PLAIN_OPTIMIZER = {"optimizer.name": "AdamW", "optimizer.implementation": "fused", _EARLY_STEP: False}
"""With any other value, TorchTitan builds the optimizer."""
_PLAIN_WEIGHTS = {"training.dtype": "float32", "training.enable_cpu_offload": False}
_SCHEDULE = "parallelism.pipeline_parallel_schedule"
_SELECTIVE = "activation_checkpoint.selective_ac_option"
# TorchTitan types these as any text, and fails on another only as it builds the model.
WORDS = {
    "optimizer.name": ("Adam", "AdamW"),
    _SCHEDULE: (
        *("1F1B", "Interleaved1F1B", "GPipe", "LoopedBFS", "InterleavedZeroBubble", "ZBVZeroBubble", "DualPipeV"),
        *("PipelineScheduleSingle", "PipelineScheduleMulti"),
    ),
    "parallelism.context_parallel_load_balancer": ("headtail", "ptrr"),
    "activation_checkpoint.determinism_check": ("default", "none"),
    "compile.components": ("model", "loss"),
}
# A user's `experimental.custom_import` may register more.
_NEED_OWN_CODE = {
    "model.converters": (
        *("quantize.linear.float8", "quantize.grouped_mm.float8", "quantize.linear.mx", "quantize.grouped_mm.mx"),
        "primus_turbo.mxfp8",
    ),
    "compile.backend": ("inductor", "eager", "aot_eager", "aot_eager_decomp_partition", "cudagraphs"),
}


def check(config: RunConfig) -> list[str]:
    _check_model(config)
    _check_layout(config)
    _check_precision(config)
    check_overrides(config.backend.overrides)
    _check_optimizer(config)
    _check_pipeline_batch(config)
    return _check_turbo(config) if _needs_turbo(config) else []


def batch_unit(config: Config) -> int:
    check_overrides(config.backend.overrides)
    size = config.backend.overrides.get("parallelism.pipeline_parallel_microbatch_size", 1)
    return config.parallelism.pp * max(size, 1) if config.parallelism.pp > 1 else 1


def why_not_fused(config: RunConfig) -> str | None:
    if config.parallelism.tp > 1:
        return "TorchTitan's plans for parallelism.tp name the separate layers"
    if config.lora.rank:
        return "each layer has an adapter of its own"
    if config.train.activation_checkpoint == "selective":
        return "selective checkpointing keeps every second GEMM, and would keep the largest"
    return None


def native_options(config: RunConfig) -> dict[str, Any]:
    train, optimizer, layout = config.train, config.optimizer, config.parallelism
    compiled = [part for part, is_on in (("model", train.compile), ("loss", train.loss == "compiled")) if is_on]
    rung = train.activation_checkpoint
    options = {
        "debug.seed": config.seed,
        "debug.moe_force_load_balance": train.even_routing,
        "training.steps": train.steps,
        "training.seq_len": train.seq_len,
        "training.local_batch_size": train.local_batch_size,
        "training.global_batch_size": config.global_batch_size,
        "training.mixed_precision_param": config.precision.dtype,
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
        "activation_checkpoint.mode": rung if rung in NATIVE_MODES else "selective",
        "activation_checkpoint.selective_ac_option": "op",
        "compile.enable": bool(compiled),
        "compile.components": compiled,
    }
    return options | _quantization(config) | config.backend.overrides


def _quantization(config: RunConfig) -> dict[str, Any]:
    scaling = config.precision.scaling
    if scaling is None:
        return {}
    if _needs_turbo(config):
        return {"model.converters": [TURBO_MXFP8], "quantize.linear.mx.filter_fqns": _NEVER_FP8}
    if scaling == "mx":
        return {
            "model.converters": ["quantize.linear.mx"],
            "quantize.linear.mx.filter_fqns": _NEVER_FP8,
            "quantize.linear.mx.recipe_name": "mxfp8_emulated" if config.on_cpu else "mxfp8_cublas",
            "quantize.linear.mx.mxfp8_dim1_cast_kernel_choice": "torch" if config.on_cpu else "triton",
        }
    gathers = scaling == "tensorwise" and config.precision.all_gather
    return {
        "model.converters": [TURBO_FP8 if config.kernels.fp8_linear == "turbo" else "quantize.linear.float8"],
        "quantize.linear.float8.filter_fqns": _NEVER_FP8,
        "quantize.linear.float8.recipe_name": "rowwise" if scaling == "rowwise" else None,
        "quantize.linear.float8.enable_fsdp_float8_all_gather": gathers,
        "quantize.linear.float8.precompute_float8_dynamic_scale_for_fsdp": gathers,
        "quantize.linear.float8.emulate": config.on_cpu,
    }


def _check_model(config: RunConfig) -> None:
    model = config.model
    if config.lora.rank and config.train.activation_checkpoint == "selective":
        raise Refusal(
            "train.activation_checkpoint=selective keeps every second GEMM, and would count an adapter's. "
            "Use auto, attention or projections."
        )
    check_architecture(config, ("llama3", "qwen3", "deepseek_v3"))
    if model.architecture == "llama3" and (model.moe.n_experts or model.head_size * model.n_heads != model.dim):
        raise Refusal("TorchTitan's Llama has no experts and no model.head_dim of its own. Use a Qwen3 model.")
    if model.architecture == "qwen3" and (model.rope_scaling != 1 or model.moe.n_dense_layers):
        raise Refusal("TorchTitan's Qwen3 has no model.rope_scaling and no model.moe.n_dense_layers. Leave them out.")


def _check_layout(config: RunConfig) -> None:
    layout = config.parallelism
    unsharded = layout.dp_shard * layout.cp == 1
    mixed = [name for name in ("tp", "pp", "ep") if getattr(layout, name) > 1]
    if unsharded and layout.dp_replicate > 1 and mixed:
        raise Refusal(
            f"TorchTitan cannot combine DDP with parallelism.{mixed[0]}. "
            f"Use parallelism=fsdp_{mixed[0]}, which shards in place of replicating."
        )
    if unsharded and layout.ep > 1:
        raise Refusal(
            "TorchTitan cannot combine parallelism.tp and parallelism.ep without FSDP. "
            "Add ranks so that dp_shard is 2 or more, or use parallelism.ep=1."
        )
    if layout.pp > 1 and config.model.tie_embeddings:
        raise Refusal(
            f"{config.model.name} ties its output layer to its embedding, and a pipeline puts them on "
            "different ranks. Use parallelism=fsdp, or model.tie_embeddings=false."
        )
    if layout.cp > 1 and config.on_cpu:
        raise Refusal("parallelism.cp needs GPUs: CPU attention cannot be split by sequence. Use parallelism.cp=1.")


def _check_precision(config: RunConfig) -> None:
    scaling, layout, train = config.precision.scaling, config.parallelism, config.train
    if scaling is None:
        return
    name, multiple = f"precision={config.precision.name}", 32 if scaling == "mx" else 16
    if scaling == "mx" and layout.tp > 1 and train.compile:
        raise Refusal(f"TorchTitan cannot compile {name} under parallelism.tp. Use precision=fp8 or tp=1.")
    sizes = {"model.dim": config.model.dim, "train.seq_len": train.seq_len // layout.cp}
    for key, size in sizes.items():
        if size % multiple:
            raise Refusal(f"{name} works on blocks of {multiple} values. Make {key} a multiple of {multiple}.")


def has_native_optimizer(config: RunConfig) -> bool:
    return bool(_overridden(config, _PLAIN_OPTIMIZER))


def _overridden(config: RunConfig, usual: Mapping[str, Any]) -> list[str]:
    overrides = config.backend.overrides
    return [f"backend.overrides.{name}" for name, value in usual.items() if overrides.get(name, value) != value]


def _check_optimizer(config: RunConfig) -> None:
    for key, value in optimizer_choices(config).items():
        for option in _overridden(config, _PLAIN_OPTIMIZER):
            raise Refusal(f"{option} takes TorchTitan's own optimizer, which has no {key}={value}. Leave one out.")
        for option in _overridden(config, _PLAIN_WEIGHTS) if key != "optimizer.no_decay" else ():
            raise Refusal(f"{key}={value} needs float32 weights on the device, which {option} changes. Leave one out.")
    if config.backend.overrides.get(_EARLY_STEP) and config.health.on_spike != "warn":
        raise Refusal(
            f"backend.overrides.{_EARLY_STEP} updates the weights before health.on_spike={config.health.on_spike} "
            "can judge the step. Leave it out, or use health.on_spike=warn."
        )


def _needs_turbo(config: RunConfig) -> bool:
    return config.precision.scaling == "mx" and config.hw.vendor == "amd" and not config.on_cpu


def _check_turbo(config: RunConfig) -> list[str]:
    needs = f"precision={config.precision.name} on an AMD GPU needs Primus-Turbo"
    if config.parallelism.tp > 1:
        raise Refusal(f"{needs}, whose GEMM takes no tensor-parallel weights. Use precision=fp8 or parallelism.tp=1.")
    if config.uses_this_python and is_installed("turbo"):
        return []
    if config.uses_this_python and config.starts_ranks and task_of(config).trains:
        raise Refusal(f"{needs}, which is not installed. Add container=docker for AMD's image, or use precision=fp8.")
    return [f"{needs} where the job runs, as in AMD's image. Without it the job fails."]


def _check_pipeline_batch(config: RunConfig) -> None:
    stages, local = config.parallelism.pp, config.train.local_batch_size
    size = config.backend.overrides.get("parallelism.pipeline_parallel_microbatch_size", 1)
    if stages > 1 and (size < 1 or local % size or local // size < stages):
        raise Refusal(
            f"train.local_batch_size={local} does not give each of the {stages} pipeline stages a whole "
            f"microbatch of {size}. Use {stages * max(size, 1)} or a multiple of it."
        )


@functools.cache
def known_options() -> dict[str, list[str]]:
    """Each option's kinds of value; `=word` stands for that word alone."""
    return yaml.safe_load(Path(__file__).with_name("options.yaml").read_bytes())


def set_elsewhere(name: str) -> str | None:
    """What to use in place of an option that `backend.overrides` does not take."""
    return next((instead for prefix, instead in _SET_ELSEWHERE.items() if name.startswith(prefix)), None)


def check_overrides(overrides: Mapping[str, Any]) -> None:
    for name, value in overrides.items():
        key = f"backend.overrides.{name}"
        if name not in known_options():
            hint = did_you_mean(name, known_options()) or " Its options are in torchtitan/config/job_config.py."
            raise Refusal(f"{key} is not an option of TorchTitan 0.2.2.{hint}")
        if instead := set_elsewhere(name):
            raise Refusal(f"{key} is for a part that Primus runs itself. Use {instead}.")
        check_kind(key, value, known_options()[name])
        if name in WORDS:
            check_words(key, value, WORDS[name], any_case=name == _SCHEDULE)
        if name == _SELECTIVE and not value.isdigit():
            check_words(key, value, ["op", "a number of layers"])
        if name in _NEED_OWN_CODE and "experimental.custom_import" not in overrides:
            check_words(key, value, _NEED_OWN_CODE[name])
