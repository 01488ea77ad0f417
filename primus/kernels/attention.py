"""Attention implementations behind one call. Tensors are `[batch, tokens, heads, size]`; keys may have fewer heads."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch._higher_order_ops
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from primus.kernels.attention_band import Band
from primus.kernels.attention_banded import attend_in_band
from primus.kernels.catalog import is_sdpa
from primus.kernels.external_attention import MODULES, external_attention, load_library
from primus.kernels.packed_attention import packed_kernel

_FUSED_SDPA = ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
ATTENTION_OPS = frozenset(
    {
        *(getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}").default for kernel in _FUSED_SDPA),
        torch.ops.aten._scaled_dot_product_fused_attention_overrideable.default,
        torch.ops.primus.external_attention.default,
        torch.ops.primus.varlen_attention.default,
        torch.ops.primus.banded_attention.default,
    }
)
"""The forward operators whose outputs a checkpointing policy keeps, so that attention is not recomputed."""
FLEX_OPS = frozenset({torch.ops.higher_order.flex_attention, torch.ops.higher_order.inductor_compiled_code})
"""The same for FlexAttention: its operator in a compiled block, and in one that is not compiled."""


class Attend(Protocol):
    def __call__(self, q: Tensor, k: Tensor, v: Tensor, *, causal: bool, scale: float | None = None) -> Tensor: ...


class AttendCausally(Protocol):
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, band: Band, scale: float | None, sinks: Tensor | None, cap: float
    ) -> Tensor: ...


# In order of preference. Flash attention wants heads of one size, and without the efficient kernel latent
# attention's 192 and 128 would fall through to the math kernel, whose memory is quadratic in the sequence.
SDPA_BACKENDS = {
    "sdpa_cudnn": SDPBackend.CUDNN_ATTENTION,
    "sdpa_flash": SDPBackend.FLASH_ATTENTION,
    "sdpa_efficient": SDPBackend.EFFICIENT_ATTENTION,
    "sdpa_math": SDPBackend.MATH,
}


def sdpa_backends(name: str) -> list[SDPBackend]:
    """Returns the SDPA backends that a kernel's name allows: the one that it names, or else all of them."""
    return [SDPA_BACKENDS[name]] if name in SDPA_BACKENDS else list(SDPA_BACKENDS.values())


def with_padded_values(sdpa: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wraps a kernel that needs values as wide as keys, as ROCm's efficient kernel can.

    The values are padded with zeros, which change no result.
    """

    def attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        if (missing := k.shape[-1] - v.shape[-1]) <= 0:
            return sdpa(q, k, v, **options)
        padded = torch.cat([v, torch.zeros_like(k[..., :missing], dtype=v.dtype)], -1)  # unlike pad, it keeps sharding
        return sdpa(q, k, padded, **options)[..., : v.shape[-1]]

    return attend


def on_this_build(sdpa: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Returns the SDPA function as this build of PyTorch needs it: on ROCm, with padded values."""
    return with_padded_values(sdpa) if torch.version.hip else sdpa


@functools.cache
def attention_kernel(name: str) -> Attend:
    """Returns the named kernel, and imports the library that it needs. An unresolved `auto` lets PyTorch choose."""
    if is_sdpa(name) or name == "varlen":  # a sample that is not packed is a single document
        return _sdpa(sdpa_backends(name))
    return torch.compiler.disable(_flex()) if name == "flex" else _external(name)


def causal_kernel(name: str) -> AttendCausally:
    """Returns the named kernel for any causal layer. `sinks` has a score for each head, and a `cap` of 0 is none."""
    whole = None if name in ("flex", "blockwise") else attention_kernel(name)
    packed = None if name in ("flex", "blockwise", *MODULES) else packed_kernel(name)

    def attend(
        q: Tensor, k: Tensor, v: Tensor, band: Band, scale: float | None, sinks: Tensor | None, cap: float
    ) -> Tensor:
        band = band.within(q.shape[1])
        if not (band.window or band.chunk or cap) and sinks is None:
            if band.positions is None and whole is not None:
                return whole(q, k, v, causal=True, scale=scale)
            if band.positions is not None and packed is not None:
                return packed(q, k, v, band.positions, scale)
        return attend_in_band(name, q, k, v, band, scale, sinks, cap)

    return attend


def _sdpa(backends: list[SDPBackend]) -> Attend:
    sdpa = on_this_build(scaled_dot_product_attention)

    def attend(q: Tensor, k: Tensor, v: Tensor, *, causal: bool, scale: float | None = None) -> Tensor:
        grouped = q.shape[2] != k.shape[2]
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        with sdpa_kernel(backends, set_priority=True):
            out = sdpa(q, k, v, is_causal=causal, scale=scale, enable_gqa=grouped)
        return out.transpose(1, 2)

    return attend


def _flex() -> Attend:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    compiled = torch.compile(flex_attention, dynamic=False)  # uncompiled, it builds the whole matrix of scores

    @functools.cache
    def causal_mask(tokens: int, device: torch.device) -> Any:
        return create_block_mask(lambda _, __, query, key: query >= key, None, None, tokens, tokens, device=device)

    def attend(q: Tensor, k: Tensor, v: Tensor, *, causal: bool, scale: float | None = None) -> Tensor:
        mask, grouped = causal_mask(q.shape[1], q.device) if causal else None, q.shape[2] != k.shape[2]
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        out: Any = compiled(q, k, v, block_mask=mask, scale=scale, enable_gqa=grouped)
        return out.transpose(1, 2)

    return attend


def _external(library: str) -> Attend:
    load_library(library)

    def attend(q: Tensor, k: Tensor, v: Tensor, *, causal: bool, scale: float | None = None) -> Tensor:
        return external_attention(q, k, v, library, causal, scale)[0]

    return with_padded_values(attend) if library == "flash" else attend
