"""Causal attention within each document of a packed sample. No score between two documents is ever computed.

Tensors are `[batch, tokens, heads, size]`. `positions` is `[batch, tokens]`, and is 0 where a document begins. It has
the same shape in every batch, so a compiled block does not depend on how many documents there are.
"""

import functools
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from primus.kernels.attention_band import Bounds, bounds_of

_aten = torch.ops.aten


class AttendWithin(Protocol):
    def __call__(self, q: Tensor, k: Tensor, v: Tensor, positions: Tensor, scale: float | None = None) -> Tensor: ...


_pads_lse: dict[torch.device, bool] = {}
"""Whether a GPU's flash attention has its log-sum-exp as `[documents, heads, longest]`, as AOTriton before 0.12 does.

The forward pass sees which layout this build returns, and the backward pass hands the same one back.
"""


def packed_kernel(name: str) -> AttendWithin:
    """Returns the named kernel. `varlen` is one flash attention call, and any other name is SDPA on each document."""
    return _varlen if name in ("auto", "varlen") else _one_by_one


def example_positions(batch: int, tokens: int, device: torch.device) -> Tensor:
    """Returns positions for benchmarks and checks: documents of unequal lengths, which end inside a kernel's tiles."""
    places = torch.arange(tokens, device=device)
    return torch.where(places > tokens // 2, (places - tokens // 2 - 1) % (tokens // 5 + 1), places).repeat(batch, 1)


@torch.compiler.disable
def _one_by_one(q: Tensor, k: Tensor, v: Tensor, positions: Tensor, scale: float | None = None) -> Tensor:
    attend = functools.partial(scaled_dot_product_attention, is_causal=True, scale=scale)
    lengths, grouped = bounds_of(positions).lengths, q.shape[2] != k.shape[2]
    documents = zip(*(_heads_first(each).split(lengths, 2) for each in (q, k, v)), strict=True)
    outputs = [attend(*qkv, enable_gqa=grouped)[0].transpose(0, 1) for qkv in documents]
    return torch.cat(outputs).unflatten(0, q.shape[:2])


def _varlen(q: Tensor, k: Tensor, v: Tensor, positions: Tensor, scale: float | None = None) -> Tensor:
    """Attends in one flash attention call. That needs heads of one size, so narrower ones are padded with zeros."""
    size, scale = max(k.shape[-1], v.shape[-1]), scale or q.shape[-1] ** -0.5
    padded = (pad(each, (0, size - each.shape[-1])) if each.shape[-1] < size else each for each in (q, k, v))
    return varlen_attention(*padded, positions, scale)[0][..., : v.shape[-1]]


@torch.library.custom_op("primus::varlen_attention", mutates_args=())
def varlen_attention(q: Tensor, k: Tensor, v: Tensor, positions: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Returns the output, and the log-sum-exp as `[heads, batch * tokens]`."""
    return Varlen(bounds_of(positions), 0, scale).forward(q, k, v)


@torch.library.custom_op("primus::varlen_attention_backward", mutates_args=())
def _gradients(
    grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, positions: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    grad_q, grad_k, grad_v = Varlen(bounds_of(positions), 0, scale).backward(grad_out, q, k, v, out, lse)
    return grad_q, grad_k, grad_v


@dataclass(frozen=True)
class Varlen:
    """PyTorch's flash attention on each document. Only a GPU's has a window."""

    documents: Bounds
    window: int
    scale: float

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        documents = self.documents
        if q.is_cuda:
            qkv, bounds = map(_end_to_end, (q, k, v)), _bounds(documents)
            out, lse, *_ = _aten._flash_attention_forward(*qkv, *bounds, 0.0, True, False, **self._options())
            _pads_lse[q.device] = lse.ndim == 3
            lse = _unpadded(lse, documents) if _pads_lse[q.device] else lse
            return out.contiguous().view(q.shape), lse.contiguous().view(q.shape[2], q.shape[0] * q.shape[1])
        out, lse = _outputs(q)
        whole, forward = [_heads_first(each) for each in (q, k, v)], _aten._scaled_dot_product_flash_attention_for_cpu
        for document in documents.slices():
            found = forward(*_within(document, whole), 0.0, True, **self._options())
            _heads_first(out)[:, :, document], lse[None, :, document] = found
        return out, lse

    def backward(self, grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> list[Tensor]:
        documents, tensors = self.documents, (grad_out, q, k, v, out)
        if q.is_cuda:
            no_dropout = torch.empty(2, dtype=torch.uint64, device=q.device), torch.empty(0, device=q.device)
            flat, bounds = (_end_to_end(each.contiguous()) for each in tensors), _bounds(documents)
            lse = _padded(lse, documents) if _pads_lse[q.device] else lse
            found = _aten._flash_attention_backward(*flat, lse, *bounds, 0.0, True, *no_dropout, **self._options())
            return [each.contiguous().unflatten(0, q.shape[:2]) for each in found]
        gradients = [each.new_empty(each.shape) for each in (q, k, v)]
        whole, backward = list(map(_heads_first, tensors)), _aten._scaled_dot_product_flash_attention_for_cpu_backward
        for document in documents.slices():
            found = backward(*_within(document, whole), lse[None, :, document], 0.0, True, **self._options())
            for gradient, part in zip(gradients, found, strict=True):
                _heads_first(gradient)[:, :, document] = part
        return gradients

    def _options(self) -> dict[str, float]:
        window = {"window_size_left": self.window - 1, "window_size_right": 0} if self.window else {}
        return {"scale": self.scale, **window}


def _unpadded(lse: Tensor, documents: Bounds) -> Tensor:
    """Turns `[documents, heads, longest]` into `[heads, tokens]`."""
    numbers, places = documents.places()
    return lse[numbers, :, places].T


def _padded(lse: Tensor, documents: Bounds) -> Tensor:
    """Turns `[heads, tokens]` into `[documents, heads, longest]`."""
    numbers, places = documents.places()
    padded = lse.new_zeros(len(documents.lengths), len(lse), max(documents.lengths))
    padded[numbers, :, places] = lse.T
    return padded


def _bounds(documents: Bounds) -> tuple[Tensor, Tensor, int, int]:
    return documents.offsets, documents.offsets, max(documents.lengths), max(documents.lengths)


def _end_to_end(heads: Tensor) -> Tensor:
    return (heads if heads.stride(-1) == 1 else heads.contiguous()).flatten(0, 1)


def _heads_first(heads: Tensor) -> Tensor:
    """Reshapes `[batch, tokens, heads, size]` to `[1, heads, batch * tokens, size]`."""
    return _end_to_end(heads).transpose(0, 1)[None]


def _within(document: slice, tensors: list[Tensor]) -> list[Tensor]:
    return [each[:, :, document] for each in tensors]


def _outputs(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[2], q.shape[0] * q.shape[1], dtype=torch.float32)


def _keep(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, inputs[3])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.scale = inputs[4]


varlen_attention.register_fake(_outputs)
varlen_attention.register_autograd(
    lambda ctx, grad_out, _: (*_gradients(grad_out, *ctx.saved_tensors, ctx.scale), None, None), setup_context=_keep
)
_gradients.register_fake(lambda grad_out, q, k, v, *_: tuple(each.new_empty(each.shape) for each in (q, k, v)))
