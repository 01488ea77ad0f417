"""FSDP2 for a model made of blocks: its meshes, its units, and the engine that trains it."""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from primus.config.schema import RunConfig
from primus.training.step import TorchEngine
from primus.training.tensors import total_norm
from primus.training.timeouts import use_world_timeout


class Meshes(NamedTuple):
    """The groups of ranks over which a model is split."""

    weights: DeviceMesh
    """FSDP's mesh. It has the ranks of `dp_shard` and `cp`, after a dimension for any replicas."""
    context: DeviceMesh | None
    """The ranks that divide each sample's tokens, if `cp` is more than 1."""


class FsdpEngine(TorchEngine):
    """An engine under data parallelism and, optionally, context parallelism.

    A subclass builds its model, passes it to `shard_model` with `self._meshes`, and sets the attributes that
    `TorchEngine` lists. Every rank of a context-parallel group must compute the loss of the whole sample.
    """

    def __init__(self, config: RunConfig, device: torch.device) -> None:
        super().__init__(config, device)
        self.data_rank = dist.get_rank() // config.parallelism.cp

    @cached_property
    def _meshes(self) -> Meshes:
        """Forms the process groups on first use, so all ranks must first use it together."""
        layout = self._config.parallelism
        degrees = {"dp_replicate": layout.dp_replicate, "dp_shard": layout.dp_shard}
        degrees |= {"cp": layout.cp} if layout.cp > 1 else {}
        mesh = init_device_mesh(self._device.type, tuple(degrees.values()), mesh_dim_names=tuple(degrees))
        use_world_timeout(mesh.get_all_groups())
        shards = "fsdp" if layout.cp > 1 else "dp_shard"
        if layout.cp > 1:
            use_world_timeout([mesh["dp_shard", "cp"]._flatten(shards).get_group()])
        weights = mesh["dp_replicate", shards] if layout.dp_replicate > 1 else mesh[shards]
        return Meshes(weights, mesh["cp"] if layout.cp > 1 else None)

    def _finish_gradients(self) -> Tensor:
        """All-reduces the gradients of the weights that FSDP does not manage, and returns the global norm."""
        gradients = [each.grad for each in self._trained.values() if each.grad is not None]
        sharded: list[Tensor] = [each for each in gradients if isinstance(each, DTensor)]
        replicated = [each for each in gradients if not isinstance(each, DTensor)]
        if replicated and dist.get_world_size() > 1:
            dist.all_reduce(summed := torch.cat([each.flatten() for each in replicated]))
            for gradient, part in zip(replicated, summed.split([each.numel() for each in replicated]), strict=True):
                gradient.copy_(part.view_as(gradient))
        if sharded and replicated:
            return torch.stack([total_norm(sharded), total_norm(replicated)]).norm()
        return total_norm(gradients)

    def _global_sum(self, values: list[Tensor]) -> float:
        dist.all_reduce(total := self._local_sum(values))
        return total.item() / self._config.parallelism.cp

    def _local_sum(self, values: list[Tensor]) -> Tensor:
        return torch.stack(values).sum()


def shard_model(
    root: nn.Module,
    blocks: Iterable[nn.Module],
    config: RunConfig,
    meshes: Meshes,
    *,
    in_float32: Iterable[nn.Module] = (),
    replicated: Iterable[nn.Parameter] = (),
) -> None:
    """Makes an FSDP unit of each block, and one of the rest of the model.

    A block that shares a weight stays in the root's unit, as do the embedding and the output layer, so that no tie
    crosses two units. FSDP casts a whole unit to one type, so each module of `in_float32` becomes a unit of its own.
    The weights of `replicated` are left whole and uncast on every rank.
    """
    dtype, ignored = getattr(torch, config.precision.dtype), set(replicated)
    summed = getattr(torch, config.precision.reduce_dtype)
    uses = Counter(weight for _, weight in root.named_parameters(remove_duplicate=False))
    untied = [block for block in blocks if all(uses[weight] == 1 for weight in block.parameters())]
    for module in in_float32:
        _shard(
            module, meshes.weights, torch.float32, torch.float32, reshard_after_forward=False, ignored_params=ignored
        )
    for block in untied:
        reshards = not config.train.keep_gathered
        _shard(block, meshes.weights, dtype, summed, reshard_after_forward=reshards, ignored_params=ignored)
    _shard(root, meshes.weights, dtype, summed, reshard_after_forward=False, ignored_params=ignored)


def _shard(unit: Any, mesh: DeviceMesh, dtype: torch.dtype, summed: torch.dtype, **options: Any) -> None:
    """Makes a module an FSDP unit, whose weights are gathered in `dtype` and whose gradients are added in `summed`."""
    # A cast of the inputs would round timesteps and rotary tables too.
    policy = MixedPrecisionPolicy(dtype, summed, cast_forward_inputs=False)
    fully_shard(unit, mesh=mesh, mp_policy=policy, **options)
    # Each rank's loss is already divided by the global count.
    unit.set_gradient_divide_factor(1.0)
    reduce_by_plain_sums(unit)


def reduce_by_plain_sums(model: nn.Module) -> None:
    """Has every FSDP unit ask its collective for a sum, and then divide by itself if it must.

    FSDP would otherwise ask RCCL for an average or a premultiplied sum. Gloo lacks the second, so a GPU would reduce
    gradients in a way that no CPU run or rehearsal tries.
    """
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)
