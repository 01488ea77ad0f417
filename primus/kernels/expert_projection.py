"""One projection of a layer's routed experts: their weights' grouped GEMM, and those of a LoRA beside it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from primus.kernels.comparison import powers_of_two
from primus.kernels.grouped_mm import GroupedMm

HELD_IN = torch.float8_e4m3fn
"""The type of frozen experts in an FP8 run. No GEMM reads it, so it is the same on every GPU."""
_RANK_MULTIPLE = 8
"""PyTorch's grouped GEMM needs rows of a multiple of 16 bytes."""


class Projection(NamedTuple):
    """What this rank's experts multiply their rows by. Each tensor is `[experts, outputs, inputs]`."""

    weight: Tensor
    down: Tensor | None = None
    """A LoRA's A, with its scale in it."""
    up: Tensor | None = None
    """A LoRA's B."""
    scale: Tensor | None = None
    """The scale of each row of a frozen weight that is in FP8. `weight` then has its bytes, under the scale's type."""


def project(multiply: GroupedMm, rows: Tensor, counts: Tensor, projection: Projection) -> Tensor:
    """Returns each row's product with its expert's matrix, in the type of the rows."""
    return project_together(multiply, rows, counts, projection)[0]


def project_together(multiply: GroupedMm, rows: Tensor, counts: Tensor, *projections: Projection) -> list[Tensor]:
    """Returns the outputs of the projections that share a LoRA's A, as a separate gate and up projection do."""
    outputs = [_of_weight(multiply, rows, counts, each) for each in projections]
    if (down := projections[0].down) is None:
        return outputs
    down, ups = down.to(rows.dtype), [each.up.to(rows.dtype) for each in projections if each.up is not None]
    if spare := -down.shape[1] % _RANK_MULTIPLE:
        down, ups = pad(down, (0, 0, 0, spare)), [pad(each, (0, spare)) for each in ups]
    narrow = multiply(rows, down, counts)
    return [out + multiply(narrow, up, counts) for out, up in zip(outputs, ups, strict=True)]


def restored(packed: Tensor, scale: Tensor, dtype: torch.dtype, *, transposed: bool = False) -> Tensor:
    """Returns the values of weights that are held in FP8."""
    values = packed.view(HELD_IN)
    if transposed:
        values, scale = values.mT, scale.mT
    return values.to(dtype, memory_format=torch.contiguous_format).mul_(scale.to(dtype))


def sample_adapters(weights: Tensor, rank: int) -> list[Tensor]:
    """Returns a LoRA's A and B for a kernel benchmark. Their product is about as large as the weights."""
    (experts, outputs, inputs), generator = weights.shape, torch.Generator(weights.device)
    shapes = (experts, rank, inputs), (experts, outputs, rank)
    down, up = (powers_of_two(weights.new_empty(shape), generator) for shape in shapes)
    return [down, up / 2 ** (rank.bit_length() // 2)]


def _of_weight(multiply: GroupedMm, rows: Tensor, counts: Tensor, projection: Projection) -> Tensor:
    if projection.scale is None:
        return multiply(rows, projection.weight.to(rows.dtype), counts)
    return _OfQuantised.apply(rows, projection.weight, projection.scale, counts, multiply)


class _OfQuantised(torch.autograd.Function):
    """Restores the weights for each pass, since keeping them for the backward pass would undo what FP8 saves."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, packed: Tensor, scale: Tensor, counts: Tensor, multiply: GroupedMm) -> Tensor:
        ctx.save_for_backward(packed, scale, counts)
        ctx.multiply = multiply
        return multiply(rows, restored(packed, scale, rows.dtype), counts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None, None]:
        packed, scale, counts = ctx.saved_tensors
        weights = restored(packed, scale, grad.dtype, transposed=True)
        return ctx.multiply(grad.contiguous(), weights, counts), None, None, None, None
