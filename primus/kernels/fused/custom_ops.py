"""Launches each Triton kernel as a custom operator, which a compiled graph and a checkpointing policy can hold.

An operator takes contiguous matrices, and returns an empty tensor in place of each layout that `writes` leaves out.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from primus.kernels.fused import norm_kernels, rotary_kernels, tile_kernels
from primus.kernels.fused.formats import padded

ROWS, COLUMNS, PLAIN = (bit.value for bit in (tile_kernels.ROWS, tile_kernels.COLUMNS, tile_kernels.PLAIN))
_TILE_TOKENS, _TILE_COLUMNS = 64, 128
_VALUES_PER_THREAD = 16
_MIN_ROW_VALUES = 4096
"""A norm's program takes several tokens if their rows are shorter than this."""
_NORM_PROGRAMS, _MIN_NORM_TURNS = 1024, 16
"""A norm's backward pass has enough programs to fill a GPU, and no more: each writes a row of the weight's gradient."""


class _Layouts(NamedTuple):
    rows: Tensor
    columns: Tensor
    plain: Tensor
    maxima: Tensor


def _operator(function: Callable[..., list[Tensor]]) -> Any:
    """Registers a function as a custom operator and as its own fake, which `_launch` makes possible."""
    operator = torch.library.custom_op(f"primus::fused_{function.__name__}", function, mutates_args=())
    operator.register_fake(function)
    return operator


