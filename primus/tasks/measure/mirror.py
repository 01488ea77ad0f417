"""Makes this process rank 0 of a job whose other ranks are mirror images of it: each collective is a local copy.

Every collective ends in one of torch's `c10d` operators, whether it comes from FSDP, DDP, a DTensor or compiled
code. Those get kernels here, over torch's fake process group. Unlike the methods of a `ProcessGroup` subclass, they
keep their names between releases, and the compiler and activation checkpointing see what they see in a real job.
Shapes and memory are the job's. Values are finite, and mean nothing.
"""

import functools
import warnings
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_BACKEND = "mirror"
_c10d: Any = torch._C._distributed_c10d
_last_sent: dict[torch.dtype, Tensor] = {}
"""The last integer tensor of each type that was sent. They are the size and the bytes of a pickled object."""
_stages_buffers = False


def join_mirror(ranks: int, timeout: timedelta = timedelta(minutes=30), *, like_gloo: bool = False) -> None:
    """Takes the place of `init_process_group`. From here on, no process group of this process communicates.

    A sub-group must not name a backend: gloo and NCCL would wait for its other ranks to connect. Under tensor
    parallelism, feed only tokens of this rank's part of the vocabulary: the others are embedded as zeros, whose
    gradients overflow in a deep model's norms.

    Gloo passes what it gathers or scatters through a buffer of its own. With `like_gloo`, that memory is used too.
    """
    global _stages_buffers
    _stages_buffers = like_gloo
    _install()
    dist.init_process_group(_BACKEND, store=dist.HashStore(), rank=0, world_size=ranks, timeout=timeout)


@functools.cache
def _install() -> torch.library.Library:
    """Registers the backend and its kernels. The kernels last as long as the library, which the cache keeps alive."""
    dist.Backend.register_backend(_BACKEND, _fake_backend, devices=["cpu", "cuda"])
    warnings.filterwarnings("ignore", "Set timeout is now only supported")  # nothing here waits
    library = torch.library.Library("c10d", "IMPL")
    for name, kernel in _KERNELS.items():
        library.impl(name, kernel, "BackendSelect")  # the last dispatch key before the CPU's and the GPU's
    _answer_shape_inference()
    return library


def _fake_backend(_: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    options = _c10d.FakeProcessGroup.Options()
    options._timeout = timeout
    return _c10d.FakeProcessGroup._create_internal(rank, size, options)


def _finished(result: list[Tensor] | None = None) -> Any:
    """Returns the `Work` of a collective that is over. DDP reads its gradients from the work's future."""
    future = torch.futures.Future[Any]()
    future.set_result(result)
    return _c10d._create_work_from_future(future).boxed()


# Kernels write through `.data`, since autograd does not see a real collective's writes either.


def _copy(output: Tensor, source: Tensor) -> None:
    """Repeats or cuts `source` to fill `output`. `source` may be the start of `output`, as in FSDP's all-gather."""
    target, values = output.data.view(-1), source.data.reshape(-1)[: output.numel()]
    if not (length := len(values)):
        target.zero_()
        return
    copies, rest = divmod(len(target), length)
    in_place = int(target.data_ptr() == values.data_ptr())
    target[: copies * length].view(copies, length)[in_place:].copy_(values)
    if rest:
        target[-rest:].copy_(values[:rest])


def _all_reduce(tensors: list[Tensor], group: Any, op: Any, *_: Any) -> Any:
    """Multiplies a sum by the number of ranks. The average, maximum and minimum of equal values need no work."""
    if op.op() == dist.ReduceOp.SUM.value:
        for each in tensors:
            if each.dtype != torch.bool:
                each.data.mul_(dist.ProcessGroup.unbox(group).size())
    return _finished(tensors)


def _copy_one(output: Tensor, source: Tensor, *_: Any) -> Any:
    _copy(output, source)
    return _finished()


def _gather_or_scatter(output: Tensor, source: Tensor, *_: Any) -> Any:
    if _stages_buffers:
        staged = source.new_empty(max(output.numel(), source.numel()))
        _copy(staged, source)
        source = staged
    return _copy_one(output, source)


def _copy_each(outputs: list[Tensor], sources: list[Tensor], *_: Any) -> Any:
    for output, source in zip(outputs, sources, strict=True):
        _copy(output, source)
    return _finished()


def _gather_lists(outputs: list[list[Tensor]], sources: list[Tensor], *_: Any) -> Any:
    for copies, source in zip(outputs, sources, strict=False):  # only a gather's root has outputs
        for each in copies:
            _copy(each, source)
    return _finished()


def _scatter_lists(outputs: list[Tensor], sources: list[list[Tensor]], *_: Any) -> Any:
    return _copy_each(outputs, [chunks[0] for chunks in sources])


def _send(tensors: list[Tensor], *_: Any) -> Any:
    _last_sent.update({each.dtype: each.clone() for each in tensors if not each.is_floating_point()})
    return _finished()


def _receive(tensors: list[Tensor], *_: Any) -> Any:
    """Echoes the last object sent. It fills activations and gradients with noise, as a GPU multiplies zeros faster."""
    for each in tensors:
        if each.is_floating_point():
            each.data.normal_()
        else:
            _copy(each, _last_sent.get(each.dtype, each.new_empty(0)))
    return _finished()


def _with_outputs(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Adapts a kernel to an operator that returns its first argument too."""
    return lambda outputs, *rest: (outputs, kernel(outputs, *rest))


_KERNELS: dict[str, Callable[..., Any]] = {
    "allreduce_": _with_outputs(_all_reduce),
    "allreduce_coalesced_": _all_reduce,
    "reduce_": _all_reduce,
    "allgather_": _with_outputs(_gather_lists),
    "_allgather_base_": _with_outputs(_gather_or_scatter),
    "allgather_into_tensor_coalesced_": _copy_each,
    "gather_": _gather_lists,
    "reduce_scatter_": _with_outputs(_scatter_lists),
    "_reduce_scatter_base_": _with_outputs(_gather_or_scatter),
    "reduce_scatter_tensor_coalesced_": _copy_each,
    "scatter_": _with_outputs(_scatter_lists),
    "alltoall_": _with_outputs(_copy_each),
    "alltoall_base_": _copy_one,
    "send": _send,
    "recv_": _receive,
}
"""The kernel of each operator. A broadcast and a barrier need none, since the fake group already does nothing."""


def _answer_shape_inference() -> None:
    """Answers a pipeline stage that asks the next stage for the shapes of its gradients, which no echo can do.

    Older releases of torch infer shapes in the forward direction only, and need no answer.
    """
    from torch.distributed.pipelining import stage

    stages: Any = stage
    if not (receive := getattr(stages.PipelineStage, "_recv_meta", None)):
        return

    def receive_meta(self: Any, source: int) -> Any:
        if source < self.stage_index:
            return receive(self, source)
        return stages._StageBackwardMeta(backward_metas=stages._derive_grad_metas(self._stage_meta.outputs))

    stages.PipelineStage._recv_meta = receive_meta
