"""Fills a rank's shard of a weight from a model's files, and reads no more of them than that shard needs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from primus.training.dequantise import Dequantised
from primus.training.lora.quantised_weights import QuantisedWeight
from primus.training.tensors import copy_slice, shard_and_region


def sliced(file: Any, name: str, device: torch.device) -> Any:
    """Returns a tensor of an open file, to be read by slices. A quantised one is dequantised on the device."""
    return file.on(device) if isinstance(file, Dequantised) else file.get_slice(name)


def read_whole(file: Any, name: str, device: torch.device) -> Tensor:
    """Reads a tensor of an open file. A quantised one is dequantised on the device, and returned there."""
    return (file.on(device) if isinstance(file, Dequantised) else file).get_tensor(name)


@torch.no_grad()
def load_shard(target: Tensor, file: Any, name: str) -> None:
    """Fills this rank's shard of `target` from the tensor of the same shape in an open file."""
    local, region = shard_and_region(target)
    if target.ndim == 3 and isinstance(file, Dequantised):
        load_experts(target, lambda at: file.on(target.device)[(slice(at, at + 1),)][0])
    elif target.ndim < 2:
        copy_slice(target, file.get_tensor(name))
    elif local.numel():
        local.copy_(sliced(file, name, target.device)[region])


@torch.no_grad()
def load_experts(target: Tensor, read_expert: Callable[[int], Tensor]) -> None:
    """Fills this rank's shard of a weight whose first axis counts experts. It reads only those in the shard."""
    if isinstance(target, QuantisedWeight):
        target.layer.load_experts(read_expert)  # type: ignore[attr-defined]
        return
    local, (experts, *within) = shard_and_region(target)
    for at in range(len(local) if local.numel() else 0):
        local[at].copy_(read_expert(experts.start + at)[tuple(within)])
