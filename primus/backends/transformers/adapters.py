"""Chooses the layers that get a LoRA, so that every adapter of a new run takes a gradient."""

import re
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from primus.backends.transformers import mamba
from primus.backends.transformers.model import IN_ATTENTION, blocks_of, is_dense_linear, weights_on_meta
from primus.backends.transformers.probe import model_to_probe, probe
from primus.config.schema import RunConfig
from primus.errors import RunFailure
from primus.training.lora import layers as lora
from primus.training.lora.files import saved_adapter_layers

_NO_OUT_PROJ_IN_PEFT = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
"""peft refuses an adapter on `out_proj` for these types of model, so it could not load such an export either."""


def targeted_layers(model: Any, config: RunConfig) -> list[str]:
    """Returns the linear layers of the blocks that `lora.targets` asks for, except routers and routed experts."""
    if not config.lora.rank:
        return []
    in_blocks = set(blocks_of(model).modules())
    names = [name for name, each in model.named_modules() if each in in_blocks and is_dense_linear(each, name)]
    if model.config.model_type in _NO_OUT_PROJ_IN_PEFT:
        names = [name for name in names if not name.endswith(".out_proj")]
    return [name for name in names if config.lora.targets == "all" or _is_in_attention(model, name)]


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
        raise RunFailure(
            f"the saved adapter is for {absent[0]}, which this release of transformers does not build. "
            "Use the release that the adapter was trained with."
        )
    layers = saved or targeted_layers(model, config)
    adapt(model, config, layers)
    reached = _weights_behind(probe(model, config, device))
    trained = [name for name in layers if reached.issuperset(model.get_submodule(name).lora_B.parameters())]
    if not trained:
        way_out = "Leave out lora.rank" if config.lora.targets == "all" else "Use lora.targets=all"
        raise RunFailure(f"{config.model.name} has no layers for lora.targets={config.lora.targets}. {way_out}.")
    notes = []
    if idle := sorted({name.rpartition(".")[2] for name in set(layers) - set(trained)}):
        outcome = "Their saved adapters are kept, and have no effect" if saved else "They get no adapter"
        count = len(layers) - len(trained)
        notes.append(f"No gradient reaches an adapter on {count} of the layers named {', '.join(idle)}. {outcome}.")
    return saved or trained, notes


def _weights_behind(output: Tensor) -> set[Tensor]:
    """Returns the weights that a backward pass from this tensor would give a gradient."""
    seen: set[Any] = set()
    pending: list[Any] = [output.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [before for before, _ in node.next_functions]
    return {node.variable for node in seen if type(node).__name__ == "AccumulateGrad"}
