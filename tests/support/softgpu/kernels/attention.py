"""ROCm's flash, memory-efficient and variable-length attention, with their checks and the layouts that they return.

The rules are those of PyTorch's aten/src/ATen/native/transformers/hip, with AOTriton 0.12 or later.
`csrc/attention_choice.h` chooses among these kernels.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from tests.support.softgpu.device import aten, kernel, native, on_host, require, skips_arithmetic

_LARGEST_HEAD = 512


def keys_seen(keys: int, causal: bool, window: int | None) -> float:
    """Returns the number of keys that a query sees on average."""
    reach = min(window or keys, keys)
    return reach - reach**2 / (2 * keys) if causal else keys


@dataclass(frozen=True)
class _Attention:
    """One call's arithmetic, by the CPU's kernel in float32. Tensors are `[batch, heads, tokens, size]`."""

    q: Tensor
    k: Tensor
    v: Tensor
    causal: bool
    scale: float | None
    bias: Tensor | None = None
    window: int | None = None
    """The most keys that a query sees, its own among them."""

    def flops(self, *, backward: bool = False) -> float:
        """The backward pass computes the scores again. A kernel skips those that are masked."""
        scores = self.q.shape[:-1].numel() * keys_seen(self.k.shape[2], self.causal, self.window)
        keys, values = (3, 2) if backward else (1, 1)
        return 2 * scores * (keys * self.k.shape[-1] + values * self.v.shape[-1])

    def forward(self, out: Tensor, lse: Tensor) -> None:
        if skips_arithmetic(self.q, self.k):
            return
        qkv = self._on_cpu(self.q, self.k, self.v)
        found, found_lse = aten._scaled_dot_product_flash_attention_for_cpu(*qkv, 0.0, self.causal, **self._options())
        on_host(out).copy_(found[..., : out.shape[-1]])
        if lse.numel():
            on_host(lse).copy_(found_lse)

    def backward(self, grad_out: Tensor, out: Tensor, lse: Tensor, gradients: Sequence[Tensor]) -> None:
        if skips_arithmetic(self.q, self.k):
            return
        tensors = *self._on_cpu(grad_out, self.q, self.k, self.v, out), on_host(lse).contiguous()
        found = aten._scaled_dot_product_flash_attention_for_cpu_backward(*tensors, 0.0, self.causal, **self._options())
        for gradient, values in zip(gradients, found, strict=True):
            on_host(gradient).copy_(values[..., : gradient.shape[-1]])

    def _on_cpu(self, *tensors: Tensor) -> list[Tensor]:
        """The CPU's kernel wants heads of one size. Zeros change no result."""
        size = max(self.k.shape[-1], self.v.shape[-1])
        return [pad(on_host(each).float(), (0, size - each.shape[-1])).contiguous() for each in tensors]

    def _options(self) -> dict[str, Any]:
        bias = None if self.bias is None else on_host(self.bias).float()
        if self.window:
            bias = torch.full((self.k.shape[2],) * 2, -torch.inf, device="cpu").tril(-self.window)
        return {"attn_mask": bias, "scale": self.q.shape[-1] ** -0.5 if self.scale is None else self.scale}


def _check(dropout: float, *tensors: Tensor) -> None:
    if dropout:
        raise NotImplementedError("The software GPU's attention has no dropout.")
    require(len({each.dtype for each in tensors}) == 1, "query, key and value must have the same dtype")
    require(all(each.stride(-1) == 1 for each in tensors), "Input tensor must have contiguous last dimension")
    require(all(each.shape[-1] <= _LARGEST_HEAD for each in tensors), "ROCm only supports head dimension at most 512")


def _check_flash(dropout: float, q: Tensor, k: Tensor, v: Tensor) -> None:
    """Checks FlashAttention's inputs. The heads are dimension 1, of a batch and of packed tokens alike."""
    _check(dropout, q, k, v)
    require(q.dtype in (torch.float16, torch.bfloat16), "FlashAttention only support fp16 and bf16 data type")
    require(q.shape[-1] % 8 == 0, "head_size must be a multiple of 8")
    require(k.shape == v.shape and q.shape[-1] == k.shape[-1], "query, key and value must have one head size")
    require(q.shape[1] % k.shape[1] == 0, "Number of heads in key/value must divide number of heads in query")


def _seeds(like: Tensor) -> tuple[Tensor, Tensor]:
    return like.new_empty((), dtype=torch.long), like.new_empty((), dtype=torch.long)


@kernel("_scaled_dot_product_flash_attention")
def _flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float = 0.0,
    causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    """Computes FlashAttention. The output has the queries' strides."""
    _check_flash(dropout, q, k, v)
    require(not causal or q.shape[2] == k.shape[2], "A causal kernel needs as many queries as keys")
    out, lse = torch.empty_like(q), q.new_empty(q.shape[:3], dtype=torch.float32)
    call = _Attention(q, k, v, causal, scale)
    native.add_launch("attention flash", 0, call.flops())
    call.forward(out, lse)
    return out, lse, None, None, q.shape[2], k.shape[2], *_seeds(q), q.new_empty(0)


@kernel("_scaled_dot_product_flash_attention_backward")
def _flash_backward(
    grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *rest: Any, scale: float | None = None
) -> tuple[Tensor, ...]:
    *_, dropout, causal, _seed, _offset = rest
    _check_flash(dropout, q, k, v)
    gradients, call = tuple(map(torch.empty_like, (q, k, v))), _Attention(q, k, v, causal, scale)
    native.add_launch("attention flash backward", 0, call.flops(backward=True))
    call.backward(grad_out, out, lse, gradients)
    return gradients


