"""Primus-Turbo's casts and GEMMs as custom operators, which exist whether or not it is installed.

Each calls the kernel, and names the backend, that Turbo's own autograd functions do. A cast is an operator apart
from its GEMM, so that activation checkpointing can keep a GEMM's output and drop its FP8 operands.
"""

from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

MX_BLOCK = 32
_MX_PADDING = 128
_LINEAR_BACKENDS = {"tensorwise": "HIPBLASLT", "rowwise": "TRITON", "mx": "FLYDSL"}


def granularity(scaling: str) -> Any:
    from primus_turbo.pytorch.core.low_precision import ScalingGranularity

    return ScalingGranularity["MX_BLOCKWISE" if scaling == "mx" else scaling.upper()]


def _backend(name: str) -> int:
    from primus_turbo.pytorch.core.backend import BackendType

    return BackendType[name].value


# Casts. Each ends in a view, which fails if Turbo returns another shape than the compiler was told.


@custom_op("primus::turbo_cast", mutates_args=())
def cast(x: Tensor, dtype: torch.dtype, scaling: str, axis: int) -> tuple[Tensor, Tensor]:
    """Returns the FP8 values and their inverse scales. With rowwise scaling, the values along `axis` share a scale."""
    from primus_turbo.pytorch.ops import quantize_fp8

    values, scales = quantize_fp8(x.contiguous(), dtype, granularity(scaling), axis=axis % x.ndim)
    return values.view(x.shape), scales.view(_scales_shape(x, scaling, axis))


@cast.register_fake
def _(x: Tensor, dtype: torch.dtype, scaling: str, axis: int) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(_scales_shape(x, scaling, axis), dtype=torch.float32)


def _scales_shape(x: Tensor, scaling: str, axis: int) -> list[int]:
    if scaling == "tensorwise":
        return []
    return [1 if each == axis % x.ndim else size for each, size in enumerate(x.shape)]


@custom_op("primus::turbo_uncast_rows", mutates_args=())
def uncast_rows(values: Tensor, scales: Tensor) -> Tensor:
    from primus_turbo.pytorch.ops import dequantize_fp8

    return dequantize_fp8(values, torch.bfloat16, granularity("rowwise"), axis=values.ndim - 1, scale_inv=scales)


uncast_rows.register_fake(lambda values, scales: values.new_empty(values.shape, dtype=torch.bfloat16))


@custom_op("primus::turbo_mx_cast", mutates_args=())
def mx_cast(x: Tensor, dtype: torch.dtype, square_blocks: bool) -> list[Tensor]:
    """Returns the MXFP8 values and scales of `x`, and then of its transpose, from one pass over it."""
    from primus_turbo.pytorch.core.low_precision import ScalingRecipe
    from primus_turbo.pytorch.kernels.quantization import quantization_impl
    from primus_turbo.pytorch.ops import quantize_fp8_with_trans

    recipe = ScalingRecipe(use_2d_block=square_blocks)
    options = {"block_size": MX_BLOCK, "scaling_recipe": recipe, "scaling_recipe_for_trans": recipe}
    if faster := getattr(quantization_impl, "quantize_mxfp8_flydsl_impl", None):  # newer versions' public call uses it
        parts = faster(x.contiguous(), dtype, **options)
    else:
        parts = quantize_fp8_with_trans(x.contiguous(), dtype, granularity("mx"), **options)
    return [part.view(kind).view(shape) for part, (shape, kind) in zip(parts, _mx_parts(x, dtype), strict=True)]


mx_cast.register_fake(lambda x, dtype, _: [x.new_empty(shape, dtype=kind) for shape, kind in _mx_parts(x, dtype)])


