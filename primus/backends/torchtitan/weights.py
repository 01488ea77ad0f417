"""Gives a sharded model the same first weights under every layout.

Each unit is initialised whole, by TorchTitan's own code and from a seed of its own, and every rank
keeps its slice. Initialising the shards directly gives all CPU ranks the same numbers.
"""

import copy
from typing import Any

import torch
from torch import nn

from primus.backends.tensors import copy_slice, plain_name, seeded_for

_ENDS = ("tok_embeddings", "norm", "output")


def initialise(part: Any, whole: Any, seed: int, device: torch.device) -> None:
    """`whole` is the unsharded model on the meta device, and `part` this rank's share of it."""
    tied = whole.output.weight is whole.tok_embeddings.weight
    # A tied weight takes the output layer's initial values: the embedding's would be far too large.
    units = [name for name in _ENDS[tied:] if getattr(part, name) is not None]
    tensors = (*part.named_parameters(remove_duplicate=False), *part.named_buffers())
    targets = {plain_name(name): tensor for name, tensor in tensors}
    for unit in (*units, *(f"layers.{name}" for name in part.layers)):
        alone = _only(whole, unit).to_empty(device=device)
        with seeded_for(unit, seed, device):
            alone.init_weights(buffer_device=device)
        for name, tensor in (*alone.named_parameters(), *alone.named_buffers()):
            copy_slice(targets[name], tensor)
        del alone


def _only(whole: Any, unit: str) -> Any:
    """A copy of the model with one unit left in it, as a pipeline stage is."""
    dropped: dict[int, Any] = {id(getattr(whole, name)): None for name in _ENDS if name != unit}
    kept = {name: copy.deepcopy(block) for name, block in whole.layers.items() if f"layers.{name}" == unit}
    return copy.deepcopy(whole, dropped | {id(whole.layers): nn.ModuleDict(kept)})
