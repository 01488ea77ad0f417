"""The forward and backward pass of frozen linear layers that read one input, together with their adapters.

The layers share the input's cast to FP8, and their adapters share each GEMM with A. No weight has a gradient, so no
activation is transposed.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from primus.kernels.frozen_gemm import GEMM_OP
from primus.kernels.fused import scale_for
from primus.kernels.fused.formats import saturated


class Format(NamedTuple):
    """The FP8 types and the scaling of a quantised layer."""

    values: torch.dtype
    """The type of its weight and of its input."""
    gradients: torch.dtype
    by_row: bool


class Frozen(NamedTuple):
    """What a frozen layer multiplies by. The weight is `[outputs, inputs]`, and in FP8 if it has a scale."""

    weight: Tensor
    scale: Tensor | None
    bias: Tensor | None


def project(
    x: Tensor, layers: Sequence[Frozen], fp8: Format | None, down: Tensor | None, ups: Sequence[Tensor]
) -> list[Tensor]:
    """Returns each layer's output. If they have adapters, `down` stacks their scaled A, and `ups` has each one's B."""
    outputs = _Project.apply(x.reshape(-1, x.shape[-1]), tuple(layers), fp8, down, *ups)
    return [each.view(*x.shape[:-1], each.shape[1]) for each in outputs]


def _cast(x: Tensor, dtype: torch.dtype, *, by_row: bool) -> tuple[Tensor, Tensor]:
    """Returns a matrix in FP8, and the scale that restores its values."""
    scale = scale_for(x.abs().amax(1, keepdim=True) if by_row else x.abs().max(), dtype)
    return saturated(x, scale, dtype), scale.reciprocal()


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, layers: tuple[Frozen, ...], fp8: Format | None, down: Tensor | None, *ups: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.layers, ctx.fp8 = layers, fp8
        adapters: list[tuple[Tensor | None, Tensor | None]] = [(None, None)] * len(layers)
        if down is not None:
            narrow = x @ down.T
            adapters = [(part, up.T) for part, up in zip(narrow.chunk(len(ups), 1), ups, strict=True)]
            ctx.save_for_backward(x, narrow, down, *ups)
        rows, scale = _cast(x, fp8.values, by_row=fp8.by_row) if fp8 else (x, None)
        return tuple(
            GEMM_OP(rows, layer.weight, scale, layer.scale, layer.bias, left, right, x.dtype)
            for layer, (left, right) in zip(layers, adapters, strict=True)
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad_x = grad_narrow = grad_down = down = None
        grad_ups = []
        if saved := ctx.saved_tensors:
            x, narrow, down, *ups = saved
            parts = [grad @ up for grad, up in zip(grads, ups, strict=True)]
            grad_narrow = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
            grad_ups = [grad.T @ part for grad, part in zip(grads, narrow.chunk(len(ups), 1), strict=True)]
            grad_down = grad_narrow.T @ x
        if ctx.needs_input_grad[0]:
            grad_x = _input_gradient(grads[0], ctx.layers[0], ctx.fp8, grad_narrow, down)
            for grad, layer in zip(grads[1:], ctx.layers[1:], strict=True):
                grad_x = grad_x + _input_gradient(grad, layer, ctx.fp8, None, None)
        return grad_x, None, None, grad_down, *grad_ups


def _input_gradient(
    grad: Tensor, layer: Frozen, fp8: Format | None, left: Tensor | None, right: Tensor | None
) -> Tensor:
    """Returns `grad @ weight + left @ right`.

    An FP8 GEMM needs the weight transposed in memory. Holding that layout too would double the weights, and save about
    2% of a step.
    """
    if fp8 is None or layer.scale is None:
        return GEMM_OP(grad, layer.weight.T, None, None, None, left, right, grad.dtype)
    weight, weight_scale, scaled = layer.weight.T, layer.scale, grad
    if grad.is_cuda:
        weight = weight.view(torch.uint8).contiguous().view(fp8.values)
    if fp8.by_row:  # this GEMM adds up over the weight's rows, so the gradient takes their scales
        scaled, weight_scale = grad * layer.scale.T, layer.scale.new_ones(weight.shape[0], 1)
    rows, scale = _cast(scaled, fp8.gradients, by_row=fp8.by_row)
    return GEMM_OP(rows, weight, scale, weight_scale, None, left, right, grad.dtype)
