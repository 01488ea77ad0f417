"""The Triton kernels of the rotary embedding, with Qwen3's norms of each head, forward and backward.

A program takes some tokens of one key-value head and of the query heads that share it, so that it reads their angles
once. A tile is one head wide, and a `feature` is a column of that head.
"""

import triton
import triton.language as tl

from primus.kernels.fused.norm_kernels import norm_input_grad, reciprocal_rms
from primus.kernels.fused.tile_kernels import (
    grouped,
    load_tile,
    program_index,
    store_layouts,
    store_maximum,
    tile_tokens,
)


@triton.jit
def _pairs(x: tl.tensor) -> tl.tuple:
    return tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))


@triton.jit
def _angles(
    table: tl.tensor,
    indices: tl.tensor,
    period: tl.tensor,
    token: tl.tensor,
    feature: tl.tensor,
    inside: tl.tensor,
    SIZE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tuple:
    """Returns the cosines and the sines. For halves, a sine has the sign with which the other half is added."""
    position = (token.to(tl.int32) % period).to(tl.int64)
    if indices is not None:
        position = tl.load(indices + position).to(tl.int64)
    if INTERLEAVED:
        cos, sin = _pairs(load_tile(table, position, feature, inside, SIZE))
    else:
        cos, sin = (
            load_tile(table, position, feature, inside, 2 * SIZE),
            load_tile(table, position, feature + SIZE, inside, 2 * SIZE),
        )
        sin = tl.where((feature < SIZE // 2)[None, :], -sin, sin)
    return cos, sin


@triton.jit
def _rotate_pairs(x: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tensor:
    first, second = _pairs(x)
    return tl.reshape(tl.join(first * cos - second * sin, second * cos + first * sin), x.shape)


@triton.jit
def _forward_head(
    qkv: tl.tensor,
    weight: tl.tensor,
    tile: tl.tuple,
    head: tl.tensor,
    START: tl.constexpr,
    SLICE: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    EPS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    token, feature, inside, cos, sin = tile
    x = load_tile(qkv, token, grouped(head * SIZE + feature, START, SLICE, GROUP, RUN), inside, WIDTH)
    if weight is not None:
        rstd = reciprocal_rms(x, SIZE, EPS)
        x = x * rstd * tl.load(weight + feature[None, :], feature[None, :] < SIZE, 0).to(tl.float32)
    if INTERLEAVED:
        rotated = _rotate_pairs(x, cos, sin)
    else:
        across = (feature + SIZE // 2) % SIZE  # these are the cache lines that the load above has just brought
        other = load_tile(qkv, token, grouped(head * SIZE + across, START, SLICE, GROUP, RUN), inside, WIDTH)
        if weight is not None:
            other = other * rstd * tl.load(weight + across[None, :]).to(tl.float32)
        rotated = x * cos + other * sin
    return rotated


@triton.jit
def _store_head(out: tl.tensor, values: tl.tensor, tile: tl.tuple, first: tl.tensor, WIDTH: tl.constexpr) -> None:
    token, feature, inside, _, _ = tile
    tl.store(out + token[:, None] * WIDTH + (first + feature)[None, :], values.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["period", "tokens"])
def fused_rotary(
    qkv: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    table: tl.tensor,
    indices: tl.tensor,
    period: tl.tensor,
    tokens: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    RUN: tl.constexpr,
    EPS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    Q: tl.constexpr = QUERIES * SIZE // GROUPS
    K: tl.constexpr = KEYS * SIZE // GROUPS
    GROUP: tl.constexpr = Q + 2 * K
    WIDTH: tl.constexpr = GROUP * GROUPS
    token, feature, key = tile_tokens(TOKENS), tl.arange(0, BLOCK), tl.program_id(0)
    inside = (token < tokens)[:, None] & (feature < SIZE)[None, :]
    cos, sin = _angles(table, indices, period, token, feature, inside, SIZE, INTERLEAVED)
    tile = (token, feature, inside, cos, sin)
    for turn in range(QUERIES // KEYS):
        head = key * (QUERIES // KEYS) + turn
        query = _forward_head(qkv, query_weight, tile, head, 0, Q, GROUP, RUN, WIDTH, SIZE, EPS, INTERLEAVED)
        _store_head(q, query, tile, head * SIZE, QUERIES * SIZE)
    values = load_tile(qkv, token, grouped(key * SIZE + feature, Q + K, K, GROUP, RUN), inside, WIDTH)
    keys = _forward_head(qkv, key_weight, tile, key, Q, K, GROUP, RUN, WIDTH, SIZE, EPS, INTERLEAVED)
    _store_head(k, keys, tile, key * SIZE, KEYS * SIZE)
    _store_head(v, values, tile, key * SIZE, KEYS * SIZE)


@triton.jit
def _backward_head(
    grad: tl.tensor,
    qkv: tl.tensor,
    weight: tl.tensor,
    tile: tl.tuple,
    head: tl.tensor,
    column: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    EPS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tuple:
    """Returns the gradient of a head's input, and each token's share of the gradient of its norm's weight."""
    token, feature, inside, cos, sin = tile
    upstream = load_tile(grad, token, head * SIZE + feature, inside, HEADS * SIZE)
    if INTERLEAVED:
        values = _rotate_pairs(upstream, cos, -sin)
    else:
        other = load_tile(grad, token, head * SIZE + (feature + SIZE // 2) % SIZE, inside, HEADS * SIZE)
        values = upstream * cos - other * sin
    shares = tl.zeros_like(values)
    if weight is not None:
        x = load_tile(qkv, token, column, inside, WIDTH)
        rstd = tl.where(inside, reciprocal_rms(x, SIZE, EPS), 0)
        weights = tl.load(weight + feature[None, :], feature[None, :] < SIZE, 0).to(tl.float32)
        shares = values * (x * rstd)
        values = norm_input_grad(values * weights, x * rstd, rstd, SIZE)
    return values, shares


@triton.jit(do_not_specialize=["writes", "period", "tokens"], do_not_specialize_on_alignment=["scale"])
def fused_rotary_backward(
    dq: tl.tensor,
    dk: tl.tensor,
    dv: tl.tensor,
    qkv: tl.tensor,
    weight_grads: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    plain: tl.tensor,
    maxima: tl.tensor,
    scale: tl.tensor,
    writes: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    table: tl.tensor,
    indices: tl.tensor,
    period: tl.tensor,
    tokens: tl.tensor,
    LARGEST: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    RUN: tl.constexpr,
    EPS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    Q: tl.constexpr = QUERIES * SIZE // GROUPS
    K: tl.constexpr = KEYS * SIZE // GROUPS
    GROUP: tl.constexpr = Q + 2 * K
    WIDTH: tl.constexpr = GROUP * GROUPS
    token, feature, key = tile_tokens(TOKENS), tl.arange(0, BLOCK), tl.program_id(0)
    is_feature, out = feature < SIZE, (rows, columns, plain, scale, writes)
    inside = (token < tokens)[:, None] & is_feature[None, :]
    cos, sin = _angles(table, indices, period, token, feature, inside, SIZE, INTERLEAVED)
    tile = (token, feature, inside, cos, sin)

    column = grouped(key * SIZE + feature, Q + K, K, GROUP, RUN)
    values = load_tile(dv, token, key * SIZE + feature, inside, KEYS * SIZE)
    largest = tl.max(store_layouts(values, out, token, column, is_feature, tokens, WIDTH, LARGEST), 1)

    column = grouped(key * SIZE + feature, Q, K, GROUP, RUN)
    values, shares = _backward_head(dk, qkv, key_weight, tile, key, column, KEYS, WIDTH, SIZE, EPS, INTERLEAVED)
    bits = store_layouts(values, out, token, column, is_feature, tokens, WIDTH, LARGEST)
    largest = tl.maximum(largest, tl.max(bits, 1))
    if key_weight is not None:
        tl.store(weight_grads + (2 * program_index() + 1) * SIZE + feature, tl.sum(shares, 0), is_feature)

    summed = tl.zeros_like(shares)
    for turn in range(QUERIES // KEYS):
        head = key * (QUERIES // KEYS) + turn
        column = grouped(head * SIZE + feature, 0, Q, GROUP, RUN)
        values, shares = _backward_head(
            dq, qkv, query_weight, tile, head, column, QUERIES, WIDTH, SIZE, EPS, INTERLEAVED
        )
        bits = store_layouts(values, out, token, column, is_feature, tokens, WIDTH, LARGEST)
        largest, summed = tl.maximum(largest, tl.max(bits, 1)), summed + shares
    if query_weight is not None:
        tl.store(weight_grads + 2 * program_index() * SIZE + feature, tl.sum(summed, 0), is_feature)
    store_maximum(maxima, largest)
