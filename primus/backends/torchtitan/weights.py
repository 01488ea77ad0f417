"""A sharded model's weights: initial values that no layout changes, and to and from a Hugging Face folder."""

import copy
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchtitan.protocols.train_spec import get_train_spec

from primus.backends.tensors import copy_slice, plain_name, seeded_for
from primus.backends.torchtitan.models import model_args
from primus.backends.weight_files import open_weights
from primus.config.schema import RunConfig
from primus.errors import RunFailure
from primus.weights.shards import TRANSFORMERS

_ENDS = ("tok_embeddings", "norm", "output")


def initialise(part: Any, whole: Any, seed: int, device: torch.device) -> None:
    """`whole` is the unsharded model on the meta device, and `part` this rank's share of it.

    Each unit is initialised whole, by TorchTitan's own code and from a seed of its own, and every rank keeps its
    slice. Initialising the shards directly gives all CPU ranks the same numbers.
    """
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


def renamed(config: RunConfig, weights: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    adapter = _adapter(config)
    for name in weights:
        yield from adapter.to_hf({name: weights[name]}).items()


def load_pretrained(config: RunConfig, folder: Path, weights: Mapping[str, Tensor]) -> None:
    adapter = _adapter(config)
    files = open_weights(folder, TRANSFORMERS)
    for name, target in weights.items():
        wanted = adapter.to_hf({name: torch.empty(target.shape, device="meta")})
        if name.endswith("expert_bias") and not wanted.keys() & files.keys():
            continue  # the published model routes without a bias, which is a bias of zero
        found = {theirs: files[theirs].get_tensor(theirs) for theirs in wanted if theirs in files}
        for theirs, expected in wanted.items():
            if theirs not in found or found[theirs].shape != expected.shape:
                raise RunFailure(f"{folder} has no {theirs} of shape {list(expected.shape)}, which the model needs.")
        copy_slice(target, adapter.from_hf(found)[name])


def _adapter(config: RunConfig) -> Any:
    return get_train_spec(config.model.family).state_dict_adapter(model_args(config), None)
