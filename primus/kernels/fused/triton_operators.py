"""The fused operators on Triton's kernels. Each takes the passes over memory that move the fewest bytes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from primus.kernels.fused import custom_ops
from primus.kernels.fused.custom_ops import COLUMNS, PLAIN, ROWS
from primus.kernels.fused.formats import Cast, Fp8, HeadNorms, Heads, Positions, scale_for
from primus.kernels.fused.twins import Operators, Pair, Triple

Pass = Callable[[torch.dtype, Tensor | None, int], list[Tensor]]
"""A launch, given its FP8 type, scale and `writes`. It returns the three layouts, the maxima, and any other outputs."""


class TritonOperators(Operators):
    """Computes what `Operators` defines.

    Without a scale, a first pass finds the maximum and a second computes the values again and casts them. That moves
    no more than writing them in BF16 in between would, and needs no memory.
    """

    def cast(self, x: Tensor, to: Cast) -> Fp8:
        run = functools.partial(custom_ops.cast, _matrix(x), None, None)
        fp8, _ = _cast(run, Cast(to.dtype, to.scale, to.rows, to.columns), x)
        return Fp8(fp8.rows, fp8.columns, x if to.plain else None, fp8.scale, fp8.maximum)

    def transpose(self, rows: Tensor, after: Tensor | None = None) -> Tensor:
        return custom_ops.transpose(rows.contiguous(), after)[0]

    def norm(
        self, x: Tensor, weight: Tensor, eps: float, to: Cast, branch: Tensor | None = None
    ) -> tuple[Fp8, Tensor, Tensor]:
        writes = _rows_if_scaled(to) | (PLAIN if to.plain else 0)
        rows, plain, maxima, total, rstd = custom_ops.norm(
            _matrix(x), None if branch is None else _matrix(branch), weight, eps, to.dtype, to.scale, writes
        )
        total = x if branch is None else total.view(x.shape)
        again = functools.partial(custom_ops.cast, _matrix(total), weight, rstd)
        return self._after_rows(rows, plain.view(x.shape) if to.plain else None, maxima, to, again), total, rstd

    def normed(self, total: Tensor, weight: Tensor, rstd: Tensor, to: Cast) -> Fp8:
        return _cast(functools.partial(custom_ops.cast, _matrix(total), weight, rstd), to, total)[0]

    def norm_backward(
        self,
        grad: Tensor,
        total: Tensor,
        weight: Tensor,
        rstd: Tensor,
        to: Cast | None = None,
        residual_grad: Tensor | None = None,
        trains_weight: bool = True,
    ) -> tuple[Tensor, Tensor | None, Fp8 | None]:
        inputs = _matrix(grad), _matrix(total), weight, rstd, None if residual_grad is None else _matrix(residual_grad)
        how = (total.dtype, None, 0) if to is None else (to.dtype, to.scale, _rows_if_scaled(to))
        rows, matrix, maxima, weight_grads = custom_ops.norm_backward(*inputs, trains_weight, *how)
        total_grad, fp8 = matrix.view(total.shape), None
        if to is not None:
            again = functools.partial(custom_ops.cast, matrix, None, None)
            fp8 = self._after_rows(rows, total_grad if to.plain else None, maxima, to, again)
        return total_grad, weight_grads.sum(0).to(weight.dtype) if trains_weight else None, fp8

    def swiglu(self, gate_up: Tensor, to: Cast, groups: int = 1) -> Fp8:
        return _cast(functools.partial(custom_ops.swiglu, _matrix(gate_up), groups), to, gate_up)[0]

    def swiglu_backward(
        self, grad: Tensor, gate_up: Tensor, to: Cast, groups: int = 1, product: Cast | None = None
    ) -> tuple[Fp8, Tensor | None]:
        inputs = _matrix(grad), _matrix(gate_up), groups, to.dtype if product is None else product.dtype
        assert product is None or product.scale is not None
        run = functools.partial(custom_ops.swiglu_backward, *inputs, None if product is None else product.scale)
        fp8, (columns,) = _cast(run, to, gate_up, functools.partial(custom_ops.swiglu_backward, *inputs, None))
        return fp8, None if product is None else columns

    def rotary(self, qkv: Tensor, heads: Heads, positions: Positions, norms: HeadNorms | None = None) -> Triple:
        q, k, v = custom_ops.rotary(_matrix(qkv), *_rotation(qkv, heads, positions, norms))
        return q.unflatten(0, qkv.shape[:2]), k.unflatten(0, qkv.shape[:2]), v.unflatten(0, qkv.shape[:2])

    def rotary_backward(
        self,
        grads: Triple,
        heads: Heads,
        positions: Positions,
        to: Cast,
        norms: HeadNorms | None = None,
        qkv: Tensor | None = None,
    ) -> tuple[Fp8, Pair | None]:
        assert norms is None or qkv is not None
        inputs = [_matrix(each.flatten(-2)) for each in grads], None if norms is None or qkv is None else _matrix(qkv)
        run = functools.partial(custom_ops.rotary_backward, *inputs, *_rotation(grads[0], heads, positions, norms))
        fp8, (weight_grads,) = _cast(run, to, grads[2].flatten(-2))
        if norms is None:
            return fp8, None
        return fp8, (weight_grads[:, 0].sum(0).to(norms.query.dtype), weight_grads[:, 1].sum(0).to(norms.key.dtype))

    def _after_rows(self, rows: Tensor, plain: Tensor | None, maxima: Tensor, to: Cast, again: Pass) -> Fp8:
        """Completes the cast of a norm's kernel, which has found the maximum, and written `rows` if it had a scale."""
        maximum = maxima.max()
        scale = scale_for(maximum, to.dtype) if to.scale is None else to.scale
        columns = None
        if _rows_if_scaled(to):
            columns = self.transpose(rows) if to.columns else None
        elif writes := _writes(to) & ~PLAIN:
            rows, columns, *_ = again(to.dtype, scale, writes)
        return Fp8(rows if to.rows else None, columns if to.columns else None, plain, scale, maximum)


