"""Builds a family's transformer with Primus's attention kernels, Ulysses, FP8, LoRA, checkpointing and FSDP."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from primus.backends.diffusion.adapter import Adapter
from primus.config.schema import RunConfig
from primus.kernels.attention import attention_kernel
from primus.kernels.ulysses import Ulysses
from primus.training.activation_checkpointing import checkpoint_and_compile
from primus.training.checkpointing_policies import layer_policies
from primus.training.fp8 import convert_to_fp8
from primus.training.fsdp import Meshes, shard_model
from primus.training.lora.layers import initialise_adapters, lora_config
from primus.training.tensors import copy_slice, plain_name, seeded_for


def on_meta(adapter: Adapter, depth: int | None = None) -> Any:
    with torch.device("meta"):
        return adapter.transformer(depth)


def build_transformer(adapter: Adapter, name: str, meshes: Meshes, device: torch.device) -> Any:
    """Returns this rank's part of the pipeline's transformer of that name, with random weights."""
    config, transformer = adapter.config, on_meta(adapter)
    ulysses = None if meshes.context is None else Ulysses(meshes.context)
    adapter.use_attention(transformer, attention_kernel(config.kernels.attention), ulysses)
    if config.precision.scaling:
        for block_list in adapter.block_lists:
            convert_to_fp8(transformer.get_submodule(block_list), config)
    if config.lora.rank:
        add_lora(adapter, transformer)
    for (block_list, index), policy in zip(_places(adapter, transformer), layer_policies(config), strict=True):
        blocks = transformer.get_submodule(block_list)
        blocks[index] = wrap_block(blocks[index], config, policy)
    if config.world_size > 1 or config.precision.dtype != "float32":
        _shard(adapter, transformer, meshes)
    transformer.to_empty(device=device)
    _initialise(adapter, transformer, name, device)
    return transformer


def add_lora(adapter: Adapter, transformer: Any) -> None:
    """Adds the run's LoRA to a transformer on the meta device, and freezes the rest of it."""
    with torch.device("meta"):
        transformer.add_adapter(lora_config(adapter.config.lora, adapter.lora_targets()))


def blocks_of(adapter: Adapter, transformer: Any) -> list[nn.Module]:
    return [block for block_list in adapter.block_lists for block in transformer.get_submodule(block_list)]


def named_weights(transformer: nn.Module) -> dict[str, nn.Parameter]:
    """Returns the weights under diffusers' names, without what a LoRA or a checkpoint wrapper adds to those."""
    return {plain_name(name): weight for name, weight in transformer.named_parameters()}


def float32_weights(adapter: Adapter, module: nn.Module) -> set[nn.Parameter]:
    return {weight for name, weight in module.named_parameters() if adapter.is_kept_in_float32(name)}


def wrap_block(block: Any, config: RunConfig, policy: str) -> nn.Module:
    """Returns the block under that activation checkpointing policy, compiled if the run compiles."""
    dim, narrowest = config.model.dim, min(config.model.dim, config.model.ffn_dim)
    gemms: dict[str, Callable[[torch.Size], bool]] = {
        "selective": lambda _: False,  # attention is most of a block's work, and its output small
        "attention": lambda _: False,
        "projections": lambda weight: weight == (dim, dim),
        "gemms": lambda weight: min(weight) >= narrowest,  # a LoRA's GEMMs are cheap to repeat
    }
    return checkpoint_and_compile(block, config, policy, gemms, compiles=config.train.compile)


def _places(adapter: Adapter, transformer: Any) -> Iterator[tuple[str, int]]:
    """Yields each block's list, and its index in that list."""
    for block_list in adapter.block_lists:
        yield from ((block_list, index) for index in range(len(transformer.get_submodule(block_list))))


def _shard(adapter: Adapter, transformer: Any, meshes: Meshes) -> None:
    config, dtype = adapter.config, getattr(torch, adapter.config.precision.dtype)
    in_float32, replicated = list[nn.Module](), set[nn.Parameter]()
    if dtype != torch.float32:
        # FSDP casts a whole unit to one type. The tables and norms are small, so every rank keeps them whole.
        in_float32 = [transformer.get_submodule(adapter.time_embedder)] if adapter.time_embedder else []
        replicated = float32_weights(adapter, transformer).difference(*(each.parameters() for each in in_float32))
    blocks = blocks_of(adapter, transformer)
    shard_model(transformer, blocks, config, meshes, in_float32=in_float32, replicated=replicated)

    def cast_inputs(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, kwargs | {key: kwargs[key].to(dtype) for key in adapter.cast_inputs}

    transformer.register_forward_pre_hook(cast_inputs, with_kwargs=True)


def _initialise(adapter: Adapter, transformer: Any, name: str, device: torch.device) -> None:
    """Has the library initialise one part at a time, unsharded, and keeps this rank's slice of each."""
    seed, weights = adapter.config.seed, named_weights(transformer)
    buffers = {plain_name(key): buffer for key, buffer in transformer.named_buffers()}

    def take(part: nn.Module, prefix: str) -> None:
        for key, whole in part.named_parameters(prefix):
            copy_slice(weights[key], whole)
        for key, table in part.named_buffers(prefix):  # rotary tables are in no checkpoint, and are still unset
            buffers[key].copy_(table)

    with device:
        with seeded_for(name, seed, device):
            take(adapter.transformer(depth=0), "")
        for number, (block_list, index) in enumerate(_places(adapter, transformer)):
            with seeded_for(f"{name}.{number}", seed, device):
                take(adapter.block(block_list), f"{block_list}.{index}")
    initialise_adapters(weights, seed, device, f"{name}.")
