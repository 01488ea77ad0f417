"""Puts torchao's FP8 linear layers into the blocks of diffusers and transformers.

`linear` gives such layers Primus's own casts, and `history` the scales of `precision=fp8_delayed`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch._inductor.config
from torch import nn

from primus.config.schema import RunConfig
from primus.training.fp8.linear import use_fused_operators
from primus.training.tensors import is_adapter


def convert_to_fp8(blocks: nn.Module, config: RunConfig, wanted: Callable[[Any, str], bool] = lambda *_: True) -> None:
    """Replaces each linear layer for which `wanted(layer, name)` holds, except a LoRA's."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    if config.precision.scaling == "rowwise":  # as TorchTitan does, against pytorch/pytorch#150859
        torch._inductor.config.emulate_precision_casts = True
    recipe = dataclasses.replace(
        Float8LinearConfig.from_recipe_name(config.precision.scaling),
        emulate=config.on_cpu,
        pad_inner_dim=True,  # a batch's tokens are seldom a multiple of 16
    )
    convert_to_float8_training(
        blocks, config=recipe, module_filter_fn=lambda layer, name: not is_adapter(name) and wanted(layer, name)
    )
    if config.precision.delayed:
        use_fused_operators(blocks, config, "inductor")


def count_fp8_layers(config: RunConfig, *models: nn.Module) -> tuple[dict[str, Any], str]:
    """Returns the number of FP8 layers, as facts for `result.json` and as a note for the user."""
    layers = sum(type(module).__name__ == "Float8Linear" for model in models for module in model.modules())
    note = f"The blocks' {layers} linear layers compute in {'emulated FP8' if config.on_cpu else 'FP8'}."
    return {"fp8_layers": layers, "fp8_emulated": config.on_cpu}, note
