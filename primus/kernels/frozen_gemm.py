"""The GEMM of a frozen weight, in FP8 or not, to which a second GEMM adds a LoRA's product in place.

The two are one operator, since the compiler would give the second GEMM a new output, and copy the first into it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

_NAME = "primus::frozen_gemm"


def _frozen_gemm(
    rows: Tensor,
    weight: Tensor,
    rows_scale: Tensor | None,
    weight_scale: Tensor | None,
    bias: Tensor | None,
    left: Tensor | None,
    right: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """Returns `rows @ weight.T + bias + left @ right`, in `dtype`.

    `rows` and `weight` are in FP8 if they have scales, which restore their values. Both scales are scalars, or both
    are columns with a scale for each row.
    """
    if rows_scale is None or weight_scale is None:
        out = linear(rows, weight, bias)
    else:
        multiply = _scaled_product if rows.is_cuda else _emulated_product
        out = multiply(rows, weight, rows_scale, weight_scale.t(), bias, dtype)
    return out if left is None or right is None else out.addmm_(left, right)


def _fake(rows: Tensor, weight: Tensor, *others: Any) -> Tensor:
    return rows.new_empty(rows.shape[0], weight.shape[0], dtype=others[-1])


# `custom_op` would add wrappers in Python, which cost a small model on a CPU more than the operator saves.
torch.library.define(_NAME, torch.library.infer_schema(_frozen_gemm, mutates_args=()))
torch.library.impl(_NAME, "default", _frozen_gemm)
torch.library.register_fake(_NAME, _fake)
GEMM_OP = torch.ops.primus.frozen_gemm.default
"""The operator. It has no derivative, so call it inside an autograd function."""


def _scaled_product(
    rows: Tensor, weight: Tensor, rows_scale: Tensor, weight_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    operands = rows.contiguous(), weight.contiguous().T, rows_scale, weight_scale
    if dtype == torch.bfloat16:
        return torch._scaled_mm(*operands, bias, out_dtype=dtype)
    # hipBLASLt adds no bias in float32, and with a scale for each row it writes only BF16.
    out = torch._scaled_mm(*operands, out_dtype=torch.bfloat16 if rows_scale.ndim else dtype).to(dtype)
    return out if bias is None else out.add_(bias)


def _emulated_product(
    rows: Tensor, weight: Tensor, rows_scale: Tensor, weight_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    (rows, of_rows), (weight, of_weight) = _widened(rows), _widened(weight)
    out = (rows @ weight.T).mul_(rows_scale * (weight_scale * of_rows * of_weight))
    return (out if bias is None else out.add_(bias)).to(dtype)


def _widened(values: Tensor) -> tuple[Tensor, int]:
    """Returns finite FP8 values in float32, and the factor that they lack.

    It moves their bits to where float16 has them, which on a CPU is several times faster than a cast.
    """
    if values.dtype == torch.float8_e5m2:
        return values.view(torch.int8).short().mul_(256).view(torch.float16).float(), 1
    if values.dtype == torch.float8_e4m3fn:  # its exponent has one bit less, which the sign must not fill
        return values.view(torch.int8).short().mul_(128).bitwise_and_(~0x4000).view(torch.float16).float(), 256
    return values.float(), 1
