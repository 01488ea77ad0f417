"""The smaller operators that a GPU has and a CPU lacks."""

import torch
from torch import Tensor

from tests.support.softgpu.device import kernel, native, on_host, skips_arithmetic


@kernel("record_stream")
def _record_stream(tensor: Tensor, stream: object) -> None:
    """Does nothing: there is one stream, so no memory is freed too early."""


@kernel("histc")
def _histc(values: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """Computes a histogram of integers too, which the CPU's kernel does not take."""
    out = values.new_empty(bins)
    native.add_launch("histc", values.nbytes, 0)
    if min == max:
        native.add_wait("histc")
    on_host(out).copy_(torch.histc(on_host(values).double(), bins, min, max))
    return out


@kernel("_fused_rms_norm")
def _rms_norm(x: Tensor, shape: list[int], weight: Tensor | None, eps: float | None) -> tuple[Tensor, Tensor]:
    """Computes RMSNorm, and keeps only its input and one number a row. The CPU's kernel keeps float32 copies."""
    out = x.new_empty(x.shape)
    rstd = x.new_empty(*x.shape[: -len(shape)], *[1] * len(shape), dtype=torch.promote_types(x.dtype, torch.float32))
    native.add_launch("_fused_rms_norm", 2 * x.nbytes, 0)
    if not skips_arithmetic(x):
        wide, eps = on_host(x).to(rstd.dtype), torch.finfo(rstd.dtype).eps if eps is None else eps
        on_host(rstd).copy_((wide.square().mean(_last(shape), keepdim=True) + eps).rsqrt())
        on_host(out).copy_(wide * on_host(rstd) * (1 if weight is None else on_host(weight)))
    return out, rstd


@kernel("_fused_rms_norm_backward")
def _rms_norm_backward(
    grad_out: Tensor, x: Tensor, shape: list[int], rstd: Tensor, weight: Tensor | None, wanted: list[bool]
) -> tuple[Tensor | None, Tensor | None]:
    grad_x = x.new_empty(x.shape) if wanted[0] else None
    grad_weight = torch.empty_like(weight) if wanted[1] and weight is not None else None
    native.add_launch("_fused_rms_norm_backward", 3 * x.nbytes, 0)
    if not skips_arithmetic(x):
        grad, normed = on_host(grad_out).to(rstd.dtype), on_host(x) * on_host(rstd)
        if grad_weight is not None:
            on_host(grad_weight).copy_((grad * normed).reshape(-1, *shape).sum(0))
        if grad_x is not None:
            grad = grad if weight is None else grad * on_host(weight)
            on_host(grad_x).copy_((grad - normed * (grad * normed).mean(_last(shape), keepdim=True)) * on_host(rstd))
    return grad_x, grad_weight


def _last(shape: list[int]) -> list[int]:
    return list(range(-len(shape), 0))