def _token_major(like: Tensor, size: int) -> Tensor:
    batch, heads, tokens, _ = like.shape
    return like.new_empty(batch, tokens, heads, size).transpose(1, 2)


@kernel("_scaled_dot_product_efficient_attention")
def _efficient(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    with_lse: bool,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    """Computes efficient attention, token-major.

    Unlike on NVIDIA's GPUs, the log-sum-exp is not padded to 32 queries.
    """
    _check(dropout, q, k, v)
    require(q.shape[1] == k.shape[1] == v.shape[1], "query, key and value must have the same number of heads")
    require(bias is None or bias.dtype == q.dtype, "invalid dtype for bias - should match query's dtype")
    out, lse = _token_major(q, v.shape[-1]), q.new_empty(*q.shape[:2], q.shape[2] * with_lse, dtype=torch.float32)
    call = _Attention(q, k, v, causal, scale, bias)
    native.add_launch("attention efficient", 0, call.flops())
    call.forward(out, lse)
    return out, lse, *_seeds(q)


@kernel("_scaled_dot_product_efficient_attention_backward")
def _efficient_backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    out: Tensor,
    lse: Tensor,
    seed: Tensor,
    offset: Tensor,
    dropout: float,
    wanted: list[bool],
    causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor | None, ...]:
    if bias is not None and wanted[3]:
        raise NotImplementedError("The software GPU's attention gives its bias no gradient.")
    gradients = [_token_major(each, each.shape[-1]) for each in (q, k, v)]
    call = _Attention(q, k, v, causal, scale, bias)
    native.add_launch("attention efficient backward", 0, call.flops(backward=True))
    call.backward(grad_out, out, lse, gradients)
    return *gradients, None


def _documents(q: Tensor, offsets: Tensor | None, key_offsets: Tensor | None, longest: int) -> list[slice]:
    if offsets is None or key_offsets is None or not torch.equal(on_host(offsets), on_host(key_offsets)):
        raise NotImplementedError("The software GPU's varlen attention needs the same offsets for queries and keys.")
    require(offsets.dtype == key_offsets.dtype == torch.int32, "cu_seqlens must have dtype int32")
    require(offsets.is_contiguous() and key_offsets.is_contiguous(), "cu_seqlens must be contiguous")
    bounds = on_host(offsets).tolist()
    require(bounds[-1] <= len(q), "illegal memory access: a document ends past the last token")
    # The kernel's grid covers only `longest` tokens of each, and leaves any others unwritten.
    return [slice(start, min(end, start + longest)) for start, end in itertools.pairwise(bounds) if end > start]


def _within(document: slice, *tensors: Tensor) -> list[Tensor]:
    return [each[document].transpose(0, 1)[None] for each in tensors]


def _window(causal: bool, options: dict[str, Any]) -> int | None:
    """Returns the most keys that a query sees, and refuses every other option."""
    given = {name: value for name, value in options.items() if value is not None and value != -1}
    left = given.pop("window_size_left") if causal and "window_size_left" in given else None
    if unknown := [name for name, value in given.items() if (name, value) != ("window_size_right", 0)]:
        raise NotImplementedError(f"The software GPU's varlen attention has no {' or '.join(unknown)}.")
    return None if left is None else left + 1


@kernel("_flash_attention_forward")
def _varlen(q: Tensor, k: Tensor, v: Tensor, *rest: Any, scale: float | None = None, **options: Any) -> tuple[Any, ...]:
    """Tensors are `[tokens, heads, size]`, and the log-sum-exp is `[heads, tokens]`."""
    offsets, key_offsets, longest, _, dropout, causal, _ = rest
    _check_flash(dropout, q, k, v)
    window = _window(causal, options)
    out, lse, flops = torch.empty_like(q), q.new_empty(q.shape[1], len(q), dtype=torch.float32), 0.0
    for document in _documents(q, offsets, key_offsets, longest):
        own_q, own_k, own_v, own_out = _within(document, q, k, v, out)
        call = _Attention(own_q, own_k, own_v, causal, scale, window=window)
        call.forward(own_out, lse[None, :, document])
        flops += call.flops()
    native.add_launch("attention varlen", 0, flops)
    return out, lse, *_seeds(q), q.new_empty(0)


@kernel("_flash_attention_backward")
def _varlen_backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    *rest: Any,
    scale: float | None = None,
    **options: Any,
) -> tuple[Tensor, ...]:
    offsets, key_offsets, longest, _, dropout, causal, _seed, _offset = rest
    _check_flash(dropout, q, k, v)
    window = _window(causal, options)
    require(lse.shape == (q.shape[1], len(q)), f"The log-sum-exp must be [heads, tokens], and is {tuple(lse.shape)}")
    gradients, flops = tuple(map(torch.empty_like, (q, k, v))), 0.0
    for document in _documents(q, offsets, key_offsets, longest):
        own_grad_out, own_q, own_k, own_v, own_out = _within(document, grad_out, q, k, v, out)
        call = _Attention(own_q, own_k, own_v, causal, scale, window=window)
        call.backward(own_grad_out, own_out, lse[None, :, document], _within(document, *gradients))
        flops += call.flops(backward=True)
    native.add_launch("attention varlen backward", 0, flops)
    return gradients
