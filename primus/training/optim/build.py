"""Builds every backend's optimizers from the `optimizer.*` keys: which weights decay, and which are Muon's."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from primus.config.schema import RunConfig
from primus.costs.optimizer import Sharing, sharing_of
from primus.plugins import task_of
from primus.training.optim.bf16_state import Bf16AdamW
from primus.training.optim.muon import Muon
from primus.training.tensors import plain_name, unwrapped
from primus.training.timeouts import world_timeout

MATRICES = "matrices"
Kinds = Mapping[Tensor, set[str]]
"""A map from each weight to the words of `optimizer.no_decay` that cover it, or to `MATRICES` if Muon takes it."""
Separate = Callable[[str, Tensor], Mapping[str, Tensor]]
"""A function that returns views of the matrices in a named weight, under names that do not depend on the layout."""
_NORM = re.compile("norm(?!al|head)", re.IGNORECASE)
_ROUTER = re.compile(r"(^|\.)(gate|router)(\.|$)")


def kinds_of(models: Iterable[nn.Module], blocks: Iterable[nn.Module]) -> Kinds:
    """Sorts the weights into norms, biases, embeddings and the blocks' matrices. A tied weight is an embedding.

    It goes by the layers' classes, since models name their norms in many ways.
    """
    kinds: dict[Tensor, set[str]] = defaultdict(set)
    for layer in (layer for model in models for layer in model.modules()):
        for name, weight in layer.named_parameters(recurse=False):
            covers = {
                "norms": _NORM.search(f"{type(layer).__name__} {name}"),
                "biases": name.endswith("bias"),
                "embeddings": isinstance(layer, nn.Embedding),
            }
            kinds[weight].update(filter(covers.get, covers))
    for path, layer in (each for block in blocks for each in block.named_modules()):
        is_linear = isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D"
        has_experts = "expert" in f"{path} {type(layer).__name__}".lower()
        for weight in () if _ROUTER.search(plain_name(path)) else layer.parameters(recurse=False):
            is_matrix = (is_linear and weight.ndim == 2) or (has_experts and weight.ndim == 3)
            if is_matrix and min(weight.shape[-2:]) > 1 and not kinds[weight]:
                kinds[weight].add(MATRICES)
    return kinds


def build_optimizers(
    config: RunConfig,
    device: torch.device,
    trained: Mapping[str, Tensor],
    kinds: Kinds,
    separate: Separate = lambda name, weight: {name: weight},
    sharing: Sharing | None = None,
) -> list[torch.optim.Optimizer]:
    """Returns AdamW, Muon or both, which between them take all trained weights. All ranks call it together.

    `sharing` is for a backend that shards the optimizer differently from the model.
    """
    settings, built = config.optimizer, list[torch.optim.Optimizer]()
    of_muon = {name: each for name, each in trained.items() if settings.algorithm == "muon" and MATRICES in kinds[each]}
    # One fused kernel takes the weights of a group, so they must be all sharded or all whole.
    groups = defaultdict[tuple[bool, bool], list[Tensor]](list)
    for weight in (weight for name, weight in trained.items() if name not in of_muon):
        groups[kinds[weight].isdisjoint(settings.undecayed), isinstance(weight, DTensor)].append(weight)
    listed = [{"params": each, "weight_decay": settings.weight_decay * decays} for (decays, _), each in groups.items()]
    options: dict[str, Any] = {"lr": settings.lr, "betas": (settings.beta1, settings.beta2), "eps": settings.eps}

    if listed and settings.state_dtype == "float32":
        built.append(torch.optim.AdamW(listed, **options, fused=True))
    elif listed:
        built.append(Bf16AdamW(listed, **options, compiled=config.train.compile))
        _add_state(built[-1], torch.bfloat16, "exp_avg", "exp_avg_sq")
    if settings.algorithm == "muon":
        matrices = {weight: separate(name, unwrapped(weight)) for name, weight in of_muon.items()}
        ranks, replicated = sharing or sharing_of(config)
        layout = {"replicated": replicated, "mirrored": task_of(config).mirrors}
        options = {"lr": settings.lr, "momentum": settings.momentum, "weight_decay": settings.weight_decay}
        built.append(Muon(matrices, _consecutive_ranks(ranks), device, **layout, **options))
        _add_state(built[-1], getattr(torch, settings.state_dtype), "momentum_buffer")
    return built


def _add_state(optimizer: torch.optim.Optimizer, dtype: torch.dtype, *moments: str) -> None:
    for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
        zeros = {name: torch.zeros_like(unwrapped(weight), dtype=dtype) for name in moments}
        optimizer.state[weight] = {"step": torch.zeros((), device=weight.device), **zeros}


def _consecutive_ranks(size: int) -> dist.ProcessGroup | None:
    """Returns this rank's group of `size` consecutive ranks, or None if it would be alone."""
    if size == 1:
        return None
    return dist.group.WORLD if size == dist.get_world_size() else dist.new_subgroups(size, timeout=world_timeout())[0]
