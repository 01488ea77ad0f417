"""Chooses the layers that get a LoRA, so that every adapter of a new run takes a gradient."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from primus.backends.transformers import mamba
from primus.backends.transformers.blocks import IN_ATTENTION, blocks_of, is_dense_linear
from primus.backends.transformers.expert_layouts import take_over_experts
from primus.backends.transformers.experts import routed_experts
from primus.backends.transformers.model import skeleton, weights_on_meta
from primus.backends.transformers.probe import model_to_probe, probe
from primus.config.convert import updated
from primus.config.schema import RunConfig
from primus.errors import RunFailure
from primus.training.expert_weights import is_transposed, matrices_of
from primus.training.lora import layers as lora
from primus.training.lora.expert_files import Factors, saved_factors
from primus.training.lora.files import saved_adapter_layers
from primus.training.tensors import trained_weights
from primus.weights.routed_experts import why_experts_keep_their_code

_NO_OUT_PROJ_IN_PEFT = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
"""peft refuses an adapter on `out_proj` for these types of model, so it could not load such an export either."""


def targeted_layers(model: Any, config: RunConfig) -> list[str]:
    """Returns the blocks' linear layers and modules of experts that `lora.targets` asks for. Routers are left out."""
    if not config.lora.rank:
        return []
    in_blocks, targets = set(blocks_of(model).modules()), config.lora.targets
    names = [name for name, each in model.named_modules() if each in in_blocks and is_dense_linear(each, name)]
    if model.config.model_type in _NO_OUT_PROJ_IN_PEFT:
        names = [name for name in names if not name.endswith(".out_proj")]
    names = [name for name in names if targets == "all" or (targets == "attention" and _is_in_attention(model, name))]
    return [*names, *(_holders_of_experts(model) if config.lora.adapts_experts else ())]


def _holders_of_experts(model: nn.Module) -> dict[str, nn.Module]:
    holders = {holder for each in routed_experts(blocks_of(model)).values() for holder, _ in each.projections()}
    return {name: each for name, each in model.named_modules() if each in holders}


def _is_in_attention(model: nn.Module, name: str) -> bool:
    """Tells by a layer's name or by its parent's class, since Nemotron-H names every kind of layer `mixer`."""
    owner = model.get_submodule(name.rpartition(".")[0])
    return bool(re.search(IN_ATTENTION, name)) or type(owner).__name__.endswith("Attention")


def add_adapters(model: nn.Module, config: RunConfig, layers: Sequence[str]) -> None:
    if layers:
        lora.add_adapters(model, config, layers)
        mamba.call_replaced_projections(model)


def adapt(model: nn.Module, config: RunConfig, layers: Sequence[str]) -> None:
    """Adds adapters to the named layers of a model that has no values yet, and sets the type of frozen weights."""
    with weights_on_meta():
        add_adapters(model, config, layers)
    if config.has_frozen_weights:
        lora.hold_in(config.precision.dtype, model)
    mamba.cast_multipliers(model, config.precision.dtype)


def choose_layers(config: RunConfig, device: torch.device, *, unmodified: bool) -> tuple[list[str], list[str]]:
    """Returns the layers to adapt, and notes for the user. All ranks call it together.

    A run that goes on from a saved adapter has that adapter's layers, whichever release and machine chose them.
    """
    if not config.lora.rank:
        return [], []
    by_rank: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, saved_adapter_layers(config) if dist.get_rank() == 0 else None)
    model, saved = model_to_probe(config, unmodified=unmodified), by_rank[0]
    if absent := sorted(set(saved) - dict(model.named_modules()).keys()):
        raise _not_built(absent[0])
    layers = saved or targeted_layers(model, config)
    adapt(model, config, layers)
    reached = _weights_behind(probe(model, config, device))
    trained = [name for name in layers if reached.issuperset(trained_weights(model.get_submodule(name)).values())]
    if not trained:
        way_out = "Leave out lora.rank" if config.lora.targets == "all" else "Use lora.targets=all"
        raise RunFailure(f"{config.model.name} has no layers for lora.targets={config.lora.targets}. {way_out}.")
    notes = []
    if config.lora.adapts_experts and config.model.n_moe_layers and not _holders_of_experts(model):
        cause = why_experts_keep_their_code(config) or "Primus does not know what their class computes"
        notes.append(f"The routed experts get no adapters, since {cause}.")
    if idle := sorted({name.rpartition(".")[2] for name in set(layers) - set(trained)}):
        outcome = "Their saved adapters are kept, and have no effect" if saved else "They get no adapter"
        count = len(layers) - len(trained)
        notes.append(f"No gradient reaches an adapter on {count} of the layers named {', '.join(idle)}. {outcome}.")
    return saved or trained, notes


def oriented_factors(config: RunConfig, adapter: Mapping[str, Tensor], *, for_peft: bool) -> dict[str, Factors]:
    """Returns a LoRA's adapters of experts in their weights' order, with products shaped as those weights are held.

    peft itself transposes the product where a class says that its weights are transposed, which Llama 4's does not.
    """
    if not (factors := saved_factors(adapter)):
        return {}
    model, oriented = skeleton(config), {}
    left_to_peft = {each for each in model.modules() if for_peft and is_transposed(each)}
    take_over_experts(model, updated(config, {"kernels.grouped_mm": "loop"}))
    for path, holder in _holders_of_experts(model).items():
        flips = is_transposed(holder) and holder not in left_to_peft
        for name in (f"{path}.{weight}" for weight in matrices_of(holder) if f"{path}.{weight}" in factors):
            oriented[name] = factors[name].transposed() if flips else factors[name]
    if absent := sorted(factors.keys() - oriented.keys()):
        raise _not_built(absent[0])
    return oriented


def _not_built(name: str) -> RunFailure:
    return RunFailure(
        f"the saved adapter is for {name}, which this release of transformers does not build. "
        "Use the release that the adapter was trained with."
    )


def _weights_behind(output: Tensor) -> set[Tensor]:
    """Returns the weights that a backward pass from this tensor would give a gradient."""
    seen: set[Any] = set()
    pending: list[Any] = [output.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [before for before, _ in node.next_functions]
    return {node.variable for node in seen if type(node).__name__ == "AccumulateGrad"}
