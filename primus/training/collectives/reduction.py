"""`kernels.reduce_scatter=direct`: sends each large gradient from where the backward pass wrote it.

FSDP would copy a unit's gradients into one float32 buffer, reduce-scatter that, and add the result to the sharded
gradients. Here a hook takes a large gradient before FSDP sees it. Within a node, the ranks exchange their rows of it in
BF16, and each adds what arrives to its float32 shard. That is as precise, with half the bytes on the links.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from primus.config.schema import RunConfig
from primus.training.collectives.fp8_shards import in_any_length
from primus.training.collectives.units import Unit, Weight
from primus.training.tensors import local_gradient, local_shard

reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)  # torch 2.13 renamed it


class _Gradient:
    """One weight's gradient, on its way from the backward pass to the sharded parameter."""

    def __init__(self, weight: Weight, gpus_per_node: int) -> None:
        self.parameter, self.shards, self.replicas = weight.sharded, weight.shards, weight.replicas
        self.in_one_node = len({rank // gpus_per_node for rank in dist.get_process_group_ranks(self.shards)}) == 1
        self.dtype = torch.float32
        """The type of the sum over ranks: `precision.reduce_dtype`, unless the layer computes in a wider one."""
        self.whole: Tensor | None = None
        """This rank's gradient of the whole weight, until it is sent."""
        self.shard: Tensor | None = None
        """The float32 sum of this rank's rows, as a flat tensor, until it goes to the replicas or the parameter."""

    def deliver(self, shard: Tensor) -> None:
        """Adds a completely reduced shard to the parameter's `.grad`."""
        weight, shard = self.parameter, shard.view(self.parameter._local_tensor.shape)
        if weight.grad is not None:
            local_shard(weight.grad).add_(shard)
            return
        layout = {"run_check": False, "shape": weight.shape, "stride": weight.stride()}
        weight.grad = DTensor.from_local(shard.to(weight.dtype), weight.device_mesh, weight.placements, **layout)


class DirectReduction:
    """Reduces the gradients of the large weights, on a stream of its own.

    A unit's gradients are sent together and in a fixed order, so the ranks need not compute them in the same order.
    The stream starts each unit by waiting for the compute stream, so memory that either has freed is safe to reuse.
    """

    def __init__(self, units: Iterable[Unit], config: RunConfig, device: torch.device) -> None:
        self._config, self._dtype = config, getattr(torch, config.precision.reduce_dtype)
        self._streams = torch.get_device_module(device)
        self._stream = self._streams.Stream(priority=-1)  # as FSDP's streams have
        self._units = [self._watch(unit) for unit in units]
        self._arrived = set[_Gradient]()
        self._being_sent: list[Tensor] = []
        self._among_replicas = deque[tuple[_Gradient, Tensor, Any]]()
        self._is_last = True

    def begin_pass(self, *, is_last: bool) -> None:
        self._is_last = is_last

    @torch.no_grad()
    def end_pass(self) -> None:
        """Sends what is left, which only a weight that the pass did not use can leave, and waits for the stream."""
        for unit in self._units:
            self._send(unit)
        self._wait()
        while self._among_replicas:
            self._deliver_oldest()
        for gradient in (each for unit in self._units for each in unit) if self._is_last else ():
            if gradient.shard is not None:
                gradient.deliver(gradient.shard)
                gradient.shard = None

    def _watch(self, unit: Unit) -> list[_Gradient]:
        """Puts a hook on the gathered parameter of each large weight. FSDP makes that once, at its first gather."""
        weights = [each for each in unit.large_weights if each.sharded.requires_grad]
        gradients = [_Gradient(each, self._config.gpus_per_node) for each in weights]
        if weights:
            unit.module.unshard()
            for weight, gradient in zip(weights, gradients, strict=True):
                hook = functools.partial(self._take, gradients, gradient)
                getattr(weight.owner, weight.name).register_post_accumulate_grad_hook(hook)
            unit.module.reshard()
        return gradients

    @torch.no_grad()
    def _take(self, unit: list[_Gradient], gradient: _Gradient, gathered: Tensor) -> None:
        # A compiled block also calls the hook of a weight that it used without gradients, such as an indexer's.
        if gathered.grad is not None:
            whole, gathered.grad = local_gradient(gathered), None
            gradient.dtype = torch.promote_types(whole.dtype, self._dtype)
            if gradient.whole is not None:
                whole = gradient.whole.add_(whole)
            gradient.whole = whole.to(gradient.dtype) if self._defers(gradient) else whole
        self._arrived.add(gradient)
        if self._arrived.issuperset(unit):
            self._send(unit)

    def _defers(self, gradient: _Gradient) -> bool:
        return not self._is_last and self._config.train.defer_reduction == "all" and gradient.shards.size() > 1

    def _send(self, unit: list[_Gradient]) -> None:
        """Starts a unit's reductions. As under FSDP, those of the unit before must have ended, to bound the memory."""
        self._arrived.difference_update(unit)
        meets_replicas = self._is_last or self._config.train.defer_reduction == "none"
        wholes = {each: each.whole for each in unit if each.whole is not None and not self._defers(each)}
        if not wholes and not (meets_replicas and any(each.replicas and each.shard is not None for each in unit)):
            return
        self._wait()
        # A shard that will be added to an earlier pass's would otherwise be held beside it until this pass ends.
        while len(self._among_replicas) > len(unit) and self._among_replicas[0][0].parameter.grad is not None:
            self._deliver_oldest()
        self._being_sent = list(wholes.values())
        self._stream.wait_stream(self._streams.current_stream())
        with self._streams.stream(self._stream):
            for gradient, whole in wholes.items():
                gradient.whole, gradient.shard = None, self._summed(self._exchanged(gradient, whole), gradient.shard)
            for gradient in unit if meets_replicas else ():
                if gradient.replicas and gradient.shard is not None:
                    shard, gradient.shard = gradient.shard.to(gradient.dtype), None
                    work = dist.all_reduce(shard, group=gradient.replicas, async_op=True)
                    self._among_replicas.append((gradient, shard, work))

    def _deliver_oldest(self) -> None:
        gradient, shard, work = self._among_replicas.popleft()
        work.wait()
        gradient.deliver(shard)

    def _wait(self) -> None:
        """Has the compute stream wait for the reductions, after which it may reuse their gradients' memory."""
        self._streams.current_stream().wait_stream(self._stream)
        self._being_sent = []

    def _exchanged(self, gradient: _Gradient, whole: Tensor) -> Tensor:
        """Returns a matrix whose rows add up to this rank's shard of the gradient.

        Between nodes an all-to-all would carry several times the bytes of a reduce-scatter, which adds on the way.
        """
        ranks, flat, dtype = gradient.shards.size(), whole.view(-1), gradient.dtype
        if ranks == 1:
            return flat.view(1, -1)
        if gradient.in_one_node and flat.dtype != dtype:
            dist.all_to_all_single(arrived := torch.empty_like(flat), flat, group=gradient.shards)
            return arrived.view(ranks, -1)
        reduce_scatter(shard := flat.new_empty(len(flat) // ranks, dtype=dtype), flat.to(dtype), group=gradient.shards)
        return shard.view(1, -1)

    def _summed(self, rows: Tensor, total: Tensor | None) -> Tensor:
        """Returns the sum of the rows in float32, added in place to `total` if there is one."""
        if len(rows) > 1 and self._config.train.compile:
            earlier = None if total is None else in_any_length(total.view(1, -1))
            return _compiled_sum()(in_any_length(rows), earlier).view(-1)
        part = rows[0] if len(rows) == 1 else rows.sum(0, dtype=torch.float32)
        return part.float() if total is None else total.add_(part)


def _sum_in_order(rows: Tensor, total: Tensor | None) -> Tensor:
    """Adds the rows one after another. A compiled reduction's order would depend on how its kernel was tuned."""
    part = functools.reduce(torch.add, rows.float().split(1))
    return part if total is None else total.add_(part)


@functools.cache
def _compiled_sum() -> Callable[..., Tensor]:
    return torch.compile(_sum_in_order)
