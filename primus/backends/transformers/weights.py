"""Gives a model its weights, from scratch or from a Hugging Face folder. No rank holds more than a block whole."""

import copy
import importlib.util
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from primus.backends.adapter_files import open_pretrained
from primus.backends.tensors import copy_slice, plain_name, seeded_for, unwrapped
from primus.backends.transformers.model import blocks_of, skeleton
from primus.config.schema import RunConfig
from primus.errors import RunFailure

CONVERTS_WEIGHTS = importlib.util.find_spec("transformers.core_model_loading") is not None
"""From transformers 5, a model may hold its weights otherwise than its files do, such as all experts in one."""


def first_names(model: nn.Module) -> dict[str, str]:
    """For each name of a parameter, the first one that it has. They differ where weights are tied."""
    first: dict[Tensor, str] = {}
    return {name: first.setdefault(weight, name) for name, weight in model.named_parameters(remove_duplicate=False)}


def named_weights(model: nn.Module) -> dict[str, Tensor]:
    """Each parameter once, and the buffers that a checkpoint has."""
    repeated = {plain_name(name) for name, first in first_names(model).items() if name != first}
    return {plain_name(name): unwrapped(each) for name, each in model.state_dict().items() if name not in repeated}


def allocate(model: nn.Module, device: torch.device) -> None:
    """`to_empty`, which by itself would wipe the buffers and undo the ties."""
    ties, buffers = first_names(model), dict(model.named_buffers(remove_duplicate=False))
    model.to_empty(device=device)
    tied = {name: model.get_parameter(first) for name, first in ties.items() if name != first}
    for name, tensor in (tied | {name: each.to(device) for name, each in buffers.items()}).items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, tensor)


@torch.no_grad()
def initialise(config: RunConfig, targets: Mapping[str, Tensor], device: torch.device) -> None:
    """Each block, and all the rest, is initialised whole by the library's own code and from a seed of its own."""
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
            if weight.isnan().any():
                raise RunFailure(f"{config.model.name}'s class does not initialise {name}. Start from trained weights.")
            copy_slice(targets[name], weight)
        for weight in matrices:
            torch.utils.swap_tensors(weight, nn.Parameter(torch.empty_like(weight, device="meta")))


def load_pretrained(config: RunConfig, targets: Mapping[str, Tensor], folder: Path) -> None:
    plain = skeleton(config)
    ties, missing = first_names(plain), dict(plain.named_parameters())
    for name, whole in _read(plain, open_pretrained(folder)):
        first = ties.get(name, name)
        if first not in targets or (name != first and first not in missing):
            continue
        if whole.shape != targets[first].shape:
            raise RunFailure(
                f"{folder} has {name} as {list(whole.shape)}, where the model needs {list(targets[first].shape)}."
            )
        copy_slice(targets[first], whole)
        missing.pop(first, None)
    for name, weight in missing.items():
        raise RunFailure(f"{folder} has no {name} of shape {list(weight.shape)}, which the model needs.")


def _read(model: Any, files: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """The files' tensors as the model holds them, one at a time."""
    wanted = model.state_dict()
    if CONVERTS_WEIGHTS:
        yield from _converted(model, files, wanted)
        return
    for key, file in files.items():
        name = key
        for pattern, replacement in model._checkpoint_conversion_mapping.items():
            name = re.sub(pattern, replacement, name) if name not in wanted else name
        for candidate in {name, f"{model.base_model_prefix}.{name}"} & wanted.keys():
            yield candidate, file.get_tensor(key)


def _converted(model: Any, files: Mapping[str, Any], wanted: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """By the library's own rules, as `from_pretrained` applies them to all tensors at once."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules, prefix = get_model_conversion_mapping(model), model.base_model_prefix
    renamings = [each for each in rules if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in rules if isinstance(each, loading.WeightConverter)]
    parts = defaultdict(list)
    for key in sorted(files, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, wanted)
        if name not in wanted:
            name, pattern = loading.rename_source_key(key, [], [], prefix, wanted)
        if name in wanted and pattern:
            parts[name].append((key, pattern))
        elif name in wanted:
            yield name, files[key].get_tensor(key)
    for name, sources in parts.items():
        converter = copy.deepcopy(next(each for each in converters if sources[0][1] in each.source_patterns))
        for key, pattern in sources:
            converter.add_tensor(name, key, pattern, files[key].get_tensor(key))
        for target, whole in converter.convert(name, model=model, config=model.config).items():
            yield target, whole[0] if isinstance(whole, list) else whole