def _mx_parts(x: Tensor, dtype: torch.dtype) -> list[tuple[tuple[int, int], torch.dtype]]:
    parts = []
    for rows, columns in (x.shape, x.shape[::-1]):
        padded = _rounded_up(columns, _MX_PADDING)
        parts += [((rows, padded), dtype), ((rows, padded // MX_BLOCK), torch.float8_e8m0fnu)]
    return parts


def _rounded_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


@custom_op("primus::turbo_mxfp4_cast", mutates_args=())
def mxfp4_cast(x: Tensor, role: str, with_transpose: bool, shuffled: bool) -> list[Tensor]:
    """Returns the MXFP4 values and scales of an `input`, a `weight` or a `gradient`, and perhaps of its transpose.

    They are bytes, since the compiler knows little of the 4-bit type. If `shuffled`, they are laid out for AITER's
    GEMM, which wants all scales in tiles, and the values of its right operand too.
    """
    from primus_turbo.pytorch.core.low_precision import ScalingRecipe
    from primus_turbo.pytorch.ops.quantization import quantize_fp4, quantize_fp4_with_trans

    is_weight = role == "weight"
    recipe = ScalingRecipe(use_2d_block=is_weight, shuffle_scale=shuffled, shuffle_out=shuffled and is_weight)
    transposed = recipe._replace(use_rht=not is_weight, shuffle_out=shuffled and role != "gradient")
    given = x.contiguous(), torch.float4_e2m1fn_x2, granularity("mx")
    if with_transpose:
        recipes = {"scaling_recipe": recipe, "scaling_recipe_for_trans": transposed}
        parts = quantize_fp4_with_trans(*given, block_size=MX_BLOCK, **recipes)
    else:
        parts = quantize_fp4(*given, block_size=MX_BLOCK, axis=1, scaling_recipe=recipe)
    shapes = _mxfp4_shapes(x, with_transpose, shuffled)
    return [part.view(torch.uint8).view(shape) for part, shape in zip(parts, shapes, strict=True)]


@mxfp4_cast.register_fake
def _(x: Tensor, role: str, with_transpose: bool, shuffled: bool) -> list[Tensor]:
    return [x.new_empty(shape, dtype=torch.uint8) for shape in _mxfp4_shapes(x, with_transpose, shuffled)]


def _mxfp4_shapes(x: Tensor, with_transpose: bool, shuffled: bool) -> list[tuple[int, int]]:
    shapes = []
    for rows, columns in (x.shape, x.shape[::-1])[: 1 + with_transpose]:
        padded = _rounded_up(columns, _MX_PADDING)
        in_tiles = _rounded_up(rows, 256), _rounded_up(padded // MX_BLOCK, 8)
        shapes += [(rows, padded // 2), in_tiles if shuffled else (rows, padded // MX_BLOCK)]
    return shapes


# GEMMs. All return BF16. `offsets` has each expert's first row, and then the end of the last expert's.


@custom_op("primus::turbo_fp8_mm", mutates_args=())
def fp8_mm(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, scaling: str, layout: str) -> Tensor:
    """Multiplies two FP8 matrices. `layout` has a letter each for `a`, `b` and the product: T if transposed, or N."""
    from primus_turbo.pytorch.kernels.gemm.gemm_fp8_impl import gemm_fp8_impl

    trans_a, trans_b, trans_c = (each == "T" for each in layout)
    kernel = {"granularity": granularity(scaling).value, "default_backend": _backend(_LINEAR_BACKENDS[scaling])}
    return gemm_fp8_impl(a, a_scales, trans_a, b, b_scales, trans_b, torch.bfloat16, trans_c, **kernel).contiguous()


@fp8_mm.register_fake
def _(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, scaling: str, layout: str) -> Tensor:
    shape = a.shape[1 if layout[0] == "T" else 0], b.shape[0 if layout[1] == "T" else 1]
    return a.new_empty(shape[::-1] if layout[2] == "T" else shape, dtype=torch.bfloat16)


@custom_op("primus::turbo_mxfp4_mm", mutates_args=())
def mxfp4_mm(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, shuffled: bool) -> Tensor:
    """Multiplies `a` by the transpose of `b`, as `mxfp4_cast` returned them."""
    from primus_turbo.pytorch.kernels.gemm.gemm_fp4_impl import gemm_fp4_impl

    left, right = (
        (x.view(torch.float4_e2m1fn_x2), y.view(torch.float8_e8m0fnu)) for x, y in ((a, a_scales), (b, b_scales))
    )
    kernel = {"granularity": granularity("mx").value, "default_backend": _backend("AITER" if shuffled else "HIPBLASLT")}
    return gemm_fp4_impl(*left, False, *right, True, torch.bfloat16, False, **kernel, preshuffled=shuffled).contiguous()


mxfp4_mm.register_fake(lambda a, _, b, *__: a.new_empty(a.shape[0], b.shape[0], dtype=torch.bfloat16))


@custom_op("primus::turbo_grouped_mm", mutates_args=())
def grouped_mm(
    a: Tensor, b: Tensor, scales: list[Tensor], lengths: Tensor, offsets: Tensor, scaling: str | None, trans_b: bool
) -> Tensor:
    """Multiplies each expert's rows of `a` by its matrix in `b`. Without `scaling` both are BF16, with no scales."""
    from primus_turbo.pytorch.kernels.grouped_gemm.grouped_gemm_fp8_impl import grouped_gemm_fp8_impl
    from primus_turbo.pytorch.ops import grouped_gemm

    a, b = a.contiguous(), b.contiguous()
    if not scaling:
        return grouped_gemm(a, b, lengths, offsets, trans_b=trans_b).contiguous()
    options = _grouped_options(scaling) | {"trans_a": False, "trans_b": trans_b, "maybe_pre_sync": True}
    return grouped_gemm_fp8_impl(a, b, *scales, lengths, offsets, **options).contiguous()


@grouped_mm.register_fake
def _(
    a: Tensor, b: Tensor, scales: list[Tensor], lengths: Tensor, offsets: Tensor, scaling: str | None, trans_b: bool
) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[1 if trans_b else 2], dtype=torch.bfloat16)


@custom_op("primus::turbo_grouped_weight_grad", mutates_args=())
def grouped_weight_grad(
    rows: Tensor, grad_out: Tensor, scales: list[Tensor], lengths: Tensor, offsets: Tensor, scaling: str | None
) -> Tensor:
    from primus_turbo.pytorch.kernels.grouped_gemm.grouped_gemm_fp8_impl import grouped_gemm_fp8_variable_k_impl
    from primus_turbo.pytorch.kernels.grouped_gemm.grouped_gemm_impl import grouped_gemm_variable_k_impl

    if len(lengths) == 1 and not scaling:  # Turbo, too, uses hipBLASLt's GEMM for a single expert
        return (grad_out.T @ rows).unsqueeze(0)
    multiply = grouped_gemm_fp8_variable_k_impl if scaling else grouped_gemm_variable_k_impl
    options = _grouped_options(scaling) | {"trans_a": True, "trans_b": False, "trans_c": True}
    return multiply(rows.contiguous(), grad_out.contiguous(), *scales, lengths, offsets, **options).contiguous()


@grouped_weight_grad.register_fake
def _(rows: Tensor, grad_out: Tensor, scales: list[Tensor], lengths: Tensor, *_: object) -> Tensor:
    return rows.new_empty(lengths.shape[0], grad_out.shape[1], rows.shape[1], dtype=torch.bfloat16)


def _grouped_options(scaling: str | None) -> dict[str, Any]:
    fp8 = {"out_dtype": torch.bfloat16, "granularity": granularity(scaling).value} if scaling else {}
    return {"num_cu": None, "default_backend": _backend("TRITON"), **fp8}
