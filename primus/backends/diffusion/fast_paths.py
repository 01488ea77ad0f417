"""One block of each kind at a rank's shapes, for the start-up checks of FP8 layers and of compiled code."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from primus.backends.diffusion.adapter import Adapter
from primus.backends.diffusion.model import add_lora, float32_weights, on_meta, wrap_block
from primus.config.schema import RunConfig
from primus.families import tokens_per_sample
from primus.kernels import checks
from primus.kernels.attention import attention_kernel
from primus.kernels.checks import FastPath
from primus.training.checkpointing_policies import layer_policies
from primus.training.fp8 import convert_to_fp8
from primus.training.tensors import trained_weights


def fp8_layers(adapter: Adapter, device: torch.device) -> Iterator[FastPath]:
    config = adapter.config
    for block_list in adapter.block_lists:
        plain = _random_block(adapter, block_list, device, with_lora=False)
        convert_to_fp8(converted := checks.with_same_weights(plain), config)
        yield from checks.fp8_layers(converted, plain, config.train.local_batch_size * _tokens_on_a_rank(config))


def compiled_blocks(adapter: Adapter, device: torch.device) -> Iterator[FastPath]:
    config, policies = adapter.config, dict.fromkeys(layer_policies(adapter.config))
    for block_list in adapter.block_lists:
        plain = _random_block(adapter, block_list, device, with_lora=bool(config.lora.rank))
        inputs, run = adapter.block_call(block_list, _tokens_on_a_rank(config), device)
        weights, kind = trained_weights(plain), f" of {block_list}" if adapter.block_lists[1:] else ""
        for policy in policies:
            block = checks.with_same_weights(plain)
            if config.precision.scaling:
                convert_to_fp8(block, config)
            compiled, eager = functools.partial(run, wrap_block(block, config, policy)), functools.partial(run, plain)
            name = f"a block{kind} ({policy})" if len(policies) > 1 else f"a block{kind}"
            yield FastPath(name, compiled, eager, inputs, weights)


def _random_block(adapter: Adapter, block_list: str, device: torch.device, *, with_lora: bool) -> Any:
    """Returns an unsharded block whose weights have the types in which FSDP would gather them."""
    config, transformer = adapter.config, on_meta(adapter, depth=1)
    adapter.use_attention(transformer, attention_kernel(config.kernels.attention), None)
    if with_lora:
        add_lora(adapter, transformer)
    block = transformer.get_submodule(block_list)[0].to_empty(device=device)
    checks.randomise(block)
    for weight in set(block.parameters()) - float32_weights(adapter, block):
        weight.data = weight.data.to(getattr(torch, config.precision.dtype))
    return block


def _tokens_on_a_rank(config: RunConfig) -> int:
    return -(-tokens_per_sample(config) // config.parallelism.cp)
