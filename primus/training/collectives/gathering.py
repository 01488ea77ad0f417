"""`kernels.all_gather=direct`: gathers each large weight straight into the storage that its layer reads.

FSDP would copy a unit's shards into one buffer, gather that, and copy each weight out of it. Here a large weight does
its own all-gather in FSDP's `fsdp_pre_all_gather` extension, and gives that buffer only a placeholder.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy

from primus.training.collectives.fp8_shards import is_gathered_in_fp8
from primus.training.collectives.units import Unit

all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # torch 2.13 renamed it
_PLACEHOLDER_ELEMENTS = 8
"""The size of a large weight's placeholder in FSDP's buffer, which keeps what follows aligned to 16 bytes."""


def gather_directly(units: Sequence[Unit], device: torch.device) -> None:
    """Attaches a direct gather to the large weights of one model, other than those with an extension of their own."""
    for shard in (weight.sharded._local_tensor for unit in units for weight in unit.large_weights):
        if is_gathered_in_fp8(shard) or (type(shard) is Tensor and shard.dtype in (torch.float32, torch.bfloat16)):
            gather = _DirectGather(shard, device)
            vars(shard).update(fsdp_pre_all_gather=gather.begin, fsdp_post_all_gather=gather.end)
    _prefetch_in_order(units)


def _prefetch_in_order(units: Sequence[Unit]) -> None:
    """Has each unit start the gathers of the next, and of the units inside that, before it computes.

    A direct gather waits for the computation that is queued, so it would otherwise overlap with none.
    """
    following: list[Any] = []
    inside: list[Any] = []
    for unit in reversed(units):  # modules that share a unit share this list too, and the first module's must hold
        if unit.depth > 1:
            inside.insert(0, unit.module)
        else:
            unit.module.set_modules_to_forward_prefetch(following)
            following, inside = [unit.module, *inside], []


class _DirectGather:
    """FSDP's two extension methods for one weight. FSDP frees the gathered storage, and `begin` allocates it again."""

    def __init__(self, shard: Any, device: torch.device) -> None:
        self._device, self._streams = device, torch.get_device_module(device)
        self._compute_stream = self._streams.current_stream()
        self._whole: Tensor | None = None
        self._placeholder: Tensor | None = None
        self._in_fp8 = is_gathered_in_fp8(shard)
        if self._in_fp8:
            self._cast = shard.fsdp_pre_all_gather
            self._wrap = functools.partial(type(shard).fsdp_post_all_gather, weakref.proxy(shard))
        else:
            self._shard = shard.detach()

    @torch.no_grad()
    def begin(
        self, mesh: DeviceMesh, _size: Any, _stride: Any, _module: Any, policy: MixedPrecisionPolicy
    ) -> tuple[tuple[Tensor], Any]:
        """Starts the gather. FSDP calls it on a stream of its own, which it waits for before the unit computes."""
        ranks, dtype = mesh.size(), policy.param_dtype
        (shard,), metadata = self._cast(mesh) if self._in_fp8 else ((self._shard,), None)
        whole = self._allocate(shard, ranks, shard.dtype if self._in_fp8 else dtype or shard.dtype)
        if ranks == 1 or shard.dtype != whole.dtype:
            shard = whole.chunk(ranks)[mesh.get_local_rank()].copy_(shard)
        if ranks > 1:
            all_gather(_as_bytes(whole), _as_bytes(shard), group=mesh.get_group())
        if self._placeholder is None:
            self._placeholder = torch.zeros(_PLACEHOLDER_ELEMENTS * (ranks > 1), dtype=dtype, device=self._device)
        return (self._placeholder,), metadata

    def end(self, _placeholders: Any, metadata: Any, dtype: torch.dtype, *, out: Tensor | None = None) -> Any:
        """Returns the gathered weight and the storage for FSDP to free. After the first gather, FSDP has both."""
        if self._in_fp8:
            return self._wrap((self._whole,), metadata, dtype, out=out)
        return (self._whole, (self._whole,)) if out is None else None

    def _allocate(self, shard: Tensor, ranks: int, dtype: torch.dtype) -> Tensor:
        """Returns the gathered weight's storage, which the current stream may then write.

        The memory comes from the compute stream's pool, since FSDP frees it while that stream may still be reading it.
        For the same reason, the current stream must wait for whatever last used it there.
        """
        with self._streams.stream(self._compute_stream):
            if self._whole is None:
                self._whole = shard.new_empty((ranks * len(shard), *shard.shape[1:]), dtype=dtype)
            elif not (storage := self._whole.untyped_storage()).size():
                storage.resize_(self._whole.nbytes)
        self._streams.current_stream().wait_stream(self._compute_stream)
        return self._whole.data  # autograd would take a write to the saved weight itself for a change of it


def _as_bytes(tensor: Tensor) -> Tensor:
    """Returns a flat view in bytes, since gloo and older releases of RCCL have no FP8."""
    return tensor.view(-1).view(torch.uint8)
