"""`kernels.all_gather=copy_engines`: FSDP's all-gather on the GPUs' copy engines, which leaves the compute units free.

RCCL takes that path for a communicator whose policy is to use no compute units, if the buffer is in symmetric memory.
The recipe is that of AMD-AGI/Primus (pull requests 740 and 763), with a communicator of its own, as in its 1128.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from primus.config.schema import RunConfig
from primus.plugins import task_of
from primus.training.collectives.gathering import all_gather
from primus.training.collectives.units import Unit
from primus.training.timeouts import world_timeout


def gather_on_copy_engines(units: Iterable[Unit], config: RunConfig, device: torch.device) -> None:
    """Sets the units' all-gather. A mirrored rank has no peer to copy from, and keeps FSDP's, with the same buffers."""
    for unit in () if task_of(config).mirrors else units:
        if unit.weights and (shards := unit.weights[0].shards).size() > 1:
            unit.module.set_custom_all_gather(_all_gather_among(tuple(dist.get_process_group_ranks(shards)), device))


@functools.cache
def _all_gather_among(ranks: tuple[int, ...], device: torch.device) -> "_CopyEngineAllGather":
    return _CopyEngineAllGather(ranks, device)


class _CopyEngineAllGather:
    """An all-gather in the form that `FSDPModule.set_custom_all_gather` takes."""

    def __init__(self, ranks: Sequence[int], device: torch.device) -> None:
        from torch.distributed import _symmetric_memory

        self._memory: Any = _symmetric_memory
        self._memory.set_backend("NCCL")
        rccl: Any = dist.ProcessGroupNCCL
        options = rccl.Options(is_high_priority_stream=True)
        options.config.cta_policy = rccl.NCCL_CTA_POLICY_ZERO
        self._group = dist.new_group(list(ranks), world_timeout(), "nccl", options, use_local_synchronization=True)
        # A communicator is made by its first collective, and a buffer can be registered only with one that exists.
        dist.all_reduce(torch.zeros(1, device=device), group=self._group)

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        with torch.cuda.use_mem_pool(self._memory.get_mem_pool(device)):
            return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> Any:
        """Gathers in place: the input is this rank's part of the output. The pool's buffers are registered once."""
        self._memory.rendezvous(output_tensor, group=self._group.group_name)
        return all_gather(output_tensor, input_tensor, group=self._group, async_op=async_op)
