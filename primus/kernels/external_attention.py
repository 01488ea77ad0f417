"""FlashAttention, AITER and Primus-Turbo as one custom operator, which compilation and checkpointing can see.

Their backward kernels are private, and differ with the version, the GPU and the shape. So the operator calls only the
public `flash_attn_func`, and keeps the autograd graph of that call without its tensors. The backward operator hands
the graph the tensors of the call to differentiate: q, k, v, the output and the log-sum-exp.
"""

import functools
import importlib
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

MODULES = {"flash": "flash_attn", "aiter": "aiter", "turbo": "primus_turbo.pytorch.ops"}
_graphs: dict[Hashable, "Graph | None"] = {}
"""The latest graph for each kind of call, or None if the library kept more than the operator returns."""


@functools.cache
def load_library(library: str) -> Callable[..., Tensor]:
    attend = importlib.import_module(MODULES[library]).flash_attn_func
    if library != "aiter":
        return attend
    # AITER's backward pass needs the log-sum-exp. By default it is deterministic, which is slower.
    return lambda *qkv, **options: attend(*qkv, **options, return_lse=True, deterministic=False)[0]


@torch.library.custom_op("primus::external_attention", mutates_args=())
def external_attention(
    q: Tensor, k: Tensor, v: Tensor, library: str, causal: bool, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Returns the output, and the log-sum-exp of each query and head, flat and in the library's own order."""
    qkv, queries = [token_major(each) for each in (q, k, v)], q.shape[:-1].numel()
    attend = functools.partial(load_library(library), causal=causal, softmax_scale=scale)
    if any(each.is_inference() for each in qkv):
        return attend(*qkv).contiguous(), q.new_zeros(queries, dtype=torch.float32)
    graph = Graph()
    out = graph.record(attend, qkv).contiguous()
    lse = graph.log_sum_exp(queries)
    _graphs[kind_of_call(qkv, library, causal, scale)] = graph if graph.release([*qkv, out, lse]) else None
    return out, lse


@torch.library.custom_op("primus::external_attention_backward", mutates_args=())
def _gradients(
    grad_out: Tensor, saved: list[Tensor], library: str, causal: bool, scale: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    qkv = [token_major(each) for each in saved[:3]]
    if graph := _graphs.get(kind_of_call(qkv, library, causal, scale)):
        graph.restore([*qkv, *saved[3:]])
    else:
        warn_of_running_twice(library)
        graph = Graph()
        graph.record(functools.partial(load_library(library), causal=causal, softmax_scale=scale), qkv)
    grad_q, grad_k, grad_v = (each.contiguous() for each in graph.backward(grad_out.contiguous()))
    return grad_q, grad_k, grad_v


def warn_of_running_twice(library: str) -> None:
    warnings.warn(
        f"kernels.attention={library} runs twice in each step, since this version keeps more for its backward "
        "pass than its inputs, output and log-sum-exp. kernels.attention=auto counts that in its timing.",
        stacklevel=1,
    )


class Graph:
    """A library's autograd graph of one call, whose saved tensors can be exchanged for another call's."""

    def __init__(self) -> None:
        self._saved: list[Tensor] = []
        self._views: dict[int, tuple[int, torch.Size, tuple[int, ...]]] = {}
        """The call's tensor, shape and strides that each entry of `_saved` is a view of, by the entry's index."""

    def record(self, attend: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
        """Calls `attend`, keeps its autograd graph with the tensors that it saves, and returns its output."""
        saved = self._saved

        def pack(tensor: Tensor) -> int:
            saved.append(tensor.detach())
            return len(saved) - 1

        # Autograd is off inside an operator, and enable_grad alone does not bring it back.
        with torch.inference_mode(False), saved_tensors_hooks(pack, saved.__getitem__):
            leaves = [each.detach().requires_grad_() for each in inputs]
            out = attend(*leaves)
            self._root, self._leaves = get_gradient_edge(out), [get_gradient_edge(each) for each in leaves]
        for leaf in leaves:
            leaf.data = leaf.new_empty(0)  # the graph holds its leaves, and must not hold their memory
        return out.detach()

    def log_sum_exp(self, queries: int) -> Tensor:
        """Returns the saved tensor that has the form of a log-sum-exp, or zeros if the library saved none."""
        for each in self._saved:
            if (each.dtype, each.numel(), each.is_contiguous()) == (torch.float32, queries, True):
                return each.view(-1)
        return self._saved[0].new_zeros(queries, dtype=torch.float32)

    def release(self, tensors: Sequence[Tensor]) -> bool:
        """Frees the saved tensors that are among `tensors`. Returns False if the backward pass needs any others."""
        places = [(each.data_ptr(), each.numel(), each.dtype) for each in tensors]
        for index, each in enumerate(self._saved):
            if (place := (each.data_ptr(), each.numel(), each.dtype)) in places:
                self._views[index] = places.index(place), each.shape, each.stride()
            elif each.is_floating_point() or each.numel() > 2:  # the seed and offset of dropout, which is off, may stay
                return False
        self._forget()
        return not any(isinstance(each, Tensor) for each in _attributes(self._root.node))

    def restore(self, tensors: Sequence[Tensor]) -> None:
        """Hands the graph another call's tensors, in the order that `release` got them."""
        for index, (source, shape, strides) in self._views.items():
            self._saved[index] = tensors[source].detach().as_strided(shape, strides)

    def backward(self, grad_out: Tensor) -> tuple[Tensor, ...]:
        try:
            return torch.autograd.grad([self._root], self._leaves, [grad_out], retain_graph=True)
        finally:
            self._forget()

    def _forget(self) -> None:
        for index in self._views:
            self._saved[index] = torch.empty(0)


def _attributes(node: Any) -> Iterator[object]:
    """Yields the values that the autograd functions of a graph have set on their `ctx`."""
    for value in getattr(node, "__dict__", {}).values():
        yield from value if isinstance(value, list | tuple) else [value]
    for before, _ in getattr(node, "next_functions", ()):
        yield from _attributes(before)


def kind_of_call(qkv: Sequence[Tensor], *options: Hashable) -> Hashable:
    """Returns a key that is equal for calls that have the same autograd graph."""
    starts = [each.data_ptr() for each in qkv]
    return *options, *((each.shape, each.stride(), each.dtype, starts.index(each.data_ptr())) for each in qkv)


def token_major(heads: Tensor) -> Tensor:
    """Returns the heads with strides that decrease from the first dimension to the last, copying them if need be.

    Primus-Turbo infers the layout from the strides, even from that of a dimension of size 1, which is arbitrary.
    """
    if len(heads) == 1:
        heads = heads[0].unsqueeze(0)
    strides = list(heads.stride())
    if not heads.is_contiguous() and strides[-1] == 1 and strides == sorted(strides, reverse=True):
        return heads  # a slice of a wider projection, which every kernel reads in place
    return heads.contiguous().view(-1).view(heads.shape)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.options = inputs[3:]


def _backward(ctx: Any, grad_out: Tensor, _: None) -> tuple[Tensor | None, ...]:
    return *_gradients(grad_out, list(ctx.saved_tensors), *ctx.options), None, None, None


@external_attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    batch, tokens, heads, _size = q.shape
    return q.new_empty(batch, tokens, heads, v.shape[-1]), q.new_empty(batch * tokens * heads, dtype=torch.float32)


external_attention.register_autograd(_backward, setup_context=_keep)
_gradients.register_fake(lambda grad_out, saved, *_: tuple(each.new_empty(each.shape) for each in saved[:3]))
