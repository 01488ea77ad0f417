"""Fuses the linear layers that read the same input (query, key and value; gate and up) into one GEMM and one FP8 cast.

The fused weight holds a slice of each layer for the first FSDP rank, then for the second, and so on. So a rank's
shard is its usual shards of the separate weights, end to end, and checkpoints hold the separate weights.
"""

from collections.abc import Mapping
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.functional import silu

from primus.backends.torchtitan.activations import fused_kernels
from primus.config.schema import RunConfig
from primus.kernels.turbo_ops import MX_BLOCK
from primus.training.tensors import plain_name, unwrapped

_GATE_AND_UP = "w13"
_GROUPS = {
    "wqkv": ("wq", "wk", "wv"),
    "wq_kv_a": ("wq", "wkv_a"),
    "wq_a_kv_a": ("wq_a", "wkv_a"),
    _GATE_AND_UP: ("w1", "w3"),
}
_MIN_COLUMNS = 8
"""The narrowest slice of the fused output that a layer may have. Narrower slices would be slow to read."""
Parts = dict[str, dict[str, int]]
"""The names and row counts of the separate weights in each fused weight, by the fused weight's name."""


class _Projected(NamedTuple):
    """Stands in for a module's input, which TorchTitan uses only for these layers and for the batch's shape."""

    shape: torch.Size
    outputs: list[Tensor]

    def size(self) -> torch.Size:
        return self.shape


class _Output(nn.Module):
    """Stands in for one of the separate layers, and picks that layer's output from the fused GEMM's."""

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index

    def forward(self, projected: _Projected) -> Tensor:
        return projected.outputs[self.index]


def fuse_projections(model: nn.Module, config: RunConfig) -> Parts:
    """Fuses the layers of a model that has no values yet, and returns what it fused.

    A group of layers whose rows cannot be split evenly over the FSDP ranks stays as it is.
    """
    shards, parts = config.parallelism.dp_shard * config.parallelism.cp, Parts()
    # An MXFP4 block that spanned two slices would make the rounding depend on the number of ranks.
    unit = shards * (MX_BLOCK if config.precision.bits == 4 else _MIN_COLUMNS)
    for path, owner in list(model.named_modules()):
        # In FP8 the compiler writes out gate and up's joint gradient before it casts it, which costs more than is
        # saved. The fused operators do not.
        has_operators = fused_kernels(config) and path.endswith("feed_forward")
        for fused, names in _GROUPS.items():
            if fused == _GATE_AND_UP and config.precision.scaling and not has_operators:
                continue
            layers: list[Any] = [getattr(owner, name, None) for name in names]
            if any(type(each) is not nn.Linear or each.out_features % unit for each in layers):
                continue
            rows = {name: layer.out_features for name, layer in zip(names, layers, strict=True)}
            like = {"device": layers[0].weight.device, "dtype": layers[0].weight.dtype}
            owner.add_module(fused, nn.Linear(layers[0].in_features, sum(rows.values()), bias=False, **like))
            for index, name in enumerate(names):
                owner.add_module(name, _Output(index))
            widths = [each // shards for each in rows.values()]
            vars(owner).update(fused=fused, widths=widths, forward=MethodType(_forward, owner))
            parts[f"{path}.{fused}.weight"] = {f"{path}.{name}.weight": rows[name] for name in names}
    return parts


def shared_name(layer: str) -> str:
    """Returns a layer's name, or one name for all the layers that may be fused with it, whether they are or not."""
    owner, _, name = layer.rpartition(".")
    for fused, names in _GROUPS.items():
        if name in (fused, *names):
            return f"{owner}.{fused if fused == _GATE_AND_UP else 'wqkv'}"
    return layer


def _forward(owner: Any, x: Tensor, *others: Any) -> Tensor:
    outputs = getattr(owner, owner.fused)(x).unflatten(-1, (-1, sum(owner.widths))).split(owner.widths, -1)
    if owner.fused == _GATE_AND_UP:  # in the shards' order, or the compiler would keep a sorted copy of each
        return owner.w2((silu(outputs[0]) * outputs[1]).flatten(-2))
    return type(owner).forward(owner, _Projected(x.shape, [each.flatten(-2).contiguous() for each in outputs]), *others)


def separated(tensors: Mapping[str, Tensor], parts: Parts) -> dict[str, Tensor]:
    """Returns weights or optimizer state under the separate layers' names and shapes, as views of the same storage."""
    found: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        layer, weight, state = plain_name(name).partition(".weight")
        if rows := parts.get(layer + weight):
            found |= zip((each + state for each in rows), _split(unwrapped(tensor), list(rows.values())), strict=True)
        else:
            found[plain_name(name)] = tensor
    return found


def _split(tensor: Tensor, rows: list[int]) -> list[Tensor]:
    if not tensor.ndim:  # Adam's count of steps
        return [tensor] * len(rows)
    if not isinstance(tensor, DTensor):
        return list(tensor.split(rows))
    local, mesh, placements = tensor.to_local(), tensor.device_mesh, tensor.placements
    slices = local.split([each * len(local) // len(tensor) for each in rows])
    return [DTensor.from_local(each, mesh, placements, run_check=False) for each in slices]
