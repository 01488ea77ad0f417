"""Each expert's rows times that expert's matrix, behind one call.

`rows` is `[tokens, inputs]`, sorted by expert and perhaps followed by padding; `weights` is
`[experts, outputs, inputs]`; `counts` says how many rows each expert has. The padding's output is unspecified.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

GroupedMm = Callable[[Tensor, Tensor, Tensor], Tensor]


@functools.cache
def grouped_mm_kernel(name: str) -> GroupedMm:
    return _turbo() if name == "turbo" else {"loop": _loop, "torch": _torch}[name]


def _torch(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    return torch._grouped_mm(rows, weights.transpose(-2, -1), offs=counts.cumsum(0, dtype=torch.int32))


def _turbo() -> GroupedMm:
    from primus_turbo.pytorch.ops import grouped_gemm

    @torch.compiler.disable
    def multiply(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        lengths = counts.to(torch.int64, copy=True)
        lengths[-1] += len(rows) - lengths.sum()  # they must add up to the rows, and padding is zeros
        return grouped_gemm(rows, weights, lengths, trans_b=True)

    return multiply


def _loop(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    device = rows.device.type
    if torch.is_autocast_enabled(device):
        rows, weights = (each.to(torch.get_autocast_dtype(device)) for each in (rows, weights))
    return _products(rows, weights, counts)


# As operators with known shapes, these can sit inside a compiled block although they read the counts on the host.
# Autograd alone would also pad each expert's gradient to the size of all, and add those up.
@torch.library.custom_op("primus::expert_products", mutates_args=())
def _products(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    out, parts = rows.new_empty(len(rows), weights.shape[1]), _parts(rows, counts)
    for own, weight, into in zip(rows.split(parts), weights, out.split(parts), strict=False):
        torch.mm(own, weight.T, out=into)
    out[len(rows) - parts[-1] :].zero_()
    return out


@torch.library.custom_op("primus::expert_gradients", mutates_args=())
def _gradients(grad_out: Tensor, rows: Tensor, counts: Tensor) -> Tensor:
    out, parts = rows.new_empty(len(counts), grad_out.shape[1], rows.shape[1]), _parts(rows, counts)
    for gradient, own, into in zip(grad_out.split(parts), rows.split(parts), out, strict=False):
        torch.mm(gradient.T, own, out=into)
    return out


def _parts(rows: Tensor, counts: Tensor) -> list[int]:
    """Each expert's rows, and then the padding."""
    sizes = counts.tolist()
    return [*sizes, len(rows) - sum(sizes)]


def _backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, Tensor, None]:
    rows, weights, counts = ctx.saved_tensors
    return _products(grad_out, weights.transpose(1, 2), counts), _gradients(grad_out, rows, counts), None


_products.register_autograd(_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
_products.register_fake(lambda rows, weights, counts: rows.new_empty(rows.shape[0], weights.shape[1]))
_gradients.register_fake(lambda grad_out, rows, counts: rows.new_empty(len(counts), grad_out.shape[1], rows.shape[1]))
