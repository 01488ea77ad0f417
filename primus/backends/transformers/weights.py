"""Gives a model its weights, from scratch or from a Hugging Face folder. No rank holds more than a block whole."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from primus.backends.transformers.blocks import blocks_of
from primus.backends.transformers.model import skeleton
from primus.backends.transformers.published import PublishedFiles, first_names
from primus.config.schema import RunConfig
from primus.errors import RunFailure
from primus.training.lora.files import open_pretrained
from primus.training.tensors import copy_slice, plain_name, seeded_for, unwrapped


def named_weights(model: nn.Module) -> dict[str, Tensor]:
    """Returns the tensors of a checkpoint: each parameter once, even if it is tied, and the persistent buffers."""
    repeated = {plain_name(name) for name, first in first_names(model).items() if name != first}
    return {plain_name(name): unwrapped(each) for name, each in model.state_dict().items() if name not in repeated}


def allocate(model: nn.Module, device: torch.device) -> None:
    """Allocates the weights on the device. Unlike a plain `to_empty`, it keeps the buffers' values and the ties."""
    ties, buffers = first_names(model), dict(model.named_buffers(remove_duplicate=False))
    model.to_empty(device=device)
    tied = {name: model.get_parameter(first) for name, first in ties.items() if name != first}
    buffers = {name: each.detach().to(device) for name, each in buffers.items()}  # Falcon Mamba has Parameters
    for name, tensor in (tied | buffers).items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, tensor)


@torch.no_grad()
def initialise(config: RunConfig, targets: Mapping[str, Tensor], device: torch.device) -> None:
    """Fills this rank's shards. The library initialises each block, and the rest, whole and from its own seed."""
    whole = skeleton(config, but_vectors=True)
    blocks = [list(block.modules()) for block in blocks_of(whole)]
    in_blocks = {module for block in blocks for module in block}
    for number, modules in enumerate([[each for each in whole.modules() if each not in in_blocks], *blocks]):
        matrices = {weight for module in modules for weight in module.parameters(recurse=False) if weight.is_meta}
        for weight in matrices:
            torch.utils.swap_tensors(weight, nn.Parameter(torch.full_like(weight, torch.nan, device=device)))
        for module in modules:
            module._is_hf_initialized = False
        with seeded_for(f"unit {number}", config.seed, device):
            whole.initialize_weights()
        own = {weight for module in modules for weight in module.parameters(recurse=False)}
        for name, weight in ((name, weight) for name, weight in whole.named_parameters() if weight in own):
            if weight.sum().isnan():
                raise RunFailure(f"{config.model.name}'s class does not initialise {name}. Start from trained weights.")
            copy_slice(targets[name], weight)
        for weight in matrices:
            torch.utils.swap_tensors(weight, nn.Parameter(torch.empty_like(weight, device="meta")))


def load_pretrained(config: RunConfig, targets: Mapping[str, Tensor], folder: Path) -> None:
    plain, files = skeleton(config), open_pretrained(folder)
    missing = dict(plain.named_parameters())
    for name, shape in PublishedFiles(plain, files).load(files, targets):
        if shape != list(targets[name].shape):
            raise RunFailure(f"{folder} has {name} as {shape}, where the model needs {list(targets[name].shape)}.")
        missing.pop(name, None)
    if missing:
        name = next(iter(missing))
        raise RunFailure(f"{folder} has no {name} of shape {list(missing[name].shape)}, which the model needs.")
