"""Builds one block of each kind at a rank's own shapes, for the start-up checks of FP8 and of compiled code.

Each block is built, converted, checkpointed and compiled by the run's own code, and runs no collective.
"""

import dataclasses
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torchtitan.config import JobConfig
from torchtitan.protocols.model_converter import build_model_converters
from torchtitan.protocols.train_spec import get_train_spec

from primus.backends.torchtitan import blocks, patches, placement
from primus.backends.torchtitan.activations import fused_kernels
from primus.backends.torchtitan.models import adapt, build_model, freeze, job_config, model_args
from primus.backends.torchtitan.parallelism import Dims
from primus.backends.torchtitan.projections import fuse_projections
from primus.config.schema import RunConfig
from primus.kernels import checks
from primus.kernels.checks import FastPath
from primus.kernels.mxfp4 import on_exact_operands
from primus.kernels.packed_attention import example_positions
from primus.training.checkpointing_policies import layer_policies
from primus.training.fp8.history import layer_with_own_scales, with_own_scales
from primus.training.fp8.linear import use_fused_operators
from primus.training.lora.fp8_checks import quantised_layers
from primus.training.tensors import trained_weights

_SPLIT_BY_TP = {**dict.fromkeys(("wq", "wk", "wv", "wq_b", "wkv_b", "w1", "w3"), -2), **dict.fromkeys(("wo", "w2"), -1)}
_ROUTING_MARGIN = 6.0


def fp8_layers(config: RunConfig, device: torch.device) -> Iterator[FastPath]:
    job, (batch, tokens) = job_config(config), _batch_shape(config)
    for name, plain in _one_block_models(config, job, device):
        model, rows = _converted(plain, config, job), batch * tokens
        layers = quantised_layers(model, rows) if config.lora.rank else checks.fp8_layers(model, plain, rows)
        for path in on_exact_operands(layers) if config.precision.bits == 4 else layers:
            yield dataclasses.replace(layer_with_own_scales(path), name=f"the {name}'s {path.name.split('.', 2)[-1]}")


def compiled_blocks(config: RunConfig, device: torch.device) -> Iterator[FastPath]:
    """Yields each kind of block, compiled, with its eager reference.

    torchao's FP8 experts are left out: they replace the weights, and `fp8.expert_options` checks their kernel.
    """
    job = job_config(config)
    for name, plain in _one_block_models(config, job, device):
        model = _converted(plain, config, job)
        for block in model.layers.values():
            blocks.split_in_halves(block, config)
        if job.activation_checkpoint.mode != "none":
            saved = sys.modules[get_train_spec(config.model.architecture).parallelize_fn.__module__]._op_sac_save_list
            blocks.checkpoint_blocks(model, config, job, model_compile_enabled=True, op_sac_save_list=saved)
        blocks.compile_blocks(model, config, job)
        (block,), (reference,) = model.layers.values(), plain.layers.values()
        run = functools.partial(_run, config, plain.rope)
        inputs = [_hidden_states(config, reference, device)]
        weights = trained_weights(reference)
        compute = with_own_scales(functools.partial(run, block), block)
        yield FastPath(f"a {name}", compute, functools.partial(run, reference), inputs, weights)


def _one_block_models(config: RunConfig, job: JobConfig, device: torch.device) -> Iterator[tuple[str, Any]]:
    """Yields a name and a model for each kind of block. The model has only `layers`, with that block, and `rope`."""
    args = model_args(config)
    args.update_from_config(job)
    with torch.device("meta"):
        whole: Any = build_model(config, args)
    policies = layer_policies(config)
    kinds = {
        (getattr(block, "moe_enabled", False), policies[int(key)]): (key, block)
        for key, block in reversed(whole.layers.items())
    }
    whole.layers, whole.tok_embeddings, whole.norm, whole.output = nn.ModuleDict(), None, None, None
    whole.to_empty(device=device).init_weights(buffer_device=device)
    (rope,) = whole.buffers()
    for (has_experts, policy), (key, block) in sorted(kinds.items()):
        _shrink_to_one_rank(block, config)
        if config.train.fuse_projections:
            fuse_projections(block, config)
        model: Any = nn.Module()
        model.layers, model.rope = nn.ModuleDict({key: block}), rope[: _batch_shape(config)[1]]
        if config.lora.rank:
            adapt(model, config)
        model.to_empty(device=device)
        checks.randomise(model)
        for buffer in model.buffers():
            buffer.zero_()
        for weight in model.parameters():
            weight.data = weight.data.to(_weights_dtype(config))
        if has_experts:
            nn.init.eye_(block.moe.router.gate.weight)
        name = "block with experts" if has_experts else "block"
        yield f"{name} ({policy})" if config.train.lighter_layers else name, model


