"""Stands in for torch's symmetric memory, and for RCCL's choice of the copy engines.

The rules are from torch's `_symmetric_memory` and `SymmMemAllGather`, and from RCCL's README. RCCL uses the copy
engines if NCCL_CUMEM_ENABLE is 1, the communicator's policy is zero CTAs, and both buffers are in a registered window.
Otherwise it silently uses the compute units.
"""

import contextlib
import os
import types
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode

_POOL = object()
_backend = ["CUDA"]
_windows = weakref.WeakKeyDictionary[torch.UntypedStorage, set[str]]()
"""The groups that each storage of the pool is registered with."""
policies: dict[str, int | None] = {}
"""The CTA policy of each group that was given options."""


class ProcessGroupNCCL:
    NCCL_CTA_POLICY_ZERO = 2

    class Options:
        def __init__(self, is_high_priority_stream: bool = False) -> None:
            self.config = types.SimpleNamespace(cta_policy=None)


class _FromThePool(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function is torch.empty:
            _windows[result.untyped_storage()] = set()
        return result


def install() -> None:
    from torch.distributed import _symmetric_memory

    vars(_symmetric_memory).update(set_backend=_set_backend, get_mem_pool=lambda _: _POOL, rendezvous=_rendezvous)
    vars(torch.cuda).update(use_mem_pool=_use_mem_pool)
    vars(dist).update(ProcessGroupNCCL=ProcessGroupNCCL)


def is_on_copy_engines(output: Tensor, source: Tensor, boxed_group: Any) -> bool:
    group = dist.ProcessGroup.unbox(boxed_group).group_name
    is_registered = all(group in _windows.get(each.untyped_storage(), ()) for each in (output, source))
    has_policy = policies.get(group) == ProcessGroupNCCL.NCCL_CTA_POLICY_ZERO
    return is_registered and has_policy and os.environ.get("NCCL_CUMEM_ENABLE") == "1"


def _set_backend(name: str) -> None:
    _backend[0] = name


@contextlib.contextmanager
def _use_mem_pool(pool: object) -> Iterator[None]:
    assert pool is _POOL, "the software GPU has no other pool"
    with _FromThePool():
        yield


def _rendezvous(tensor: Tensor, group: str) -> None:
    if tensor.untyped_storage() not in _windows:
        raise RuntimeError("the tensor was not allocated in symmetric memory")
    if _backend == ["NCCL"]:  # the other backends register nothing with RCCL
        _windows[tensor.untyped_storage()].add(group)
