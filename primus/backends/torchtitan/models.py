"""A run as TorchTitan's job config and model arguments, and the building and initialisation of its model."""

import copy
import functools
import importlib
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torchtitan.config import JobConfig
from torchtitan.models.deepseek_v3 import DeepSeekV3ModelArgs
from torchtitan.models.llama3.model.args import RoPEScalingArgs, TransformerModelArgs
from torchtitan.models.moe import MoEArgs
from torchtitan.models.moe.moe import GroupedExperts, TokenChoiceTopKRouter
from torchtitan.models.qwen3 import Qwen3ModelArgs
from torchtitan.protocols.train_spec import get_train_spec

from primus.backends.torchtitan.fp8 import register_converter
from primus.backends.torchtitan.moe import OpenRouter
from primus.backends.torchtitan.native_options import native_options
from primus.backends.torchtitan.projections import Parts, separated
from primus.backends.torchtitan.replacements import replace_layers, tie_embeddings
from primus.backends.torchtitan.yarn import yarn_table
from primus.config.schema import RunConfig
from primus.kernels.catalog import chosen_kernel
from primus.training.lora import layers as lora
from primus.training.lora.frozen import freeze_experts, freeze_layers
from primus.training.patching import replace
from primus.training.tensors import copy_slice, seeded_for

_ENDS = ("tok_embeddings", "norm", "output")
_IN_A_BLOCK = r"layers\.\d+\.(?!moe\.router)"


def job_config(config: RunConfig, extra: Mapping[str, Any] | None = None) -> JobConfig:
    """Returns the run as TorchTitan's job config, with the `extra` options. `backend.overrides` beats `extra`."""
    register_converter()
    job = JobConfig()
    job.job.dump_folder = str(config.folder)
    for name, value in {**native_options(config), **(extra or {}), **config.backend.overrides}.items():
        *path, last = name.split(".")
        section = functools.reduce(getattr, path, job)
        getattr(section, last)  # an unknown option must not become a new attribute
        setattr(section, last, list(value) if isinstance(value, list) else value)
    if job.experimental.custom_import:  # it may register a converter or a compiler backend
        importlib.import_module(job.experimental.custom_import)
    return job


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
    if model.architecture == "llama3":
        # TorchTitan takes the feed-forward size as int(multiplier * int(8 * dim / 3)).
        feed_forward = {"ffn_dim_multiplier": (model.ffn_dim + 0.5) / int(8 * model.dim / 3), "multiple_of": 1}
        scaling = RoPEScalingArgs(model.rope_scaling, original_max_position_embeddings=model.rope_original_len)
        return TransformerModelArgs(**shared, **feed_forward, n_kv_heads=model.kv_heads, rope_scaling_args=scaling)
    shared |= {"moe_inter_dim": model.moe.ffn_dim, "moe_args": _experts(config)}
    if model.architecture == "qwen3":
        heads = {"n_kv_heads": model.kv_heads, "head_dim": model.head_size}
        return Qwen3ModelArgs(**shared, **heads, hidden_dim=model.ffn_dim, moe_enabled=model.n_moe_layers > 0)
    return DeepSeekV3ModelArgs(
        **shared,
        inter_dim=model.ffn_dim,
        n_dense_layers=model.n_layers - model.n_moe_layers,
        q_lora_rank=model.mla.q_rank,
        kv_lora_rank=model.mla.kv_rank,
        qk_nope_head_dim=model.mla.nope_head_dim,
        qk_rope_head_dim=model.mla.rope_head_dim,
        v_head_dim=model.mla.v_head_dim,
        mscale=model.mla.yarn_mscale,
        rope_factor=model.rope_scaling if config.uses_yarn else 1.0,
        original_seq_len=model.rope_original_len,
    )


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
        use_grouped_mm=chosen_kernel(config, "grouped_mm") != "loop",
        # Any value makes a layer hold a bias. Its updates come from `ExpertLoad`.
        load_balance_coeff=(moe.bias_rate or 1.0) if config.model.has_routing_bias else None,
    )


