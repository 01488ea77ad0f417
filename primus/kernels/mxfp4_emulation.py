"""MXFP4's rounding in plain PyTorch, with the arithmetic of Primus-Turbo's cast. Its values stay in float32.

A block of 32 values shares a scale, which is a power of two. Each value becomes the scale times 0, 0.5, 1, 1.5, 2, 3,
4 or 6, with its sign. The scale puts the block's largest value between 3.5 and 7.
"""

import functools

import torch
from torch import Tensor
from torch.library import custom_op

from primus.kernels.turbo_ops import MX_BLOCK

_HADAMARD_POINTS = 16
_EXPONENT_BITS = 0x7F800000
_QUARTER_OF_MANTISSA = 1 << 21
_SMALLEST_SCALE = 2.0**-126
_LARGEST_VALUE = 6.0
_ROUNDING_OFFSET = 1.5 * 2.0**22
"""Times a power of two, it is a float32 whose last bit is worth half of that power. Adding it rounds to such halves."""


@custom_op("primus::mxfp4_round", mutates_args=())
def rounded(x: Tensor, blocks: str) -> Tensor:
    """Rounds a matrix to MXFP4, with ties to even. Its sizes must be multiples of 32 along the blocks.

    `blocks` is `rows`, `squares` (of 32 by 32 values), or `rotated_columns`. That first multiplies each 16 rows by a
    Hadamard matrix, which cancels in a GEMM that sums over the rows of two such operands.
    """
    values = x.float().contiguous()
    if blocks == "rotated_columns":
        values = _hadamard(x.device) @ values.unflatten(0, (-1, _HADAMARD_POINTS))
    height, width = 1 if blocks == "rows" else MX_BLOCK, 1 if blocks == "rotated_columns" else MX_BLOCK
    values = values.view(x.shape[0] // height, height, x.shape[1] // width, width)
    sizes = values.abs()
    largest = sizes.amax(1, keepdim=True) if height > 1 else sizes
    largest = largest.amax(3, keepdim=True) if width > 1 else largest
    scales = ((largest.view(torch.int32) + _QUARTER_OF_MANTISSA) & _EXPONENT_BITS).view(torch.float32)
    scales = scales.div_(4).clamp_(min=_SMALLEST_SCALE)
    powers = sizes.view(torch.int32).bitwise_and_(_EXPONENT_BITS).view(torch.float32).clamp_(min=scales)
    out = torch.add(values, powers, alpha=_ROUNDING_OFFSET).sub_(powers, alpha=_ROUNDING_OFFSET)
    return out.clamp_(scales * -_LARGEST_VALUE, scales * _LARGEST_VALUE).view(x.shape)


rounded.register_fake(lambda x, blocks: x.new_empty(x.shape, dtype=torch.float32))


@functools.cache
def _hadamard(device: torch.device) -> Tensor:
    """Returns Sylvester's Hadamard matrix, scaled to be orthonormal."""
    indices = range(_HADAMARD_POINTS)
    signs = [[(-1) ** (row & column).bit_count() for column in indices] for row in indices]
    return torch.tensor(signs, dtype=torch.float32, device=device) * _HADAMARD_POINTS**-0.5