def _launch(kernel: Any, grid: tuple[int, ...], tile: tuple[int, int], *arguments: Any, **constants: Any) -> None:
    """Launches a kernel on tiles of tokens by columns, unless the compiler is only asking for the outputs' shapes."""
    if arguments[0].untyped_storage().device.type == "meta":
        return
    threads = min(max(math.prod(tile) // _VALUES_PER_THREAD, 64), 1024)
    options = {"num_warps": threads // (64 if torch.version.hip else 32), "num_stages": 1}
    contiguous = [each.contiguous() if isinstance(each, Tensor) else each for each in arguments]
    with torch.cuda.device(arguments[0].device):
        kernel[grid](*contiguous, **constants, TOKENS=tile[0], BLOCK=tile[1], **options)


def _ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def _power_of_two(at_least: int) -> int:
    return 1 << (int(at_least) - 1).bit_length()


def _empty(like: Tensor, is_written: object, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    return like.new_empty(shape if is_written else (0,), dtype=dtype)


def _or_empty(tensor: Tensor | None, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Returns an empty tensor for None, since Triton would compile another kernel for an argument of None."""
    return like.new_empty(0, dtype=dtype) if tensor is None else tensor


def _layouts(like: Tensor, width: int, dtype: torch.dtype, writes: int, grid: tuple[int, ...]) -> _Layouts:
    tokens = like.shape[0]
    return _Layouts(
        _empty(like, writes & ROWS, tokens, width, dtype=dtype),
        _empty(like, writes & COLUMNS, width, padded(tokens), dtype=dtype),
        _empty(like, writes & PLAIN, tokens, width),
        like.new_empty(math.prod(grid), dtype=torch.float32),
    )


def _tiles(tokens: int, width: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """Returns the grid and the tile of a kernel of `tile_kernels`."""
    return (_ceil_div(width, _TILE_COLUMNS), _ceil_div(tokens, _TILE_TOKENS)), (_TILE_TOKENS, _TILE_COLUMNS)


def _run(*lengths: int) -> int:
    """Returns how many neighbouring columns a thread can take, if they must not cross a multiple of any length."""
    return math.gcd(tile_kernels.LONGEST_RUN.value, *map(int, lengths))


def _slices(width: int, groups: int) -> dict[str, int]:
    return {"WIDTH": width, "SLICE": width // groups, "RUN": _run(width // groups)}


def _whole_rows(width: int) -> tuple[int, int]:
    """Returns the tile of a kernel of `norm_kernels`."""
    return max(_MIN_ROW_VALUES // _power_of_two(width), 1), _power_of_two(width)


@_operator
def cast(
    x: Tensor, weight: Tensor | None, rstd: Tensor | None, dtype: torch.dtype, scale: Tensor | None, writes: int
) -> list[Tensor]:
    tokens, width = x.shape
    grid, tile = _tiles(tokens, width)
    out = _layouts(x, width, dtype, writes, grid)
    arguments = x, weight, rstd, *out, _or_empty(scale, out.maxima), writes, tokens
    _launch(tile_kernels.fused_cast, grid, tile, *arguments, LARGEST=torch.finfo(dtype).max, WIDTH=width)
    return list(out)


@_operator
def transpose(rows: Tensor, after: Tensor | None) -> list[Tensor]:
    tokens, width = rows.shape
    columns = rows.new_empty(width, padded(tokens))
    as_bytes = rows.view(torch.uint8), columns.view(torch.uint8)
    _launch(tile_kernels.fused_transpose, *_tiles(tokens, width), *as_bytes, tokens, WIDTH=width)
    return [columns]


@_operator
def swiglu(gate_up: Tensor, groups: int, dtype: torch.dtype, scale: Tensor | None, writes: int) -> list[Tensor]:
    tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
    grid, tile = _tiles(tokens, width)
    out = _layouts(gate_up, width, dtype, writes, grid)
    constants = {"LARGEST": torch.finfo(dtype).max, **_slices(width, groups)}
    _launch(
        tile_kernels.fused_swiglu, grid, tile, gate_up, *out, _or_empty(scale, out.maxima), writes, tokens, **constants
    )
    return list(out)


@_operator
def swiglu_backward(
    grad: Tensor,
    gate_up: Tensor,
    groups: int,
    product_dtype: torch.dtype,
    product_scale: Tensor | None,
    dtype: torch.dtype,
    scale: Tensor | None,
    writes: int,
) -> list[Tensor]:
    tokens, width = grad.shape
    grid, tile = _tiles(tokens, width)
    out = _layouts(gate_up, 2 * width, dtype, writes, grid)
    product = _empty(grad, product_scale is not None, width, padded(tokens), dtype=product_dtype)
    arguments = grad, gate_up, product, _or_empty(product_scale, out.maxima), int(product_scale is not None), *out
    constants = {"LARGEST": torch.finfo(dtype).max, "PRODUCT_LARGEST": torch.finfo(product_dtype).max}
    constants |= _slices(width, groups)
    kernel = tile_kernels.fused_swiglu_backward
    _launch(kernel, grid, tile, *arguments, _or_empty(scale, out.maxima), writes, tokens, **constants)
    return [*out, product]


@_operator
def norm(
    x: Tensor, branch: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype, scale: Tensor | None, writes: int
) -> list[Tensor]:
    tokens, width = x.shape
    tile = _whole_rows(width)
    grid = (_ceil_div(tokens, tile[0]),)
    rows, _, plain, maxima = _layouts(x, width, dtype, writes, grid)
    total, rstd = _empty(x, branch is not None, tokens, width), x.new_empty(tokens, dtype=torch.float32)
    arguments = x, _or_empty(branch, x), int(branch is not None), weight, total, rstd, rows, plain, maxima
    constants = {"LARGEST": torch.finfo(dtype).max, "EPS": eps, "WIDTH": width}
    _launch(norm_kernels.fused_norm, grid, tile, *arguments, _or_empty(scale, maxima), writes, tokens, **constants)
    return [rows, plain, maxima, total, rstd]


@_operator
def norm_backward(
    grad: Tensor,
    total: Tensor,
    weight: Tensor,
    rstd: Tensor,
    residual_grad: Tensor | None,
    trains_weight: bool,
    dtype: torch.dtype,
    scale: Tensor | None,
    writes: int,
) -> list[Tensor]:
    tokens, width = total.shape
    tile = _whole_rows(width)
    turns = torch.sym_max(_ceil_div(tokens, tile[0] * _NORM_PROGRAMS), _MIN_NORM_TURNS)
    grid = (_ceil_div(tokens, tile[0] * turns),)
    rows, _, total_grad, maxima = _layouts(total, width, dtype, writes | PLAIN, grid)
    weight_grads = _empty(total, trains_weight, grid[0], width, dtype=torch.float32)
    inputs = grad, total, weight, rstd, _or_empty(residual_grad, total), int(residual_grad is not None)
    outputs = total_grad, weight_grads, int(trains_weight), rows, maxima, _or_empty(scale, maxima), writes
    constants = {"LARGEST": torch.finfo(dtype).max, "WIDTH": width}
    _launch(norm_kernels.fused_norm_backward, grid, tile, *inputs, *outputs, tokens, turns, **constants)
    return [rows, total_grad, maxima, weight_grads]


def _head_tiles(
    tokens: int, heads: list[int], eps: float, table: Tensor
) -> tuple[tuple[int, int], tuple[int, int], dict[str, Any]]:
    """Returns the grid, the tile and the constants of a kernel of `rotary_kernels`."""
    _, keys, size, groups = heads
    constants = dict(zip(("QUERIES", "KEYS", "SIZE", "GROUPS"), heads, strict=True))
    grid, tile = (keys, _ceil_div(tokens, _TILE_TOKENS)), (_TILE_TOKENS, _power_of_two(size))
    return (
        grid,
        tile,
        constants | {"RUN": _run(keys * size // groups, size // 2), "EPS": eps, "INTERLEAVED": table.dim() == 3},
    )


@_operator
def rotary(
    qkv: Tensor,
    heads: list[int],
    query_weight: Tensor | None,
    key_weight: Tensor | None,
    eps: float,
    table: Tensor,
    indices: Tensor | None,
    period: int,
) -> list[Tensor]:
    """Rotates `qkv`. A token's row of `table`, or of `indices` if given, is its number modulo `period`."""
    tokens, (queries, keys, size, _) = qkv.shape[0], heads
    grid, tile, constants = _head_tiles(tokens, heads, eps, table)
    out = [qkv.new_empty(tokens, count, size) for count in (queries, keys, keys)]
    shared = query_weight, key_weight, table, indices, period, tokens
    _launch(rotary_kernels.fused_rotary, grid, tile, qkv, *out, *shared, **constants)
    return out


@_operator
def rotary_backward(
    grads: list[Tensor],
    qkv: Tensor | None,
    heads: list[int],
    query_weight: Tensor | None,
    key_weight: Tensor | None,
    eps: float,
    table: Tensor,
    indices: Tensor | None,
    period: int,
    dtype: torch.dtype,
    scale: Tensor | None,
    writes: int,
) -> list[Tensor]:
    tokens, (queries, keys, size, _) = grads[0].shape[0], heads
    grid, tile, constants = _head_tiles(tokens, heads, eps, table)
    out = _layouts(grads[2], (queries + 2 * keys) * size, dtype, writes, grid)
    weight_grads = _empty(out.maxima, query_weight is not None, math.prod(grid), 2, size)
    outputs = weight_grads, *out, _or_empty(scale, out.maxima), writes
    shared = query_weight, key_weight, table, indices, period, tokens
    constants["LARGEST"] = torch.finfo(dtype).max
    _launch(rotary_kernels.fused_rotary_backward, grid, tile, *grads, qkv, *outputs, *shared, **constants)
    return [*out, weight_grads]
