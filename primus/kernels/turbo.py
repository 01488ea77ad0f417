"""Primus-Turbo's linear layers and grouped GEMMs, forward and backward. They take BF16 and return it.

Turbo's public functions cut a compiled block in two, so these GEMMs are assembled from the kernels beneath them.
A version whose kernels do not fit is called through its public functions. Load a GEMM before compiling the code that
calls it.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from primus.kernels import turbo_ops as ops
from primus.kernels.benchmark import time_kernels
from primus.kernels.comparison import Compute, powers_of_two

GEMM_OPS = frozenset(getattr(torch.ops.primus, f"turbo_{name}_mm").default for name in ("fp8", "mxfp4", "grouped"))
"""The forward GEMMs, for a checkpointing policy that keeps the outputs of linear layers."""
_UNEVEN_SIZES = [249, 0, 263]
"""The experts' rows in the call that tests a grouped GEMM. Routing leaves such sizes, and nothing pads them."""


class Gemm(NamedTuple):
    multiply: Callable[..., Tensor]
    breaks_graph: bool


class _Recipe(NamedTuple):
    scaling: str
    dtype: torch.dtype
    grad_dtype: torch.dtype
    transposes: bool
    """Whether the backward pass copies operands into the forward layout, which is the only fast layout after gfx942."""


@functools.cache
def linear(scaling: str) -> Gemm:
    """Returns the FP8 GEMM of a linear layer, which takes `rows` and `weight`.

    The formats are torchao's: E4M3, but E5M2 for gradients under tensorwise scaling.
    """
    function, hybrid = _MxLinear if scaling == "mx" else _Linear, scaling == "tensorwise"

    def assemble() -> Compute:
        recipe = _recipe(scaling, hybrid)
        return lambda rows, weight: function.apply(rows, weight, recipe)

    def public(rows: Tensor, weight: Tensor) -> Tensor:
        from primus_turbo.pytorch.ops import gemm_fp8

        return gemm_fp8(rows.contiguous(), weight, trans_b=True, out_dtype=rows.dtype, config=_config(scaling, hybrid))

    return _assembled_or_public("FP8 linear layer", assemble, public, has_experts=False)


