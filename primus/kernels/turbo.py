"""Primus-Turbo's GEMMs. They take BF16, quantise it themselves, and stay outside compiled graphs."""

import functools
from typing import Any

import torch
from torch import Tensor


@torch.compiler.disable
def fp8_linear(rows: Tensor, weight: Tensor, scaling: str) -> Tensor:
    from primus_turbo.pytorch.ops import gemm_fp8

    return gemm_fp8(rows.contiguous(), weight, trans_b=True, out_dtype=rows.dtype, config=_recipe(scaling))


@torch.compiler.disable
def grouped_mm(rows: Tensor, weights: Tensor, counts: Tensor, scaling: str | None = None) -> Tensor:
    from primus_turbo.pytorch import ops

    lengths = counts.to(torch.int64, copy=True)
    lengths[-1] += len(rows) - lengths.sum()  # they must add up to the rows, and padding is zeros
    if scaling:
        return ops.grouped_gemm_fp8(rows, weights, lengths, trans_b=True, config=_recipe(scaling))
    return ops.grouped_gemm(rows, weights, lengths, trans_b=True)


@functools.cache
def _recipe(scaling: str) -> Any:
    """E4M3 throughout, as in AMD's own recipes."""
    from primus_turbo.pytorch.core.low_precision import Float8QuantConfig, ScaleDtype, ScalingGranularity

    if scaling == "mx":
        return Float8QuantConfig(
            granularity=ScalingGranularity.MX_BLOCKWISE, block_size=32, scale_dtype=ScaleDtype.E8M0
        )
    return Float8QuantConfig(granularity=ScalingGranularity[scaling.upper()])