def _shrink_to_one_rank(block: Any, config: RunConfig) -> None:
    """Gives the block's weights the shapes that one rank has under TP and EP."""
    layout = config.parallelism
    for name, weight in list(block.named_parameters()):
        owner, _, attribute = name.rpartition(".")
        shape = list(weight.shape)
        if owner == "moe.experts" and layout.ep > 1:
            shape[0] //= layout.ep
        elif split := _SPLIT_BY_TP.get(name.removesuffix(".weight").rpartition(".")[2]):
            shape[split] //= layout.tp
        setattr(module := block.get_submodule(owner), attribute, nn.Parameter(weight.new_empty(shape)))
        if isinstance(module, nn.Linear):
            module.out_features, module.in_features = shape
    if config.model.has_latent_attention:  # it repeats the rotary key once for each head
        block.attention.n_heads //= layout.tp
    if layout.ep > 1 and getattr(block, "moe_enabled", False):
        # The rank's experts stand in for the others' too, and so get as many tokens as the all-to-all would bring.
        block.moe.experts.register_forward_hook(_as_if_from_other_experts)


def _as_if_from_other_experts(_: nn.Module, __: object, outputs: Tensor) -> Tensor:
    """Scales each row differently, as if different experts had computed the rows.

    If all of a token's experts were the same expert, its router's gradient would be nothing but rounding errors.
    """
    return outputs * torch.arange(len(outputs), device=outputs.device).cos().to(outputs.dtype).unsqueeze(1)


def _converted(plain: nn.Module, config: RunConfig, job: JobConfig) -> Any:
    """Returns a copy of the model that shares its weights, with the run's FP8 converters applied."""
    freeze(model := checks.with_same_weights(plain), config)
    alone = Dims(dp_replicate=1, dp_shard=1, cp=1, tp=1, pp=1, ep=1, etp=1, world_size=1)
    build_model_converters(job, alone).convert(model)
    if kernels := fused_kernels(config):
        use_fused_operators(model, config, kernels)
    if config.on_cpu:
        patches.adapt_model(model)
    return model


def _hidden_states(config: RunConfig, block: Any, device: torch.device) -> Tensor:
    """Returns a random input for the block.

    With experts, a token's first values select its experts by a wide margin, so that no rounding error routes it to
    other experts.
    """
    model, (batch, tokens) = config.model, _batch_shape(config)
    hidden = torch.randn(batch * tokens, model.dim, dtype=_weights_dtype(config), device=device)
    if getattr(block, "moe_enabled", False):
        experts = min(model.moe.n_experts, model.dim)
        chosen = torch.arange(len(hidden) * model.moe.top_k, device=device).view(len(hidden), -1) % experts
        hidden[:, :experts] = -_ROUTING_MARGIN
        hidden.scatter_(1, chosen, _ROUTING_MARGIN)
    return hidden.view(batch, tokens, -1)


def _run(config: RunConfig, rope: Tensor, block: nn.Module, hidden: Tensor) -> Tensor:
    positions = example_positions(*_batch_shape(config), hidden.device) if config.isolates_documents else None
    output = block(hidden, rope, attention_masks=positions, positions=positions)
    return output[0] if isinstance(output, tuple) else output


def _weights_dtype(config: RunConfig) -> torch.dtype:
    return getattr(torch, config.precision.dtype)


def _batch_shape(config: RunConfig) -> tuple[int, int]:
    return placement.microbatch_size(config), config.train.seq_len // config.parallelism.cp
