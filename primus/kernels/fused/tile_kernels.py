"""The Triton kernels that work on tiles of tokens by columns: the cast, the transposition and SwiGLU.

A tile is read once, along its rows. Triton transposes its FP8 bytes through shared memory, so both layouts are written
in runs of at least 64 bytes. No kernel uses an atomic operation: each program writes its own maximum, and the caller
reduces them. Which layouts to write is an argument and not a constant, so that one compiled kernel serves every use,
and the start-up check runs the same machine code as training.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

ROWS, COLUMNS, PLAIN = tl.constexpr(1), tl.constexpr(2), tl.constexpr(4)
"""The bits of a kernel's `writes`."""
LONGEST_RUN = tl.constexpr(8)
"""The neighbouring columns that a thread takes: one load of BF16. With more, each load would skip part of its lines."""


@triton.jit
def tile_tokens(TOKENS: tl.constexpr) -> tl.tensor:
    """Returns this program's tokens, in 64 bits, since a tensor may have over 2**31 elements."""
    return tl.program_id(1).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)


@triton.jit
def grouped(
    column: tl.tensor, START: tl.constexpr, SLICE: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr
) -> tl.tensor:
    """Returns where a layer's columns are in a fused projection's output, which has a `SLICE` of them in each group.

    `column` comes in aligned runs of `RUN` neighbours, and no run crosses the end of a slice.
    """
    return tl.max_contiguous(tl.multiple_of(column // SLICE * GROUP + START + column % SLICE, RUN), RUN)


@triton.jit
def load_tile(x: tl.tensor, token: tl.tensor, column: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(x + token[:, None] * WIDTH + column[None, :], inside, 0).to(tl.float32)


@triton.jit
def to_fp8(values: tl.tensor, scale: tl.tensor, dtype: tl.constexpr, LARGEST: tl.constexpr) -> tl.tensor:
    scaled = values.to(tl.float32) * tl.load(scale)
    return tl.where(scaled == scaled, tl.clamp(scaled, -LARGEST, LARGEST), scaled).to(dtype)


@triton.jit
def magnitudes(values: tl.tensor) -> tl.tensor:
    """Returns the bits of each magnitude. As integers they keep their order, and a NaN is the largest of all."""
    return values.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def program_index() -> tl.tensor:
    return tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)


@triton.jit
def store_maximum(maxima: tl.tensor, bits: tl.tensor) -> None:
    tl.store(maxima + program_index(), tl.max(bits).to(tl.float32, bitcast=True))


@triton.jit
def store_columns(
    columns: tl.tensor, fp8: tl.tensor, token: tl.tensor, column: tl.tensor, is_column: tl.tensor, tokens: tl.tensor
) -> None:
    """Writes a tile transposed. Its rows past the last token are zeros, and some of them become the padding."""
    padded = (tokens + 15) // 16 * 16
    places = column.to(tl.int64)[None, :] * padded + token[:, None]
    tl.store(columns + places, fp8, (token < padded)[:, None] & is_column[None, :])


@triton.jit
def store_layouts(
    values: tl.tensor,
    out: tl.tuple,
    token: tl.tensor,
    column: tl.tensor,
    is_column: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    LARGEST: tl.constexpr,
) -> tl.tensor:
    """Rounds a tile and writes the layouts that are asked for. Returns its `magnitudes`."""
    rows, columns, plain, scale, writes = out
    rounded = values.to(plain.dtype.element_ty)
    places, inside = token[:, None] * WIDTH + column[None, :], (token < tokens)[:, None] & is_column[None, :]
    if writes & PLAIN:
        tl.store(plain + places, rounded, inside)
    if writes & (ROWS | COLUMNS):
        fp8 = to_fp8(rounded, scale, rows.dtype.element_ty, LARGEST)
        if writes & ROWS:
            tl.store(rows + places, fp8, inside)
        if writes & COLUMNS:
            store_columns(columns, fp8, token, column, is_column, tokens)
    return magnitudes(rounded)


@triton.jit(do_not_specialize=["writes", "tokens"], do_not_specialize_on_alignment=["scale"])
def fused_cast(
    x: tl.tensor,
    weight: tl.tensor,
    rstd: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    plain: tl.tensor,
    maxima: tl.tensor,
    scale: tl.tensor,
    writes: tl.tensor,
    tokens: tl.tensor,
    LARGEST: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Casts `x`, or its norm if there is a `weight`."""
    token, column = tile_tokens(TOKENS), tl.max_contiguous(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), LONGEST_RUN)
    is_token, is_column = token < tokens, column < WIDTH
    values = load_tile(x, token, column, is_token[:, None] & is_column[None, :], WIDTH)
    if weight is not None:
        values *= tl.load(rstd + token[:, None], is_token[:, None], 0)
        values *= tl.load(weight + column[None, :], is_column[None, :], 0).to(tl.float32)
    out = (rows, columns, plain, scale, writes)
    store_maximum(maxima, store_layouts(values, out, token, column, is_column, tokens, WIDTH, LARGEST))


@triton.jit(do_not_specialize=["tokens"])
def fused_transpose(
    rows: tl.tensor,
    columns: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, column = tile_tokens(TOKENS), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = (token < tokens)[:, None] & (column < WIDTH)[None, :]
    tile = tl.load(rows + token[:, None] * WIDTH + column[None, :], inside, 0)
    store_columns(columns, tile, token, column, column < WIDTH, tokens)


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return libdevice.fast_dividef(1.0, 1 + tl.exp(-x))  # an exact division takes ten instructions


@triton.jit(do_not_specialize=["writes", "tokens"], do_not_specialize_on_alignment=["scale"])
def fused_swiglu(
    gate_up: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    plain: tl.tensor,
    maxima: tl.tensor,
    scale: tl.tensor,
    writes: tl.tensor,
    tokens: tl.tensor,
    LARGEST: tl.constexpr,
    WIDTH: tl.constexpr,
    SLICE: tl.constexpr,
    RUN: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, column = tile_tokens(TOKENS), tl.max_contiguous(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), RUN)
    is_column, source = column < WIDTH, grouped(column, 0, SLICE, 2 * SLICE, RUN)
    inside = (token < tokens)[:, None] & is_column[None, :]
    gate = load_tile(gate_up, token, source, inside, 2 * WIDTH)
    up = load_tile(gate_up, token, source + SLICE, inside, 2 * WIDTH)
    values, out = gate * _sigmoid(gate) * up, (rows, columns, plain, scale, writes)
    store_maximum(maxima, store_layouts(values, out, token, column, is_column, tokens, WIDTH, LARGEST))


@triton.jit(
    do_not_specialize=["writes_product", "writes", "tokens"], do_not_specialize_on_alignment=["scale", "product_scale"]
)
def fused_swiglu_backward(
    grad: tl.tensor,
    gate_up: tl.tensor,
    product: tl.tensor,
    product_scale: tl.tensor,
    writes_product: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    plain: tl.tensor,
    maxima: tl.tensor,
    scale: tl.tensor,
    writes: tl.tensor,
    tokens: tl.tensor,
    LARGEST: tl.constexpr,
    PRODUCT_LARGEST: tl.constexpr,
    WIDTH: tl.constexpr,
    SLICE: tl.constexpr,
    RUN: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, column = tile_tokens(TOKENS), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    is_column, source = column < WIDTH, grouped(column, 0, SLICE, 2 * SLICE, RUN)
    inside = (token < tokens)[:, None] & is_column[None, :]
    gate = load_tile(gate_up, token, source, inside, 2 * WIDTH)
    up = load_tile(gate_up, token, source + SLICE, inside, 2 * WIDTH)
    upstream = load_tile(grad, token, column, inside, WIDTH)
    sigmoid, out = _sigmoid(gate), (rows, columns, plain, scale, writes)
    silu = gate * sigmoid
    gate_grad = upstream * (up * sigmoid * (1 + gate * (1 - sigmoid)))
    if writes_product:
        fp8 = to_fp8((silu * up).to(plain.dtype.element_ty), product_scale, product.dtype.element_ty, PRODUCT_LARGEST)
        store_columns(product, fp8, token, column, is_column, tokens)
    of_gate = store_layouts(gate_grad, out, token, source, is_column, tokens, 2 * WIDTH, LARGEST)
    of_up = store_layouts(upstream * silu, out, token, source + SLICE, is_column, tokens, 2 * WIDTH, LARGEST)
    store_maximum(maxima, tl.maximum(of_gate, of_up))
