"""Finds a model's blocks, and gives them FP8, activation checkpointing and compilation."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from primus.backends.transformers import mamba
from primus.backends.transformers.routers import ROUTERS
from primus.config.schema import RunConfig
from primus.training.activation_checkpointing import checkpoint_and_compile
from primus.training.checkpointing_policies import layer_policies
from primus.training.fp8 import convert_to_fp8
from primus.training.lora.frozen import freeze_layers
from primus.training.tensors import is_adapter

IN_ATTENTION = "attn|attention"


def is_dense_linear(layer: nn.Module, name: str) -> bool:
    is_routed = not {"experts", *ROUTERS}.isdisjoint(name.split("."))
    return type(layer) in (nn.Linear, Conv1D) and not is_routed


def blocks_of(model: nn.Module) -> nn.ModuleList:
    """Returns the model's blocks: the list of modules that holds most of the language model's parameters."""
    modules = (each for name, each in model.named_modules() if not re.search("vision|visual|audio", name))
    lists = [each for each in modules if isinstance(each, nn.ModuleList)]
    return max(lists, key=lambda each: sum(weight.numel() for weight in each.parameters()), default=nn.ModuleList())


def has_experts(module: nn.Module) -> bool:
    return any("expert" in f"{name} {type(each).__name__}".lower() for name, each in module.named_modules())


def compiled_parts(block: nn.Module, config: RunConfig) -> list[nn.Module]:
    """Returns the block if it can be compiled whole, and otherwise those of its children that can.

    Experts stay eager since their number of tokens depends on the data, and routers since hooks watch them.
    """

    def stays_eager(module: nn.Module) -> bool:
        return has_experts(module) or mamba.has_scan_kernels(module, config)

    if not stays_eager(block):
        return [block]
    parts = [each for name, each in block.named_children() if name not in ROUTERS and not stays_eager(each)]
    return [each for each in parts if any(weight.ndim > 1 for weight in each.parameters())]


def convert_layers(block: nn.Module, config: RunConfig) -> None:
    """Gives a block a LoRA's frozen layers, or in FP8 training torchao's, if their sizes are multiples of 16.

    Routers never take FP8 since they decide between close alternatives, and routed experts since one may get no token
    to take a scale from.
    """

    def wanted(layer: Any, name: str) -> bool:
        return (
            type(layer) is nn.Linear
            and is_dense_linear(layer, name)
            and not any(size % 16 for size in layer.weight.shape)
        )

    if config.lora.rank:
        freeze_layers(block, config, is_dense_linear)
    elif config.precision.scaling:
        convert_to_fp8(block, config, wanted)
    mamba.call_replaced_projections(block)


def wrap_block(block: nn.Module, config: RunConfig, policy: str) -> nn.Module:
    """Returns the block under a checkpointing policy, and compiled as far as the run asks and the block allows."""
    own = {name: weight for name, weight in block.state_dict().items() if not is_adapter(name)}
    in_attention = {tuple(sorted(weight.shape)) for name, weight in own.items() if re.search(IN_ATTENTION, name)}
    gemms: dict[str, Callable[[torch.Size], bool]] = {
        "selective": lambda _: False,
        "attention": lambda _: False,
        "projections": lambda weight: (min(weight), max(weight)) in in_attention,
        "gemms": lambda weight: min(weight) != config.lora.rank,  # an adapter's GEMMs are cheap to repeat
    }
    parts = compiled_parts(block, config) if config.train.compile else []
    for part in parts if parts != [block] else ():
        part.forward = torch.compile(part.forward)
    return checkpoint_and_compile(block, config, policy, gemms, compiles=parts == [block])


def prepare_blocks(model: nn.Module, config: RunConfig) -> nn.ModuleList:
    """Applies activation checkpointing and compilation to the model's blocks in place, and returns them."""
    blocks, policies = blocks_of(model), layer_policies(config)
    for index, block in enumerate(blocks):
        for module in block.modules():
            if isinstance(getattr(module, "experts", None), nn.ModuleList | nn.ModuleDict):
                module.register_forward_hook(_give_idle_experts_gradients)
        blocks[index] = wrap_block(block, config, policies[index % len(policies)])
    return blocks


def _give_idle_experts_gradients(module: Any, _: Any, output: Any) -> None:
    """Gives zero gradients to the experts that got no token, in a layer whose experts are separate modules.

    Their rank would otherwise reduce fewer gradients than the other ranks.
    """
    hidden, weights = output[0] if isinstance(output, tuple) else output, list(module.experts.parameters())

    def fill(_: Tensor) -> None:
        for weight in weights:
            if weight.grad is None and weight.requires_grad:
                weight.grad = torch.zeros_like(weight)

    if hidden.requires_grad:
        hidden.register_hook(fill)
