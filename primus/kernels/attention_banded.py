"""Causal attention with windows, chunks, packed documents, sinks and capped scores, on any kernel behind one call.

Tensors are `[batch, tokens, heads, size]`. No kernel is told of the sinks. A sink is one more score in each softmax,
with no value, so it scales a query's output by a function of the log-sum-exp. Given that output, and a log-sum-exp
that includes the sink, a kernel's ordinary backward pass is exact.
"""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from primus.kernels.attention_band import Band, bounds_from, bounds_of
from primus.kernels.attention_blockwise import Blockwise
from primus.kernels.attention_flex import flex_within
from primus.kernels.attention_libraries import Library
from primus.kernels.external_attention import MODULES
from primus.kernels.packed_attention import Varlen

_FLASH_MULTIPLE, _NARROWEST_FLEX_HEAD = 8, 16


class _Passes(Protocol):
    """A kernel, set up for one call. Its results are contiguous, and its log-sum-exp is `[heads, batch * tokens]`."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]: ...

    def backward(self, grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> list[Tensor]: ...


def attend_in_band(
    name: str, q: Tensor, k: Tensor, v: Tensor, band: Band, scale: float | None, sinks: Tensor | None, cap: float
) -> Tensor:
    """Attends with the named kernel. `sinks` has a score for each head, and a `cap` of 0 is none."""
    scale, value_size = scale or q.shape[-1] ** -0.5, v.shape[-1]
    if name == "flex":
        q, k, v = (_widened(each, _NARROWEST_FLEX_HEAD) for each in (q, k, v))
        return flex_within(q, k, v, band, scale, sinks, cap)[..., :value_size]
    size = -(-max(k.shape[-1], value_size) // _FLASH_MULTIPLE) * _FLASH_MULTIPLE
    if name not in MODULES and not (q.is_cuda and name not in ("blockwise", "sdpa_math") and _fits_flash(q, size, cap)):
        name = "blockwise"
    takes_narrow_values = name in ("aiter", "turbo") and value_size % _FLASH_MULTIPLE == 0
    q, k, v = _widened(q, size), _widened(k, size), v if takes_narrow_values else _widened(v, size)
    options = name, band.window, band.chunk, scale, cap
    return banded_attention(q, k, v, band.positions, sinks, *options)[0][..., :value_size]


def _fits_flash(q: Tensor, size: int, cap: float) -> bool:
    """Returns whether PyTorch's flash attention takes a call. It is the only one of its kernels that has a window."""
    return q.dtype != torch.float32 and size <= (512 if torch.version.hip else 256) and not cap


def _widened(heads: Tensor, size: int) -> Tensor:
    """Pads heads with zeros, which change no result."""
    return pad(heads, (0, size - heads.shape[-1])) if heads.shape[-1] < size else heads


def _passes(
    q: Tensor, positions: Tensor | None, name: str, window: int, chunk: int, scale: float, cap: float
) -> _Passes:
    bounds = bounds_from((q.shape[1],) * len(q), chunk, q.device) if positions is None else bounds_of(positions, chunk)
    window = window if window < max(bounds.lengths) else 0
    if name in MODULES:
        return Library(name, bounds, window, scale, cap, is_packed=positions is not None)
    if name != "blockwise" or (q.is_cpu and not window and not cap):
        return Varlen(bounds, window, scale)
    return Blockwise(bounds, window, scale, cap)


@torch.library.custom_op("primus::banded_attention", mutates_args=())
def banded_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor | None,
    sinks: Tensor | None,
    name: str,
    window: int,
    chunk: int,
    scale: float,
    cap: float,
) -> tuple[Tensor, Tensor]:
    """Returns the output, and the log-sum-exp as `[heads, batch * tokens]`. Both take account of the sinks."""
    out, lse = _passes(q, positions, name, window, chunk, scale, cap).forward(q, k, v)
    if sinks is None:
        return out, lse
    sinks = sinks.float()[:, None]
    out.mul_(torch.sigmoid(lse - sinks).T.reshape(*out.shape[:3], 1))
    return out, torch.logaddexp(lse, sinks)


@torch.library.custom_op("primus::banded_attention_backward", mutates_args=())
def _gradients(
    grad_out: Tensor,
    saved: list[Tensor],
    positions: Tensor | None,
    name: str,
    window: int,
    chunk: int,
    scale: float,
    cap: float,
) -> list[Tensor]:
    """Returns the gradients of q, k and v. `saved` has those three, the output and the log-sum-exp."""
    return _passes(saved[0], positions, name, window, chunk, scale, cap).backward(grad_out, *saved)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3:5])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.options = inputs[5:]


def _backward(ctx: Any, grad_out: Tensor, _: None) -> tuple[Tensor | None, ...]:
    *saved, positions, sinks = ctx.saved_tensors
    grad_sinks, (out, lse) = None, saved[3:]
    if sinks is not None and sinks.requires_grad:
        shares = torch.exp(sinks.float()[:, None] - lse)
        grad_sinks = -(shares * (grad_out.float() * out).sum(-1).flatten(0, 1).T).sum(1).to(sinks.dtype)
    return *_gradients(grad_out, saved, positions, *ctx.options), None, grad_sinks, *(None for _ in ctx.options)


@banded_attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    batch, tokens, heads, _size = q.shape
    return q.new_empty(batch, tokens, heads, v.shape[-1]), q.new_empty(heads, batch * tokens, dtype=torch.float32)


banded_attention.register_autograd(_backward, setup_context=_keep)
_gradients.register_fake(lambda grad_out, saved, *_: [each.new_empty(each.shape) for each in saved[:3]])
