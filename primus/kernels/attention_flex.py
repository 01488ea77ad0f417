"""FlexAttention within a band. Of the fused kernels on AMD's GPUs, only it can train capped scores."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import pad

from primus.kernels.attention_band import Band

_SQUARE = 128
"""The side of the squares of scores that the kernel computes or skips."""


def flex_within(q: Tensor, k: Tensor, v: Tensor, band: Band, scale: float, sinks: Tensor | None, cap: float) -> Tensor:
    """Attends with tensors of `[batch, tokens, heads, size]`. In a compiled block it is part of the block's graph."""
    attend = _attend if torch.compiler.is_compiling() else _compiled()
    return attend(q, k, v, band.first_keys(q.shape[0], q.shape[1], q.device), scale, sinks, cap)


def _attend(q: Tensor, k: Tensor, v: Tensor, first: Tensor, scale: Any, sinks: Tensor | None, cap: Any) -> Tensor:
    # Dynamo makes a number symbolic once it has seen two values, and the kernel takes only constants.
    scale, cap = guard_scalar(scale), guard_scalar(cap)

    def capped(score: Tensor, *_: Tensor) -> Tensor:
        return torch.tanh(score / cap) * cap

    out, extras = flex_attention(
        q.transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        score_mod=capped if cap else None,
        block_mask=_block_mask(first),
        scale=scale,
        enable_gqa=q.shape[2] != k.shape[2],
        kernel_options=_backward_tiles(q),
        return_aux=AuxRequest(lse=sinks is not None),
    )
    if sinks is not None and extras.lse is not None:
        out = (out * torch.sigmoid(extras.lse - sinks[:, None])[..., None]).to(out.dtype)
    return out.transpose(1, 2)


def _backward_tiles(q: Tensor) -> Any:
    """Returns smaller tiles than PyTorch's for wide heads on ROCm, where those spill hundreds of registers."""
    if not (torch.version.hip and q.dtype != torch.float32 and 64 < q.shape[-1] <= 256):
        return None
    held = 64 if q.shape[-1] <= 128 else 32  # the tokens whose gradients a program accumulates
    return {"bwd_BLOCK_M1": 32, "bwd_BLOCK_N1": held, "bwd_BLOCK_M2": held, "bwd_BLOCK_N2": 32}


@functools.cache
def _compiled() -> Any:
    """Returns the kernel for blocks that are not compiled, as one operator whose output a policy can keep.

    Uncompiled, it would write out every score.
    """
    return torch.compile(_attend, options={"wrap_inductor_compiled_regions": True})


def _block_mask(first_keys: Tensor) -> BlockMask:
    """Returns the mask in FlexAttention's form. PyTorch's own builder would evaluate it at every pair of tokens."""
    first, *lists = _squares(first_keys)

    def sees(sample: Tensor, _: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= first[sample, query])

    options: dict[str, Any] = {"BLOCK_SIZE": (_SQUARE, _SQUARE), "mask_mod": sees}
    return BlockMask((first_keys.shape[1], first_keys.shape[1]), *lists, **options)


@torch.library.custom_op("primus::flex_squares", mutates_args=())
def _squares(first_keys: Tensor) -> list[Tensor]:
    """Returns the first keys padded to whole squares, and the numbers and indices of the squares to compute.

    Those are by row and then by column, and for each, the squares that are partly masked and then the others. As an
    operator it stays out of the kernel, into which Inductor would otherwise try to inline it, and fail.
    """
    tokens = first_keys.shape[1]
    first = pad(first_keys.int(), (0, -tokens % _SQUARE), value=tokens).contiguous()
    by_row = first.view(len(first), 1, first.shape[1] // _SQUARE, _SQUARE)
    starts = torch.arange(0, first.shape[1], _SQUARE, device=first.device)
    is_whole = (starts < starts[:, None]) & (starts >= by_row[..., -1:])
    is_partial = (starts <= starts[:, None]) & (starts + _SQUARE > by_row[..., :1]) & ~is_whole
    found = [first]
    for squares in (is_partial, is_whole, is_partial.mT, is_whole.mT):
        flags = squares.int().contiguous()
        found += [flags.sum(-1, dtype=torch.int32), flags.argsort(dim=-1, descending=True, stable=True).int()]
    return found


@_squares.register_fake
def _(first_keys: Tensor) -> list[Tensor]:
    samples, rows = first_keys.shape[0], (first_keys.shape[1] + _SQUARE - 1) // _SQUARE
    shapes = [(samples, rows * _SQUARE), *[(samples, 1, rows), (samples, 1, rows, rows)] * 4]
    return [first_keys.new_empty(shape, dtype=torch.int32) for shape in shapes]
