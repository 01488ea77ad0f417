"""FSDP2 for a model made of blocks: its meshes, its units, and the engine that trains it."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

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
    experts: DeviceMesh | None = None
    """The consecutive ranks that divide each layer's routed experts, if `ep` is more than 1."""
    expert_weights: DeviceMesh | None = None
    """FSDP's mesh for those experts. It has the ranks of `weights` that hold the same experts."""


class FsdpEngine(TorchEngine):
    """An engine under data parallelism and, optionally, context and expert parallelism.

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
        meshes = Meshes(weights, mesh["cp"] if layout.cp > 1 else None)
        if layout.ep == 1:
            return meshes
        degrees = {"expert_replicate": layout.dp_replicate} if layout.dp_replicate > 1 else {}
        degrees |= {"expert_shard": layout.dp_shard * layout.cp // layout.ep, "ep": layout.ep}
        mesh = init_device_mesh(self._device.type, tuple(degrees.values()), mesh_dim_names=tuple(degrees))
        of_one_copy = mesh["expert_shard", "ep"]._flatten()  # DTensor then adds up a norm in one collective
        use_world_timeout([*mesh.get_all_groups(), of_one_copy.get_group()])
        return meshes._replace(experts=mesh["ep"], expert_weights=mesh[tuple(degrees)[:-1]])

    def _finish_gradients(self) -> Tensor:
        """All-reduces the gradients of the weights that FSDP does not manage, and returns the global norm."""
        gradients = [each.grad for each in self._trained.values() if each.grad is not None]
        by_mesh = defaultdict[DeviceMesh | None, list[Tensor]](list)
        for gradient in gradients:
            by_mesh[gradient.device_mesh if isinstance(gradient, DTensor) else None].append(gradient)
        if (replicated := by_mesh.get(None)) and dist.get_world_size() > 1:
            dist.all_reduce(summed := torch.cat([each.flatten() for each in replicated]))
            for gradient, part in zip(replicated, summed.split([each.numel() for each in replicated]), strict=True):
                gradient.copy_(part.view_as(gradient))
        if len(by_mesh) > 1:
            return torch.stack([total_norm(each) for each in by_mesh.values()]).norm()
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
    experts: Iterable[nn.Module] = (),
) -> None:
    """Makes an FSDP unit of each block, and one of the rest of the model.

    A block that shares a weight stays in the root's unit, as do the embedding and the output layer, so that no tie
    crosses two units. FSDP casts a whole unit to one type, so each module of `in_float32` becomes a unit of its own.
    The weights of `replicated` are left whole and uncast on every rank. Under `ep`, each module of `experts` is
    divided by expert, and becomes a unit of its own. Of its `replicated` weights, a rank has its own experts whole.
    """
    dtype, ignored = getattr(torch, config.precision.dtype), set(replicated)
    summed = getattr(torch, config.precision.reduce_dtype)
    reshards = not config.train.keep_gathered
    for module in experts if meshes.experts else ():
        _shard_experts(module, meshes, dtype, summed, reshard_after_forward=reshards, ignored_params=ignored)
    uses = Counter(weight for _, weight in root.named_parameters(remove_duplicate=False))
    untied = [block for block in blocks if all(uses[weight] == 1 for weight in block.parameters())]
    for module in in_float32:
        _shard(
            module, meshes.weights, torch.float32, torch.float32, reshard_after_forward=False, ignored_params=ignored
        )
    for block in untied:
        _shard(block, meshes.weights, dtype, summed, reshard_after_forward=reshards, ignored_params=ignored)
    _shard(root, meshes.weights, dtype, summed, reshard_after_forward=False, ignored_params=ignored)
    if meshes.experts:
        _prefetch_explicitly(root, untied)


def _shard_experts(module: nn.Module, meshes: Meshes, *dtypes: torch.dtype, **options: Any) -> None:
    """Divides a module's weights among the ranks of `ep` by their first dimension, and shards each rank's part.

    A linear layer within the module, such as a router, belongs to no expert and is sharded like the rest of the model.
    """
    assert meshes.expert_weights is not None
    ignored, shards = options["ignored_params"], meshes.expert_weights.size(-1)
    for owner in module.modules():
        if isinstance(owner, nn.Linear):
            _shard(owner, meshes.weights, *dtypes, **options)
            continue
        for name, whole in list(owner.named_parameters(recurse=False)):
            part = distribute_tensor(whole.detach(), meshes.experts, [Shard(0)], src_data_rank=None)
            owner.register_parameter(name, divided := nn.Parameter(part, whole.requires_grad))
            if whole in ignored:
                ignored.add(divided)

    def placement(weight: Any) -> Shard:
        """Shards by expert if that comes out even, and otherwise by column, which keeps a gate and up separable."""
        experts, *_, columns = weight.to_local().shape
        return Shard(weight.ndim - 1 if experts % shards and not columns % shards else 0)

    if not ignored.issuperset(module.parameters()):
        _shard(module, meshes.expert_weights, *dtypes, shard_placement_fn=placement, **options)


def _prefetch_explicitly(root: Any, blocks: list[Any]) -> None:
    """Has each block start the gathers of the next one, in both passes.

    FSDP counts on a host that runs ahead of the device, and the experts' exchange makes the host wait in every layer.
    """
    units = [[each for each in block.modules() if isinstance(each, FSDPModule)] for block in blocks]
    for before, following in zip([root, *blocks], units, strict=False):
        before.set_modules_to_forward_prefetch(following)
    for after, preceding in zip([*blocks[1:], root], units, strict=False):
        after.set_modules_to_backward_prefetch(preceding)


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
