"""Finds a model's FSDP units and their weights, and the ranks that each weight is spread over."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

_SMALLEST_SHARE = 1 / 128
"""The fraction of its unit that a weight must be to get collectives of its own. It bounds their number."""


@dataclass(frozen=True, eq=False)
class Weight:
    """A weight that FSDP shards."""

    owner: nn.Module
    name: str
    sharded: Any
    """The parameter that the optimizer updates, which is a DTensor."""

    @property
    def shards(self) -> dist.ProcessGroup:
        """Returns the ranks that FSDP gathers the weight from."""
        return self.sharded.device_mesh.get_group(self._shard_axis)

    @property
    def replicas(self) -> dist.ProcessGroup | None:
        """Returns the ranks that hold the same shard, if there are several."""
        mesh = self.sharded.device_mesh
        return mesh.get_group(0) if self._shard_axis and mesh.size(0) > 1 else None

    @property
    def is_split_by_rows(self) -> bool:
        """Returns whether each rank has the same number of whole rows, so that the shards end to end are the weight."""
        mesh, dims = self.sharded.device_mesh, [getattr(each, "dim", None) for each in self.sharded.placements]
        ways = math.prod(mesh.size(axis) for axis, dim in enumerate(dims) if dim == 0)
        return dims[self._shard_axis] == 0 and self.sharded.size(0) % ways == 0

    @property
    def _shard_axis(self) -> int:
        """Returns FSDP's axis of the weight's mesh. It comes after any replicas', and before those of TP and EP."""
        return int(self.sharded.placements[0].is_replicate())


@dataclass(frozen=True, eq=False)
class Unit:
    """A module that FSDP gathers, with the weights that are in no unit inside it."""

    module: Any
    weights: list[Weight]
    depth: int
    """The number of units that enclose it."""

    @property
    def large_weights(self) -> list[Weight]:
        """Returns the matrices that can travel on their own. The rest go together in FSDP's buffer."""
        least = _SMALLEST_SHARE * sum(each.sharded.numel() for each in self.weights)
        large = (each for each in self.weights if each.sharded.ndim > 1 and each.sharded.numel() >= least)
        return [each for each in large if each.is_split_by_rows]


def units_of(model: nn.Module) -> list[Unit]:
    """Returns the units of a model that is not gathered, in the order of its modules. A tied weight is listed once."""
    units, seen = dict[nn.Module, Unit](), set[nn.Parameter]()
    for module, enclosing in _walk(model, ()):
        if enclosing and enclosing[-1] is module:
            units.setdefault(module, Unit(module, [], len(enclosing) - 1))
        for name, weight in module.named_parameters(recurse=False):
            if enclosing and _is_sharded_by_fsdp(weight) and weight not in seen:
                seen.add(weight)
                units[enclosing[-1]].weights.append(Weight(module, name, weight))
    return list(units.values())


def _is_sharded_by_fsdp(weight: nn.Parameter) -> bool:
    """Returns false for a plain tensor, and for a LoRA's frozen experts that only expert parallelism divides."""
    return isinstance(weight, DTensor) and weight.device_mesh.mesh_dim_names != ("ep",)


def _walk(module: nn.Module, enclosing: tuple[nn.Module, ...]) -> Iterator[tuple[nn.Module, tuple[nn.Module, ...]]]:
    """Yields each module with the units that it is in, of which it may itself be the last."""
    enclosing += (module,) * isinstance(module, FSDPModule)
    yield module, enclosing
    for child in module.children():
        yield from _walk(child, enclosing)