def build_model(config: RunConfig, args: Any) -> nn.Module:
    """Builds TorchTitan's model with Primus's layers in it. Call it on the meta device."""
    model = config.model
    if config.generates:  # this sizes the rotary table, and an answer may follow a prompt that fills a sample
        args.max_seq_len = config.train.seq_len + config.generate.max_tokens
    if model.has_latent_attention:
        # TorchTitan applies YaRN if and only if this is past the original length. It also sizes the rotary table.
        args.max_seq_len = max(args.max_seq_len, model.rope_original_len + 1 if config.uses_yarn else 0)
    built = get_train_spec(model.architecture).model_cls(args)
    built.norm.eps = model.norm_eps  # TorchTitan's DeepSeek leaves its last norm at the default
    if model.architecture == "qwen3" and model.rope_scaling != 1:  # `init_weights` fills the table from this
        replace(built, "_precompute_rope_cache", functools.partial(yarn_table, model, args.max_seq_len))
    if model.tie_embeddings:
        tie_embeddings(built)
    replace_layers(built, config)
    for module in built.modules():
        if type(module) is TokenChoiceTopKRouter:
            module.__class__, module.group_score = OpenRouter, model.moe.group_score
    return built


def adapt(model: nn.Module, config: RunConfig) -> None:
    """Adds any LoRA to the blocks' linear layers and routed experts, and gives frozen weights the run's type.

    Routers get none. The model has no values yet.
    """
    if config.lora.rank:
        wanted = r"layers\.\d+\.attention\." if config.lora.targets == "attention" else _IN_A_BLOCK
        linear = [name for name, each in model.named_modules() if isinstance(each, nn.Linear)]
        targets = [name for name in linear if re.match(wanted, name) and config.lora.targets != "experts"]
        with torch.device("meta"):
            lora.add_adapters(model, config, [*targets, *(_experts_in(model) if config.lora.adapts_experts else ())])
    if config.has_frozen_weights:
        lora.hold_in(config.precision.dtype, model)


def freeze(model: nn.Module, config: RunConfig) -> None:
    """Puts a LoRA's own layers into a model that `adapt` has prepared. In an FP8 run they are quantised."""
    if config.lora.rank:
        freeze_layers(model, config, lambda layer, name: type(layer) is nn.Linear and bool(re.match(_IN_A_BLOCK, name)))
        freeze_experts(_experts_in(model).values(), config)


def _experts_in(model: nn.Module) -> dict[str, nn.Module]:
    return {name: each for name, each in model.named_modules() if isinstance(each, GroupedExperts)}


@torch.no_grad()
def initialise(config: RunConfig, part: Any, args: Any, fused: Parts, device: torch.device, *, offload: bool) -> None:
    """Allocates this rank's part of the model, and gives it initial weights that do not depend on the layout.

    Each unit is initialised whole, by TorchTitan's own code and from a seed of its own, and every rank keeps its
    slice. Initialising the shards directly gives all CPU ranks the same numbers.
    """
    part.to_empty(device="cpu" if offload else device)
    for buffer in part.buffers():  # FSDP brings only the parameters back to the device
        buffer.data = buffer.to(device)
    if tied := config.model.tie_embeddings:
        tie_embeddings(part)  # leaving the meta device unties them
    with torch.device("meta"):
        whole = build_model(config, args)
    # A tied weight takes the output layer's initial values: the embedding's would be far too large.
    units = [name for name in _ENDS[tied:] if getattr(part, name) is not None]
    targets = separated({**part.state_dict(), **dict(part.named_buffers())}, fused)
    for unit in (*units, *(f"layers.{name}" for name in part.layers)):
        alone = _only(whole, unit).to_empty(device=device)
        with seeded_for(unit, config.seed, device):
            alone.init_weights(buffer_device=device)
        for name, tensor in (*alone.named_parameters(), *alone.named_buffers()):
            copy_slice(targets[name], tensor)
        del alone
    lora.initialise_adapters(targets, config.seed, device)


def _only(whole: Any, unit: str) -> Any:
    """Returns a copy of the model in which only one unit is left, as if it were a pipeline stage."""
    dropped: dict[int, Any] = {id(getattr(whole, name)): None for name in _ENDS if name != unit}
    kept = {name: copy.deepcopy(block) for name, block in whole.layers.items() if f"layers.{name}" == unit}
    return copy.deepcopy(whole, dropped | {id(whole.layers): nn.ModuleDict(kept)})
