"""Refuses the runs that Megatron cannot train, and notes what it does differently. Imports no torch."""

from primus.backends.checks import check_architecture
from primus.backends.megatron import transformer_engine
from primus.backends.megatron.overrides import check_overrides, idle_overrides
from primus.backends.megatron.placement import micro_batch_size, uses_fsdp
from primus.backends.megatron.settings import attention_kernel
from primus.config.schema import Config, RunConfig
from primus.errors import Refusal, one_of

ATTENTION = ("auto", "sdpa", "sdpa_flash", "sdpa_efficient", "sdpa_cudnn", "sdpa_math", "flash")


def check(config: RunConfig) -> list[str]:
    _check_model(config)
    _check_routing(config)
    check_overrides(config.backend.overrides)
    _check_layout(config)
    _check_kernels(config)
    _check_precision(config)
    _check_spikes(config)
    return transformer_engine.check(config) + _notes(config) + idle_overrides(config)


def batch_unit(config: Config) -> int:
    check_overrides(config.backend.overrides)
    return micro_batch_size(config) if config.parallelism.pp > 1 else 1


def _check_model(config: RunConfig) -> None:
    model = config.model
    check_architecture(config, ("llama3", "qwen3", "deepseek_v3"))
    if model.architecture == "llama3" and model.moe.n_experts:
        raise Refusal("A Llama has no experts. Use a Qwen3 model, or model.moe.n_experts=0.")
    if model.architecture == "qwen3" and model.moe.n_dense_layers:
        raise Refusal("A Qwen3 has no model.moe.n_dense_layers here. Leave it out.")
    if model.architecture == "qwen3" and model.rope_scaling != 1:
        raise Refusal(
            f"backend=megatron has no YaRN for a Qwen3, and model.rope_scaling is {model.rope_scaling:g}. "
            "Use backend=torchtitan."
        )


def _check_routing(config: RunConfig) -> None:
    moe, instead = config.model.moe, "or backend=torchtitan"
    if not config.model.n_moe_layers:
        return
    if moe.normalize and moe.top_k == 1:
        raise Refusal(f"Megatron does not normalise a single expert's score. Use model.moe.normalize=false, {instead}.")
    if moe.score == "sigmoid" and not moe.normalize and moe.top_k > 1:
        raise Refusal(f"Megatron always normalises sigmoid scores. Use model.moe.normalize=true, {instead}.")
    by_two = moe.n_groups > 1 and moe.group_score == "best_two"
    if by_two and moe.top_k // moe.top_groups != 2:
        raise Refusal(
            f"A group of experts is judged by its 2 best scores, and Megatron would take top_k / top_groups = "
            f"{moe.top_k // moe.top_groups}. Use model.moe.top_k={2 * moe.top_groups}, {instead}."
        )
    if by_two and moe.score == "softmax" and moe.normalize and not moe.bias_rate:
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
    if config.kernels.fused != "auto":
        raise Refusal(
            f"backend=megatron has no kernels.fused={config.kernels.fused}. "
            "Use auto: Transformer Engine fuses its own casts."
        )
    if config.kernels.dispatch != "auto":
        raise Refusal(
            f"backend=megatron has no kernels.dispatch={config.kernels.dispatch}. Use auto, or backend=torchtitan."
        )


def _check_precision(config: RunConfig) -> None:
    precision, model, tp = config.precision, config.model, config.parallelism.tp
    if precision.scaling is None:
        if asked := next((name for name in config.backend.overrides if name.startswith("fp8")), None):
            raise Refusal(
                f"backend.overrides.{asked} has no effect with precision={precision.name}. Use precision=fp8."
            )
        return
    if precision.bits == 4:
        raise Refusal("backend=megatron has no precision=mxfp4. Use precision=mxfp8, or backend=torchtitan.")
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


def _check_spikes(config: RunConfig) -> None:
    overrides, action = config.backend.overrides, f"health.on_spike={config.health.on_spike}"
    if config.health.on_spike == "warn":
        return
    if overrides.get("fp8_recipe") == "delayed":
        raise Refusal(
            f"FP8's delayed scaling would remember a step that {action} rejects. "
            "Use +backend.overrides.fp8_recipe=tensorwise, or health.on_spike=warn."
        )
    if overrides.get("check_for_nan_in_grad"):
        raise Refusal(f"backend.overrides.check_for_nan_in_grad ends the run before {action} can act. Leave it out.")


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
