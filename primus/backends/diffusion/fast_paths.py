"""One Wan block at a rank's own shapes, for the trials of FP8 and of compiled code."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from primus.backends.diffusion.model import Processor, float32_weights, lora_config, on_meta, wrap_block
from primus.config.convert import updated
from primus.config.schema import RunConfig
from primus.families import tokens_per_sample
from primus.kernels import checks as trials
from primus.kernels.attention import attention_kernel
from primus.kernels.checks import FastPath
from primus.training.checkpointing_policies import layer_policies
from primus.training.fp8 import convert_to_fp8

_TRIMMED_ROWS = 32
"""A run's prompts are trimmed to its longest caption, so the block that is tried gets a trimmed one too."""


def fp8_layers(config: RunConfig, device: torch.device) -> Iterator[FastPath]:
    plain = _block(dataclasses.replace(config, lora=dataclasses.replace(config.lora, rank=0)), device)
    convert_to_fp8(converted := trials.with_same_weights(plain), config)
    return trials.fp8_layers(converted, plain, config.train.local_batch_size * _tokens(config))


def compiled_blocks(config: RunConfig, device: torch.device) -> Iterator[FastPath]:
    model, batch, tokens, plain = config.model, config.train.local_batch_size, _tokens(config), _block(config, device)
    draw = functools.partial(torch.randn, dtype=getattr(torch, config.precision.dtype), device=device)
    by_token = model.video.takes_images and config.flow.image_share > 0
    hidden, text = draw(batch, tokens, model.dim), draw(batch, _TRIMMED_ROWS, model.dim)
    modulation = 0.1 * (draw(batch, tokens, 6, model.dim) if by_token else draw(batch, 6, model.dim))
    angles = torch.randn(1, tokens, 1, model.head_size // 2, device=device).repeat_interleave(2, -1)

    def run(block: Any, *inputs: Tensor) -> Tensor:
        return block(*inputs, (angles.cos(), angles.sin()))

    weights = trials.trained_weights(plain)
    for rung in (rungs := dict.fromkeys(layer_policies(config))):
        block = trials.with_same_weights(plain)
        if config.precision.scaling:
            convert_to_fp8(block, config)
        compiled, eager = functools.partial(run, wrap_block(block, config, rung)), functools.partial(run, plain)
        name = f"a block ({rung})" if len(rungs) > 1 else "a block"
        yield FastPath(name, compiled, eager, [hidden, text, modulation], weights)


def _block(config: RunConfig, device: torch.device) -> Any:
    transformer = on_meta(updated(config, {"model.n_layers": 1}))
    transformer.set_attn_processor(Processor(attention_kernel(config.kernels.attention), None))
    if config.lora.rank:
        with torch.device("meta"):
            transformer.add_adapter(lora_config(config.lora))
    block = transformer.blocks[0].to_empty(device=device)
    trials.randomise(block)
    for weight in set(block.parameters()) - float32_weights(block):
        weight.data = weight.data.to(getattr(torch, config.precision.dtype))
    return block


def _tokens(config: RunConfig) -> int:
    return -(-tokens_per_sample(config) // config.parallelism.cp)
