"""RCCL's collectives: gloo carries them, after the checks of PyTorch's ProcessGroupNCCL."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.softgpu import counts, symmetric_memory
from tests.support.softgpu.device import beneath_python, native, on_host, skips_arithmetic, uncounted

_REDUCTIONS = {
    "allreduce_": 0,
    "allreduce_coalesced_": 0,
    "reduce_": 0,
    "reduce_scatter_": 1,
    "_reduce_scatter_base_": 1,
    "reduce_scatter_tensor_coalesced_": 1,
}
"""Each has the place of its input among its arguments. The group follows the input, and the reduction the group."""
_POINT_TO_POINT = ("send", "recv_")
_MOVES = (
    *("broadcast_", "allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_"),
    *("gather_", "scatter_", "alltoall_", "alltoall_base_", "barrier", *_POINT_TO_POINT),
)
_NOT_CARRIED = (torch.int16, torch.uint16, torch.uint32, torch.uint64, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2)
_OPS = {op.value: name for name, op in dist.ReduceOp.RedOpType.__members__.items()}
_library = torch.library.Library("c10d", "IMPL")


def install() -> None:
    for name in (*_REDUCTIONS, *_MOVES):
        # This is the last dispatch key before the CPU's and the GPU's, which are gloo's.
        _library.impl(name, functools.partial(_collective, name), "BackendSelect", with_keyset=True)
    c10d: Any = dist.distributed_c10d
    new_group = c10d._new_process_group_helper

    def with_gloo_for_nccl(size: int, rank: int, ranks: list[int], backend: str, *args: Any, **kwargs: Any) -> Any:
        """A group of NCCL's alone still has no backend for a CPU tensor."""
        backend = "cuda:gloo" if backend == "nccl" else backend.replace("nccl", "gloo")
        options = kwargs.pop("backend_options", None)
        group, store = new_group(size, rank, ranks, backend, *args, **kwargs)
        if isinstance(options, symmetric_memory.ProcessGroupNCCL.Options):
            symmetric_memory.policies[group.group_name] = options.config.cta_policy
        return group, store

    c10d._new_process_group_helper = with_gloo_for_nccl
    vars(dist).update(is_nccl_available=lambda: True)
    dist.Logger.set_runtime_stats_and_log = lambda self: None  # type: ignore[method-assign]  # DDP has no timer here


def check_mirrored_collectives() -> None:
    """Holds the collectives of `task=measure` to the same rules, and leaves their local copies out of the counts."""
    from primus.tasks.measure import mirror

    def checked(name: str, copy: Callable[..., Any], *args: Any) -> Any:
        if not any(each.is_cuda for each in _tensors(args)):
            return copy(*args)
        _check_and_count(name, args)
        with uncounted():
            return copy(*args)

    mirror._KERNELS.update({name: functools.partial(checked, name, copy) for name, copy in mirror._KERNELS.items()})


def _tensors(arguments: object) -> list[Tensor]:
    return [each for each in tree_leaves(arguments) if isinstance(each, Tensor)]


def _reduction(name: str, args: Sequence[Any]) -> str | None:
    return _OPS[args[_REDUCTIONS[name] + 2].op()] if name in _REDUCTIONS else None


def _check_and_count(name: str, args: Sequence[Any]) -> None:
    tensors, reduction = _tensors(args), _reduction(name, args)
    if not all(each.is_cuda for each in tensors):
        raise ValueError("Tensors must be CUDA and dense")
    # Lists of tensors are copied through a flat buffer, and so may have any layout.
    unlisted = [each for each in args if not (isinstance(each, list) and each and isinstance(each[0], list))]
    is_dense = torch._prims_common.is_non_overlapping_and_dense_or_false
    if not all(is_dense(each) if name in _POINT_TO_POINT else each.is_contiguous() for each in _tensors(unlisted)):
        raise ValueError("Tensors must be contiguous")
    dtypes = {each.dtype for each in tensors}
    if len(dtypes) > 1 and name != "allgather_into_tensor_coalesced_":
        raise TypeError("output tensor must have the same type as input tensor")
    if refused := dtypes.intersection(_NOT_CARRIED):
        raise TypeError(f"Input tensor data type is not supported for NCCL process group: {refused.pop()}")
    if reduction:
        _check_reduction(reduction, tensors[0].dtype)
    if name == "barrier":
        native.add_wait("barrier")
    else:
        label = " ".join(filter(None, ["collective", name.strip("_"), reduction]))
        if name == "_allgather_base_" and symmetric_memory.is_on_copy_engines(*args[:3]):
            label += " on copy engines"
        native.add_launch(label, max(sum(each.nbytes for each in _tensors(argument)) for argument in args), 0)


def _check_reduction(reduction: str, dtype: torch.dtype) -> None:
    if reduction in ("BAND", "BOR", "BXOR"):
        raise ValueError(f"Cannot use ReduceOp.{reduction} with NCCL")
    if dtype.is_floating_point and dtype.itemsize == 1:
        raise RuntimeError(f"{dtype} is not supported for NCCL reductions")
    if reduction == "AVG" and dtype == torch.bool:
        raise TypeError("Cannot use ReduceOp.AVG with boolean inputs")
    if reduction == "PREMUL_SUM" and not dtype.is_floating_point:
        raise TypeError("PreMulSum Data type must be a floating-point one")


def _collective(name: str, keys: torch.DispatchKeySet, *args: Any) -> Any:
    """Runs a collective on gloo by redispatching, which releases the GIL that gloo's threads need to free a tensor."""
    operator = getattr(torch.ops.c10d, name).default
    gloo = functools.partial(operator.redispatch, keys.remove(torch.DispatchKey.BackendSelect))
    if any(each.is_cuda for each in _tensors(args)):
        return _over_gloo(name, gloo, args)
    # A group that has gloo beside RCCL takes a CPU tensor without a word, though it is far slower.
    counts.cpu_collectives[name.strip("_")] += 1
    return gloo(*args)


def _over_gloo(name: str, gloo: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    _check_and_count(name, args)
    with beneath_python():
        carried = list(tree_map_only(Tensor, _as_gloo_takes_it, args))
        if skips_arithmetic(*_tensors(args)):
            return _finished(name, args[0])
        if _reduction(name, args) == "PREMUL_SUM":  # which gloo lacks
            place = _REDUCTIONS[name]
            carried[place + 2], factor = native.split_premultiplied_sum(args[place + 2])
            scale = Tensor.mul if place else Tensor.mul_  # an input that is also the output is scaled in place
            carried[place] = tree_map_only(Tensor, lambda each: scale(each, factor), carried[place])
        returned = gloo(*carried)
    work = returned[-1] if isinstance(returned, tuple) else returned
    if name in _POINT_TO_POINT:  # waiting here would block two ranks that both send first
        return work
    if work is not None:
        dist.Work.unbox(work).wait()
    return _finished(name, args[0])


def _as_gloo_takes_it(tensor: Tensor) -> Tensor:
    alias = on_host(tensor)
    return alias.view(torch.uint8) if alias.is_floating_point() and alias.itemsize == 1 else alias


def _finished(name: str, outputs: Any) -> Any:
    """Returns what the operator does once its work is over. DDP reads its gradients from the future."""
    future = torch.futures.Future[Any]()
    future.set_result(_tensors(outputs))
    work = torch._C._distributed_c10d._create_work_from_future(future).boxed()  # type: ignore[attr-defined]
    returns_outputs = len(getattr(torch.ops.c10d, name).default._schema.returns) == 2
    return (outputs, work) if returns_outputs else work
