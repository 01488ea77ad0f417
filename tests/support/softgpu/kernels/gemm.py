"""Matrix products, with what ROCm accepts and refuses. All add up in float32, as a GPU's do.

The rules are those of ScaledBlas.cpp, GroupedBlas.cpp and GroupedMMUtils.h in PyTorch's aten/src/ATen/native.
"""

import functools
import itertools

import torch
from torch import Tensor

from tests.support.softgpu.device import MACHINE, kernel, native, on_host, require, skips_arithmetic

_FNUZ, _OCP = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz), (torch.float8_e4m3fn, torch.float8_e5m2)
_MX_BLOCK = 32
_SLOW_FLOPS = 1e11


def _widened(matrix: Tensor) -> Tensor:
    matrix = on_host(matrix)
    if matrix.itemsize == 1:  # a table is several times faster than the CPU's own cast
        values = torch.arange(256, dtype=torch.uint8).view(matrix.dtype).float()
        return torch.from_numpy(values.numpy()[matrix.view(torch.uint8).numpy()])
    return matrix.to(torch.promote_types(matrix.dtype, torch.float32))


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Multiplies two matrices. Constant ones take a shortcut, or the GEMMs that compare GPUs would take minutes."""
    if _flops(a, b) > _SLOW_FLOPS and _is_constant(a) and _is_constant(b):
        element = _widened(a[..., :1, :]) @ _widened(b[..., :1])
        return element.expand(*a.shape[:-1], b.shape[-1])
    return _widened(a) @ _widened(b)


def _is_constant(matrix: Tensor) -> bool:
    bits = on_host(matrix).view(getattr(torch, f"int{8 * matrix.itemsize}")).numpy()
    return bool(bits.min() == bits.max())


def _flops(a: Tensor, b: Tensor) -> float:
    return 2.0 * a.numel() * b.shape[-1]


def _count(a: Tensor, b: Tensor) -> None:
    native.add_launch(f"gemm {'fp8' if a.itemsize == 1 else str(a.dtype).removeprefix('torch.')}", 0, _flops(a, b))


def _output(a: Tensor, b: Tensor, dtype: torch.dtype, out: Tensor | None) -> Tensor:
    require(a.shape[-1] == b.shape[-2], f"mat1 and mat2 shapes cannot be multiplied ({a.shape} and {b.shape})")
    shape = *a.shape[:-1], b.shape[-1]
    if out is None:
        return a.new_empty(shape, dtype=dtype)
    require(out.dtype == dtype, f"Expected out tensor to have dtype {dtype}, but got {out.dtype} instead")
    return out if out.shape == shape else out.resize_(shape)


def _overloads(*names: str) -> list[str]:
    return [name + overload for name in names for overload in ("", ".out", ".dtype", ".dtype_out")]


@kernel(*_overloads("addmm", "baddbmm"))
def _add_product(
    addend: Tensor | None,
    a: Tensor,
    b: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    beta: float = 1,
    alpha: float = 1,
    out: Tensor | None = None,
) -> Tensor:
    require(a.dtype == b.dtype, f"expected mat1 and mat2 to have the same dtype, but got: {a.dtype} != {b.dtype}")
    require(a.dtype.is_floating_point or a.dtype.is_complex, f'"addmm_cuda" not implemented for {a.dtype}')
    require(a.itemsize > 1, f'"addmm_cuda" not implemented for {a.dtype}')
    require(a.shape[:-2] == b.shape[:-2], f"Expected batches of one size, but got {a.shape} and {b.shape}")
    require(out_dtype in (None, a.dtype, torch.float32), "out_dtype must be the same as input dtype or fp32")
    require(addend is None or addend.dtype in (a.dtype, out_dtype), "self and mat2 must have the same dtype")
    out = _output(a, b, out_dtype or a.dtype, out)
    _count(a, b)
    if not skips_arithmetic(a, b, out):
        product = _product(a, b) if alpha == 1 else alpha * _product(a, b)
        on_host(out).copy_(product if addend is None or not beta else product.add(on_host(addend), alpha=beta))
    return out


kernel(*_overloads("mm", "bmm"))(functools.partial(_add_product, None))


@kernel("addmm_", "baddbmm_")
def _add_product_in_place(total: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return _add_product(total, a, b, beta=beta, alpha=alpha, out=total)


@kernel("_scaled_mm", "_scaled_mm.out")
def _scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    out = _output(a, b, out_dtype or (a if out is None else out).dtype, out)
    _check_fp8_operands(a, b, bias, out.dtype)
    require(
        scale_a.is_cuda and scale_b.is_cuda, "Expected all tensors to be on the same GPU, but a scale is on the CPU"
    )
    is_mx = _check_scaling(a, b, scale_a, scale_b, out.dtype) == "mx"
    _count(a, b)
    if skips_arithmetic(a, b, out):
        return out
    if is_mx:
        product = _mx_values(a, scale_a) @ _mx_values(b.T, scale_b).T
    else:
        product = _product(a, b) * (on_host(scale_a) * on_host(scale_b))
    product = product if bias is None else product + on_host(bias)
    on_host(out).copy_(product * on_host(scale_result) if scale_result is not None and out.itemsize == 1 else product)
    return out


def _check_fp8_operands(a: Tensor, b: Tensor, bias: Tensor | None, out_dtype: torch.dtype) -> None:
    require(a.ndim == b.ndim == 2, "mat1 and mat2 must be matrices")
    types = _FNUZ if MACHINE.card.has_fnuz else _OCP
    require(
        a.dtype in types and b.dtype in types,
        f"HIPBLAS_STATUS_NOT_SUPPORTED: {MACHINE.card.arch} multiplies {types[0]} and {types[1]}, "
        f"and not {a.dtype} by {b.dtype}",
    )
    require(not (b.shape[0] % 16 or b.shape[1] % 16), f"mat2 shape {tuple(b.shape)} must be divisible by 16")
    require(a.stride(1) == b.stride(0) == 1, "Only multiplication of row-major and column-major matrices is supported")
    if bias is not None:
        require(bias.numel() == b.shape[1], f"Bias must be size {b.shape[1]} but got {bias.numel()}")
        require(out_dtype != torch.float32, "Bias is not supported when out_dtype is set to Float32")
        require(bias.itemsize == 2 and (out_dtype.itemsize == 1 or bias.dtype == out_dtype), "Bias has the wrong type")


def _check_scaling(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out_dtype: torch.dtype) -> str:
    """Returns the kind of scaling that the scales' types and shapes stand for."""
    (rows, depth), columns, types = a.shape, b.shape[1], {scale_a.dtype, scale_b.dtype}
    is_contiguous = scale_a.is_contiguous() and scale_b.is_contiguous()
    if types == {torch.float32} and scale_a.numel() == scale_b.numel() == 1:
        return "tensorwise"
    if types == {torch.float32} and is_contiguous and (scale_a.shape, scale_b.shape) == ((rows, 1), (1, columns)):
        require(b.dtype in (_FNUZ[0], _OCP[0]), f"Expected b.dtype() to be E4M3, got: {b.dtype}")
        require(out_dtype == torch.bfloat16, f"hipblaslt rowwise _scaled_mm only supports BFloat16, not {out_dtype}")
        return "rowwise"
    sizes = [_rounded_up(each, 128) * _rounded_up(depth, 4 * _MX_BLOCK) // _MX_BLOCK for each in (rows, columns)]
    require(
        types == {torch.float8_e8m0fnu} and is_contiguous and [scale_a.numel(), scale_b.numel()] == sizes,
        f"Invalid scaling configuration: {scale_a.dtype} {tuple(scale_a.shape)} and {tuple(scale_b.shape)}",
    )
    require(MACHINE.card.arch == "gfx950", "Block-wise scaling for Float8_e8m0fnu is only supported on gfx950")
    require(not (rows % 16 or depth % 128), "M, N must be multiples of 16 and K of 128 for block-wise scaling")
    require(out_dtype.itemsize == 2, "Block-wise scaling only supports BFloat16 or Half output types")
    return "mx"


def _rounded_up(size: int, unit: int) -> int:
    return size + -size % unit


def _mx_values(matrix: Tensor, scales: Tensor) -> Tensor:
    """Applies MX scales to a matrix. ROCm 7.2 reads them row by row, where NVIDIA's GPUs want them in tiles."""
    by_row = on_host(scales).view(-1, matrix.shape[1] // _MX_BLOCK)[: len(matrix)]
    return _widened(matrix) * by_row.float().repeat_interleave(_MX_BLOCK, 1)


@kernel("_grouped_mm")
def _grouped_mm(
    a: Tensor, b: Tensor, offs: Tensor | None = None, bias: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """Computes a grouped GEMM as ROCm does: it reads the offsets on the host, and leaves later rows unwritten."""
    _check_grouped_operands(a, b, offs, bias, out_dtype)
    if offs is None:
        return _add_product(None, a, b)
    groups = list(itertools.starmap(slice, itertools.pairwise([0, *offs.tolist()])))
    if a.ndim == b.ndim:
        out = a.new_zeros(len(groups), len(a), b.shape[1])
        parts = [(a[:, group], b[group], into) for group, into in zip(groups, out, strict=True)]
    elif a.ndim == 2:
        require(len(groups) == len(b), "matrix batch sizes have to match")
        out = a.new_empty(len(a), b.shape[2])
        parts = [(a[group], right, out[group]) for group, right in zip(groups, b, strict=True)]
    else:
        require(len(groups) == len(a), "matrix batch sizes have to match")
        out = a.new_empty(a.shape[1], b.shape[1])
        parts = [(left, b[:, group], out[:, group]) for group, left in zip(groups, a, strict=True)]
    for left, right, into in parts:
        _add_product(None, left, right, out=into)
    return out


def _check_grouped_operands(
    a: Tensor, b: Tensor, offs: Tensor | None, bias: Tensor | None, out_dtype: torch.dtype | None
) -> None:
    for matrix in (a, b):
        require(matrix.dtype in (torch.float32, torch.bfloat16, torch.float16), f"Unexpected type {matrix.dtype}")
        require(matrix.ndim in (2, 3), "Each matrix has to be 2 or 3d")
        require(matrix.data_ptr() % 16 == 0, "expected data_ptr to be aligned to 16 bytes")
        (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride()[-2:]
        is_transposed = down == 1 and across >= max(1, rows)
        require(is_transposed or (across == 1 and down >= max(1, columns)), f"Invalid strides {matrix.stride()}")
        require(
            (across if is_transposed else down) * matrix.itemsize % 16 == 0, "strides should be multiple of 16 bytes"
        )
    require((offs is not None) == (2 in (a.ndim, b.ndim)), "Have to provide offsets if there is a 2d matrix")
    require(offs is None or (offs.ndim, offs.dtype) == (1, torch.int32), "Offsets have to be 1D and int32")
    require(bias is None, "Bias not supported yet")
    require(out_dtype in (None, a.dtype), "Grouped gemm output dtype must match `mat_a` dtype")
