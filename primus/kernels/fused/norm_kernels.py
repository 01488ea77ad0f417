"""The Triton kernels of the residual sum and its RMS norm, forward and backward.

A program holds whole rows in its registers. That is too few tokens to write the transposed layout in long runs, so
these kernels write only `rows`, and a kernel of `tile_kernels` makes `columns` where they are needed.
"""

import triton
import triton.language as tl

from primus.kernels.fused.tile_kernels import LONGEST_RUN, PLAIN, ROWS, magnitudes, store_maximum, to_fp8


@triton.jit
def reciprocal_rms(x: tl.tensor, WIDTH: tl.constexpr, EPS: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + EPS)


@triton.jit
def norm_input_grad(weighted: tl.tensor, normed: tl.tensor, rstd: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Returns the gradient of a norm's input, from that of its output multiplied by its weight."""
    return (weighted - normed * (tl.sum(weighted * normed, 1, keep_dims=True) / WIDTH)) * rstd


@triton.jit(do_not_specialize=["has_branch", "writes", "tokens"], do_not_specialize_on_alignment=["scale"])
def fused_norm(
    x: tl.tensor,
    branch: tl.tensor,
    has_branch: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    rstd: tl.tensor,
    rows: tl.tensor,
    plain: tl.tensor,
    maxima: tl.tensor,
    scale: tl.tensor,
    writes: tl.tensor,
    tokens: tl.tensor,
    LARGEST: tl.constexpr,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = (tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS))[:, None]
    column = tl.max_contiguous(tl.arange(0, BLOCK), LONGEST_RUN)[None, :]
    places, inside = token * WIDTH + column, (token < tokens) & (column < WIDTH)
    summed = tl.load(x + places, inside, 0)
    weights = tl.load(weight + column, column < WIDTH, 0)
    if has_branch:
        summed = (summed.to(tl.float32) + tl.load(branch + places, inside, 0).to(tl.float32)).to(summed.dtype)
        tl.store(total + places, summed, inside)
    factor = reciprocal_rms(summed.to(tl.float32), WIDTH, EPS)
    tl.store(rstd + token, factor, token < tokens)
    rounded = tl.where(inside, summed.to(tl.float32) * factor * weights.to(tl.float32), 0).to(summed.dtype)
    if writes & PLAIN:
        tl.store(plain + places, rounded, inside)
    if writes & ROWS:
        tl.store(rows + places, to_fp8(rounded, scale, rows.dtype.element_ty, LARGEST), inside)
    store_maximum(maxima, magnitudes(rounded))


@triton.jit(
    do_not_specialize=["has_residual", "trains_weight", "writes", "tokens", "turns"],
    do_not_specialize_on_alignment=["scale"],
)
def fused_norm_backward(
    grad: tl.tensor,
    total: tl.tensor,
    weight: tl.tensor,
    rstd: tl.tensor,
    residual_grad: tl.tensor,
    has_residual: tl.tensor,
    total_grad: tl.tensor,
    weight_grads: tl.tensor,
    trains_weight: tl.tensor,
    rows: tl.tensor,
    maxima: tl.tensor,
    scale: tl.tensor,
    writes: tl.tensor,
    tokens: tl.tensor,
    turns: tl.tensor,
    LARGEST: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Takes `turns` times `TOKENS` tokens, and writes their share of the weight's gradient as a row of its own."""
    program, column = tl.program_id(0).to(tl.int64), tl.max_contiguous(tl.arange(0, BLOCK), LONGEST_RUN)[None, :]
    weights = tl.load(weight + column, column < WIDTH, 0)
    weight_grad, largest = tl.zeros((TOKENS, BLOCK), tl.float32), tl.zeros((TOKENS, BLOCK // LONGEST_RUN), tl.int32)
    for turn in range(turns):
        token = ((program * turns + turn) * TOKENS + tl.arange(0, TOKENS))[:, None]
        places, inside = token * WIDTH + column, (token < tokens) & (column < WIDTH)
        factor = tl.load(rstd + token, token < tokens, 0)
        upstream = tl.load(grad + places, inside, 0).to(tl.float32)
        normed = tl.load(total + places, inside, 0).to(tl.float32) * factor
        residual = tl.load(residual_grad + places, inside & (has_residual != 0), 0).to(tl.float32)
        weight_grad += upstream * normed
        values = norm_input_grad(upstream * weights.to(tl.float32), normed, factor, WIDTH) + residual
        rounded = values.to(total_grad.dtype.element_ty)
        tl.store(total_grad + places, rounded, inside)
        if writes & ROWS:
            tl.store(rows + places, to_fp8(rounded, scale, rows.dtype.element_ty, LARGEST), inside)
        largest = tl.maximum(
            largest, tl.max(tl.reshape(magnitudes(rounded), (TOKENS, BLOCK // LONGEST_RUN, LONGEST_RUN)), 2)
        )
    if trains_weight:
        tl.store(weight_grads + program * WIDTH + column, tl.sum(weight_grad, 0, keep_dims=True), column < WIDTH)
    store_maximum(maxima, largest)
