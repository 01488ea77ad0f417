"""Refuses the runs that TorchTitan cannot train. Imports no torch."""

from collections.abc import Mapping
from typing import Any

from primus.backends.checks import check_architecture, optimizer_choices
from primus.backends.torchtitan.native_options import needs_turbo
from primus.backends.torchtitan.overrides import check_overrides
from primus.config.schema import Config, RunConfig
from primus.errors import Refusal
from primus.kernels.catalog import is_installed
from primus.kernels.collectives import fp8_gather_notes
from primus.kernels.deepep_limits import NATIVE_OPTION
from primus.plugins import task_of

_EARLY_STEP = "optimizer.early_step_in_backward"
_PLAIN_OPTIMIZER = {"optimizer.name": "AdamW", "optimizer.implementation": "fused", _EARLY_STEP: False}
"""The values under which Primus builds the optimizer. With any other value, TorchTitan builds it."""
_PLAIN_WEIGHTS = {"training.dtype": "float32", "training.enable_cpu_offload": False}


def check(config: RunConfig) -> list[str]:
    _check_model(config)
    _check_layout(config)
    _check_precision(config)
    check_overrides(config.backend.overrides)
    _check_optimizer(config)
    _check_pipeline_batch(config)
    return (_check_turbo(config) if needs_turbo(config) else fp8_gather_notes(config)) + _native_deepep_notes(config)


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
    if model.architecture == "qwen3" and model.moe.n_dense_layers:
        raise Refusal("TorchTitan's Qwen3 has no model.moe.n_dense_layers. Leave it out.")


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


def _check_precision(config: RunConfig) -> None:
    scaling, layout, train = config.precision.scaling, config.parallelism, config.train
    if scaling is None:
        return
    name, multiple = f"precision={config.precision.name}", 32 if scaling == "mx" else 16
    if config.precision.bits == 4:
        _check_mxfp4(config)
    if scaling == "mx" and layout.tp > 1 and train.compile:
        raise Refusal(f"TorchTitan cannot compile {name} under parallelism.tp. Use precision=fp8 or tp=1.")
    sizes = {"model.dim": config.model.dim, "train.seq_len": train.seq_len // layout.cp}
    if config.lora.rank:  # only a weight's gradient adds up over the tokens
        del sizes["train.seq_len"]
    for key, size in sizes.items():
        if size % multiple:
            raise Refusal(f"{name} works on blocks of {multiple} values. Make {key} a multiple of {multiple}.")


def _check_mxfp4(config: RunConfig) -> None:
    if config.parallelism.tp > 1:
        raise Refusal("MXFP4's GEMM takes no tensor-parallel weights. Use precision=fp8 or parallelism.tp=1.")
    for key in config.backend.overrides:
        if key.startswith(("model.converters", "quantize.")) and key != "quantize.linear.mx.filter_fqns":
            raise Refusal(
                f"backend.overrides.{key} is for TorchTitan's own layers, and MXFP4's are Primus's. Leave it out. "
                "backend.overrides.quantize.linear.mx.filter_fqns names layers that stay out of MXFP4."
            )


def has_native_optimizer(config: RunConfig) -> bool:
    """Returns whether `backend.overrides` asks for an optimizer that only TorchTitan builds."""
    return bool(_overridden(config, _PLAIN_OPTIMIZER))


def _overridden(config: RunConfig, usual: Mapping[str, Any]) -> list[str]:
    """Returns the keys of `backend.overrides` whose values differ from the `usual` ones."""
    overrides = config.backend.overrides
    return [f"backend.overrides.{name}" for name, value in usual.items() if overrides.get(name, value) != value]


def _check_optimizer(config: RunConfig) -> None:
    native, changed = _overridden(config, _PLAIN_OPTIMIZER), _overridden(config, _PLAIN_WEIGHTS)
    for key, value in optimizer_choices(config).items():
        if native:
            raise Refusal(f"{native[0]} takes TorchTitan's own optimizer, which has no {key}={value}. Leave one out.")
        if changed and key != "optimizer.no_decay":
            raise Refusal(
                f"{key}={value} needs float32 weights on the device, which {changed[0]} changes. Leave one out."
            )
    if config.backend.overrides.get(_EARLY_STEP) and config.health.on_spike != "warn":
        raise Refusal(
            f"backend.overrides.{_EARLY_STEP} updates the weights before health.on_spike={config.health.on_spike} "
            "can judge the step. Leave it out, or use health.on_spike=warn."
        )


def _check_turbo(config: RunConfig) -> list[str]:
    needs = f"precision={config.precision.name} on an AMD GPU needs Primus-Turbo"
    if config.parallelism.tp > 1:
        raise Refusal(f"{needs}, whose GEMM takes no tensor-parallel weights. Use precision=fp8 or parallelism.tp=1.")
    if config.uses_this_python and is_installed("turbo"):
        return []
    if config.uses_this_python and config.starts_ranks and task_of(config).trains:
        raise Refusal(f"{needs}, which is not installed. Add container=docker for AMD's image, or use precision=fp8.")
    return [f"{needs} where the job runs, as in AMD's image. Without it the job fails."]


def _native_deepep_notes(config: RunConfig) -> list[str]:
    if config.backend.overrides.get(NATIVE_OPTION) != "deepep":
        return []
    is_read = config.model.architecture == "deepseek_v3"
    effect = "needs the deep_ep package, and gets no start-up check" if is_read else "affects only DeepSeek models"
    return [f"backend.overrides.{NATIVE_OPTION}=deepep {effect}. kernels.dispatch=deepep takes Primus-Turbo's DeepEP."]


def _check_pipeline_batch(config: RunConfig) -> None:
    stages, local = config.parallelism.pp, config.train.local_batch_size
    size = config.backend.overrides.get("parallelism.pipeline_parallel_microbatch_size", 1)
    if stages > 1 and (size < 1 or local % size or local // size < stages):
        raise Refusal(
            f"train.local_batch_size={local} does not give each of the {stages} pipeline stages a whole "
            f"microbatch of {size}. Use {stages * max(size, 1)} or a multiple of it."
        )
