"""Finds a model's blocks, and gives them FP8, activation checkpointing and compilation."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from primus.backends.transformers import mamba
from primus.backends.transformers.experts import RoutedExperts, routed_experts
from primus.backends.transformers.routers import ROUTERS, watched
from primus.backends.transformers.shared_keys import with_keys_returned
from primus.config.schema import RunConfig
from primus.training.activation_checkpointing import checkpoint_and_compile
from primus.training.checkpointing_policies import layer_policies
from primus.training.fp8 import convert_to_fp8
from primus.training.lora.frozen import freeze_experts, freeze_layers
from primus.training.lora.layers import acts_as_linear
from primus.training.patching import replace
from primus.training.tensors import is_adapter

IN_ATTENTION = "attn|attention"
_MOST_GRAPHS = 32
"""The graphs that one class of block may have. Gemma 4's has six kinds, each with a policy or two, and evaluates."""
_Gemms = dict[str, Callable[[torch.Size], bool]]


def is_dense_linear(layer: nn.Module, name: str) -> bool:
    is_routed = not {"experts", *ROUTERS}.isdisjoint(name.split("."))
    return not is_routed and (type(layer) is Conv1D or acts_as_linear(layer))


def blocks_of(model: nn.Module) -> nn.ModuleList:
    """Returns the model's blocks: the list of modules that holds most of the language model's parameters."""
    modules = (each for name, each in model.named_modules() if not re.search("vision|visual|image|audio", name))
    lists = [each for each in modules if isinstance(each, nn.ModuleList)]
    return max(lists, key=lambda each: sum(weight.numel() for weight in each.parameters()), default=nn.ModuleList())


def has_eager_experts(module: nn.Module) -> bool:
    """Returns whether the module has experts that the model's own code computes, on as many tokens as chose them."""
    names = (f"{name} {type(each).__name__}".lower() for name, each in module.named_modules())
    return not routed_experts(module) and any("expert" in name for name in names)


def compiled_parts(block: nn.Module, config: RunConfig) -> list[nn.Module]:
    """Returns the block if it can be compiled whole, and otherwise those of its children that can."""

    def stays_eager(module: nn.Module) -> bool:
        return has_eager_experts(module) or mamba.has_scan_kernels(module, config)

    if not stays_eager(block):
        return [block]
    parts = [each for name, each in block.named_children() if name not in ROUTERS and not stays_eager(each)]
    return [each for each in parts if any(weight.ndim > 1 for weight in each.parameters())]


def convert_layers(block: nn.Module, config: RunConfig) -> None:
    """Gives a block a LoRA's frozen layers, or in FP8 training torchao's, if their sizes are multiples of 16.

    Routers never take FP8, since they decide between close alternatives. Routed experts take it by their grouped GEMM.
    """

    def wanted(layer: Any, name: str) -> bool:
        return (
            type(layer) is nn.Linear
            and is_dense_linear(layer, name)
            and not any(size % 16 for size in layer.weight.shape)
        )

    if config.lora.rank:
        freeze_layers(block, config, is_dense_linear)
        freeze_experts({owner for each in routed_experts(block).values() for owner, _ in each.projections()}, config)
    elif config.precision.scaling:
        convert_to_fp8(block, config, wanted)
    mamba.call_replaced_projections(block)


def wrap_block(block: nn.Module, config: RunConfig, policy: str) -> nn.Module:
    """Returns the block under a checkpointing policy, and compiled as far as the run asks and the block allows.

    A block with routed experts is taken in pieces in two cases. No compiled frame may enclose the exchange of `ep`. And
    a policy that keeps some results must not recompute the routing, which another rounding could change.
    """
    own = {name: weight for name, weight in block.state_dict().items() if not is_adapter(name)}
    in_attention = {tuple(sorted(weight.shape)) for name, weight in own.items() if re.search(IN_ATTENTION, name)}
    gemms: _Gemms = {
        "selective": lambda _: False,
        "attention": lambda _: False,
        "projections": lambda weight: (min(weight), max(weight)) in in_attention,
        "gemms": lambda weight: min(weight) != config.lora.rank,  # an adapter's GEMMs are cheap to repeat
    }
    keeps_some, whole = policy in gemms, partial(_wrap_whole, config=config, policy=policy, gemms=gemms)
    is_whole = config.parallelism.ep == 1 and not keeps_some and compiled_parts(block, config) == [block]
    if is_whole or not routed_experts(block):
        return watched(block, config, whole)

    def in_pieces(block: nn.Module) -> nn.Module:
        _wrap_pieces(block, config, policy if keeps_some else "none", gemms)
        return checkpoint_and_compile(block, config, "none" if keeps_some else policy, gemms, compiles=False)

    return watched(block, config, in_pieces)


def _wrap_whole(module: nn.Module, config: RunConfig, policy: str, gemms: _Gemms) -> nn.Module:
    parts = compiled_parts(module, config) if config.train.compile else []
    if parts:
        # The `kernels` package sets and resets a variable around an attention's or a mixer's forward pass. The compiler
        # would otherwise give up on any checkpoint that holds one.
        replace("torch._dynamo.config", "skip_fwd_side_effects_in_bwd_under_checkpoint", True)
    for part in parts if parts != [module] else ():
        part.forward = torch.compile(part.forward)
    wrap = partial(checkpoint_and_compile, config=config, policy=policy, gemms=gemms, compiles=parts == [module])
    return with_keys_returned(module, wrap)


def _wrap_pieces(module: nn.Module, config: RunConfig, policy: str, gemms: _Gemms) -> None:
    """Checkpoints and compiles each part beside the routed experts on its own. The experts keep all or nothing."""
    for name, child in module.named_children():
        if isinstance(child, RoutedExperts):
            child.recomputes = policy not in ("gemms", "none")
            if config.train.compile:
                child.compile_in_pieces()
        elif routed_experts(child) or isinstance(child, nn.ModuleList | nn.ModuleDict):
            _wrap_pieces(child, config, policy, gemms)
        elif weights := list(child.parameters()):
            # A linear layer keeps only its input anyway, and so does a norm if it is compiled.
            is_lean = hasattr(child, "in_features") or (config.train.compile and all(each.ndim < 2 for each in weights))
            module.add_module(name, _wrap_whole(child, config, "none" if is_lean or name in ROUTERS else policy, gemms))


def prepare_blocks(model: nn.Module, config: RunConfig) -> nn.ModuleList:
    """Applies activation checkpointing and compilation to the model's blocks in place, and returns them."""
    blocks, policies = blocks_of(model), layer_policies(config)
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _MOST_GRAPHS)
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