@functools.cache
def grouped(scaling: str | None) -> Gemm:
    """Returns the experts' GEMM, which takes `rows`, `weights` and `counts`. Without `scaling` it computes in BF16.

    A group may have any size, and the host reads none. Its FP8 is E4M3 throughout, as in AMD's own recipes.
    """

    def assemble() -> Compute:
        if not scaling:
            return lambda rows, weights, counts: _Grouped.apply(rows, weights, *groups(counts), _with_clearing)
        recipe = _recipe(scaling, hybrid=False)
        return lambda rows, weights, counts: _Fp8Grouped.apply(rows, weights, *groups(counts), recipe)

    def public(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        from primus_turbo.pytorch.ops import grouped_gemm, grouped_gemm_fp8

        lengths, _ = groups(counts)
        if scaling:
            return grouped_gemm_fp8(rows, weights, lengths, trans_b=True, config=_config(scaling, hybrid=False))
        return grouped_gemm(rows, weights, lengths, trans_b=True)

    return _assembled_or_public("grouped GEMM", assemble, public, has_experts=True)


@functools.cache
def grouped_without_clearing() -> Compute:
    """Returns the experts' GEMM in BF16 for eager code. It leaves the rows past the last group unwritten.

    Turbo's own function clears them, which under DeepEP would be half of the bytes that a step moves outside GEMMs.
    """

    def multiply(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        return _Grouped.apply(rows, weights, *groups(counts), _without_clearing)

    if misfit := _problem(lambda: multiply, has_experts=True):
        warnings.warn(
            f"Primus-Turbo clears DeepEP's unused rows, which is slower. Without that, {misfit}.", stacklevel=1
        )
        return grouped(None).multiply
    return multiply


def _with_clearing(a: Tensor, b: Tensor, lengths: Tensor, offsets: Tensor, trans_b: bool) -> Tensor:
    return ops.grouped_mm(a, b, [], lengths, offsets, None, trans_b)


def _without_clearing(a: Tensor, b: Tensor, _: Tensor, offsets: Tensor, trans_b: bool) -> Tensor:
    from primus_turbo.triton.grouped_gemm.grouped_gemm_kernel import grouped_gemm_triton_kernel

    return grouped_gemm_triton_kernel(a.contiguous(), b.contiguous(), offsets, trans_b=trans_b)


def _assembled_or_public(what: str, assemble: Callable[[], Compute], public: Compute, *, has_experts: bool) -> Gemm:
    """Returns the GEMM that is assembled from Turbo's kernels if it computes correctly, or else the public function."""
    if (misfit := _problem(assemble, has_experts=has_experts)) is None:
        return Gemm(assemble(), breaks_graph=False)
    # If the public function fails too, kernel selection gives the better message.
    if _problem(lambda: public, has_experts=has_experts) is None:
        warnings.warn(
            f"This version of Primus-Turbo's {what} cuts compiled blocks in two, which is slower. Called through "
            f"its kernels, {misfit}. Primus-Turbo 0.3.2 has kernels that fit.",
            stacklevel=1,
        )
    return Gemm(torch.compiler.disable(public), breaks_graph=True)


def _problem(load: Callable[[], Compute], *, has_experts: bool) -> str | None:
    """Returns what is wrong with a small call of the GEMM that `load` returns, or None.

    Turbo promises nothing of its kernels' signatures and layouts, so the only way to know is to call them.
    """

    def by_expert(rows: Tensor, weights: Tensor) -> Tensor:
        return torch.cat([each @ weight.T for each, weight in zip(rows.split(_UNEVEN_SIZES), weights, strict=True)])

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with device, torch.enable_grad():  # a model is built on the meta device
        experts, counts = ([len(_UNEVEN_SIZES)], [torch.tensor(_UNEVEN_SIZES)]) if has_experts else ([], [])
        generator, shapes = torch.Generator(device), [(512, 448), (*experts, 320, 448)]  # sizes that MXFP8 pads
        inputs = [powers_of_two(torch.empty(shape, dtype=torch.bfloat16), generator) for shape in shapes]

        def with_counts(_: str) -> Compute:
            multiply = load()
            return lambda rows, weights: multiply(rows, weights, *counts)

        return time_kernels([""], with_counts, by_expert if has_experts else torch.nn.functional.linear, inputs)[
            ""
        ].problem


def _recipe(scaling: str, hybrid: bool) -> _Recipe:
    from primus_turbo.pytorch.core.low_precision import float8_e4m3, float8_e5m2
    from primus_turbo.pytorch.core.utils import is_gfx942

    transposes = scaling == "tensorwise" and not is_gfx942()
    return _Recipe(scaling, float8_e4m3, float8_e5m2 if hybrid else float8_e4m3, transposes)


@functools.cache
def _config(scaling: str, hybrid: bool) -> Any:
    from primus_turbo.pytorch.core.low_precision import Float8QuantConfig, Format, ScaleDtype

    blocks = {"block_size": ops.MX_BLOCK, "scale_dtype": ScaleDtype.E8M0} if scaling == "mx" else {}
    return Float8QuantConfig(Format.HYBRID if hybrid else Format.E4M3, ops.granularity(scaling), **blocks)


def groups(counts: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the experts' lengths and offsets. Turbo skips any rows past the last, and returns zeros there."""
    return counts.long(), torch.nn.functional.pad(counts.cumsum(0, dtype=torch.int64), (1, 0))


def _by_rows_and_columns(x: Tensor, dtype: torch.dtype, scaling: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns FP8 values and scales for a GEMM that sums along a row, and then for a GEMM that sums along a column."""
    by_rows = ops.cast(x, dtype, scaling, -1)
    return *by_rows, *(ops.cast(x, dtype, scaling, -2) if scaling == "rowwise" else by_rows)


class _Linear(torch.autograd.Function):
    """A linear layer with tensorwise or rowwise scaling.

    It casts the weight again in the backward pass, as torchao does. Keeping the cast copies would undo FSDP's sharding.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, recipe: _Recipe) -> Tensor:
        x, x_scales, *kept = _by_rows_and_columns(rows, recipe.dtype, recipe.scaling)
        ctx.save_for_backward(*kept, weight)
        ctx.recipe = recipe
        return ops.fp8_mm(x, x_scales, *ops.cast(weight, recipe.dtype, recipe.scaling, -1), recipe.scaling, "NTN")

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, Tensor, None]:
        (x, x_scales, weight), (scaling, dtype, grad_dtype, transposes) = ctx.saved_tensors, ctx.recipe
        grad, grad_scales, columns, column_scales = _by_rows_and_columns(grad_out, grad_dtype, scaling)
        w, w_scales = ops.cast(weight, dtype, scaling, -2)
        if transposes:
            w, x, columns = w.T.contiguous(), x.T.contiguous(), columns.T.contiguous()
        grad_rows = ops.fp8_mm(grad, grad_scales, w, w_scales, scaling, "NTN" if transposes else "NNN")
        return grad_rows, ops.fp8_mm(x, x_scales, columns, column_scales, scaling, "NTT" if transposes else "TNT"), None


class _MxLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, recipe: _Recipe) -> Tensor:
        x, w = ops.mx_cast(rows, recipe.dtype, False), ops.mx_cast(weight, recipe.dtype, True)
        ctx.save_for_backward(*x[2:], *w[2:])
        ctx.recipe = recipe
        return ops.fp8_mm(*x[:2], *w[:2], "mx", "NTN")

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, Tensor, None]:
        saved, grad = ctx.saved_tensors, ops.mx_cast(grad_out, ctx.recipe.grad_dtype, False)
        return ops.fp8_mm(*grad[:2], *saved[2:], "mx", "NTN"), ops.fp8_mm(*grad[2:], *saved[:2], "mx", "NTN"), None


class _Grouped(torch.autograd.Function):
    """The experts' GEMM in BF16. Weights that are a transposed view are read as they lie, without a copy."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, lengths: Tensor, offsets: Tensor, kernel: Compute) -> Tensor:
        ctx.kernel, ctx.is_transposed = kernel, weights.stride(-1) != 1
        stored = weights.mT if ctx.is_transposed else weights
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, stored, lengths, offsets)
        return kernel(rows, stored, lengths, offsets, not ctx.is_transposed)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, Tensor | None, None, None, None]:
        rows, stored, *ragged = ctx.saved_tensors
        grad_rows = ctx.kernel(grad_out, stored, *ragged, ctx.is_transposed)
        if rows is None:
            return grad_rows, None, None, None, None
        if ctx.is_transposed:
            return grad_rows, ops.grouped_weight_grad(grad_out, rows, [], *ragged, None).mT, None, None, None
        return grad_rows, ops.grouped_weight_grad(rows, grad_out, [], *ragged, None), None, None, None


class _Fp8Grouped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, lengths: Tensor, offsets: Tensor, recipe: _Recipe) -> Tensor:
        scaling, dtype = recipe.scaling, recipe.dtype
        x, w = ops.cast(rows, dtype, scaling, -1), ops.cast(weights, dtype, scaling, -1)
        out = ops.grouped_mm(x[0], w[0], [x[1], w[1]], lengths, offsets, scaling, True)
        if scaling == "rowwise":  # Turbo's public function casts these from the FP8 values, and the numbers must match
            x, w = (ops.cast(ops.uncast_rows(*each), dtype, scaling, -2) for each in (x, w))
        ctx.save_for_backward(*x, *w, lengths, offsets)
        ctx.recipe = recipe
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, Tensor, None, None, None]:
        (x, x_scales, w, w_scales, *ragged), (scaling, _, grad_dtype, transposes) = ctx.saved_tensors, ctx.recipe
        grad, grad_scales, columns, column_scales = _by_rows_and_columns(grad_out, grad_dtype, scaling)
        w = w.mT.contiguous() if transposes else w
        grad_rows = ops.grouped_mm(grad, w, [grad_scales, w_scales], *ragged, scaling, transposes)
        grad_weights = ops.grouped_weight_grad(x, columns, [x_scales, column_scales], *ragged, scaling)
        return grad_rows, grad_weights, None, None, None