def _matrix(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1]).contiguous()


def _writes(to: Cast) -> int:
    return ROWS * to.rows | COLUMNS * to.columns | PLAIN * to.plain


def _rows_if_scaled(to: Cast) -> int:
    return ROWS if to.scale is not None and to.rows else 0


def _cast(run: Pass, to: Cast, like: Tensor, measure: Pass | None = None) -> tuple[Fp8, list[Tensor]]:
    """Runs a kernel that writes every layout, and returns its cast and its further outputs.

    `like` has the result's leading dimensions. `measure` is for the pass that only finds the maximum, if that differs.
    """
    if to.scale is None and (to.rows or to.columns or measure is not None):
        maximum = (run if measure is None else measure)(to.dtype, None, 0)[3].max()
        scale = scale_for(maximum, to.dtype)
        rows, columns, plain, _, *more = run(to.dtype, scale, _writes(to))
    else:
        rows, columns, plain, maxima, *more = run(to.dtype, to.scale, _writes(to))
        maximum = maxima.max()
        scale = scale_for(maximum, to.dtype) if to.scale is None else to.scale
    unflat = plain.unflatten(0, like.shape[:-1]) if to.plain else None
    return Fp8(rows if to.rows else None, columns if to.columns else None, unflat, scale, maximum), more


def _rotation(like: Tensor, heads: Heads, positions: Positions, norms: HeadNorms | None) -> tuple[Any, ...]:
    """Returns the arguments that both rotary kernels take. `like` starts with the batch and the tokens."""
    table, indices = positions
    if indices is None:
        table = table.narrow(0, 0, like.shape[1])  # this refuses a table that is too short, which a kernel cannot
    table = torch.view_as_real(table) if table.is_complex() else table
    period = like.shape[1] if indices is None else indices.numel()
    return list(heads), *((None, None, 0.0) if norms is None else norms), table, indices, period
