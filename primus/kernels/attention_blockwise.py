"""Causal attention in plain PyTorch, for a block of queries at a time and only the keys that the block sees.

It takes any type, head size, window and cap on any device. Tensors are `[batch, tokens, heads, size]`, and the
log-sum-exp is `[heads, batch * tokens]`. The backward pass computes each block's scores again.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from primus.kernels.attention_band import Bounds, without_waiting

_aten = torch.ops.aten
_LOG2_E = 1 / math.log(2)
_FEWEST_QUERIES = {"cpu": 64, "cuda": 256}
_MOST_QUERIES = {"cpu": 256, "cuda": 1024}
_MOST_SCORES = {"cpu": 1 << 21, "cuda": 1 << 27}
"""The scores that a block aims for: within a CPU's cache, and enough to keep a GPU busy between launches."""


@dataclass(frozen=True)
class Blockwise:
    bounds: Bounds
    window: int
    scale: float
    cap: float

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out = q.new_empty(*q.shape[:3], v.shape[-1])
        lse = q.new_empty(q.shape[2], q.shape[0] * q.shape[1], dtype=torch.float32)
        (q, k, v, outs), lses = map(self._rows, (q, k, v, out)), self._lse_rows(lse)
        compute = self._fused if self._can_fuse(k, v) else self._plain
        for own, seen, mask in self._blocks(q, self._can_fuse(k, v)):
            outs[:, :, own], lses[:, :, own] = compute(q[:, :, own], k[:, :, seen], v[:, :, seen], mask)
        return out, lse

    def backward(self, grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> list[Tensor]:
        gradients = [q.new_empty(q.shape), *(each.new_zeros(each.shape, dtype=torch.float32) for each in (k, v))]
        grad_out, q, k, v, out, grad_q, grad_k, grad_v = map(self._rows, (grad_out, q, k, v, out, *gradients))
        compute, lse = self._fused_backward if self._can_fuse(k, v) else self._plain_backward, self._lse_rows(lse)
        for own, seen, mask in self._blocks(q, self._can_fuse(k, v)):
            qkv = q[:, :, own], k[:, :, seen], v[:, :, seen]
            grad_q[:, :, own], of_k, of_v = compute(grad_out[:, :, own], *qkv, out[:, :, own], lse[:, :, own], mask)
            grad_k[:, :, seen].add_(of_k)
            grad_v[:, :, seen].add_(of_v)
        return [each.to(q.dtype) for each in gradients]

    @functools.cached_property
    def _lengths(self) -> tuple[int, ...]:
        """Returns the lengths of a row's documents. Documents of one length are a row each, and others share a row."""
        lengths = self.bounds.lengths
        return lengths[:1] if len(set(lengths)) == 1 else lengths

    def _rows(self, heads: Tensor) -> Tensor:
        """Reshapes `[batch, tokens, heads, size]` to `[rows, heads, tokens of a row, size]`."""
        heads = heads if heads.stride(-1) == 1 else heads.contiguous()
        return heads.reshape(-1, sum(self._lengths), *heads.shape[2:]).transpose(1, 2)

    def _lse_rows(self, lse: Tensor) -> Tensor:
        return lse.unflatten(1, (-1, sum(self._lengths))).transpose(0, 1)

    def _blocks(self, q: Tensor, is_fused: bool) -> Iterator[tuple[slice, slice, Tensor]]:
        """Yields each block's queries, the keys that any of them sees, and the mask to add to those scores."""
        (rows, heads, tokens, _), kind, reach = q.shape, q.device.type, self.window or max(self._lengths)
        on_host, first, places = _first_keys(self._lengths, reach, q.device)
        # A block computes about `size + reach` scores for each query, of which at most `reach` are needed.
        size = min(
            reach // 4, _MOST_QUERIES[kind], tokens if is_fused else _MOST_SCORES[kind] // (rows * heads * reach)
        )
        size = max(size // _FEWEST_QUERIES[kind], 1) * _FEWEST_QUERIES[kind]
        for start in range(0, tokens, size):
            own, seen = slice(start, start + size), slice(int(on_host[start]), start + size)
            is_hidden = (places[seen] < first[own, None]) | (places[seen] > places[own, None])
            yield own, seen, torch.where(is_hidden, -torch.inf, 0.0).to(q.dtype)

    def _can_fuse(self, k: Tensor, v: Tensor) -> bool:
        """Returns whether the CPU's flash attention can compute a block, which it does faster."""
        return k.is_cpu and not self.cap and k.shape == v.shape

    def _fused(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
        return _aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=mask, scale=self.scale)

    def _fused_backward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        backward = _aten._scaled_dot_product_flash_attention_for_cpu_backward
        return backward(*tensors[:-1], 0.0, False, attn_mask=tensors[-1], scale=self.scale)

    def _scores(self, q: Tensor, k: Tensor, mask: Tensor, unit: float) -> tuple[Tensor, Tensor]:
        """Returns the masked scores times `unit`, and the tanh that has capped them. The queries are `_grouped`."""
        raw = q * (self.scale / (self.cap or 1)) @ k.mT
        raw = raw.tanh_() if self.cap else raw
        return torch.add(mask, raw.view(-1, *mask.shape), alpha=(self.cap or 1) * unit).view_as(raw), raw

    def _plain(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
        scores = self._scores(_grouped(q, k), k.float(), mask, 1)[0]
        weights = scores.softmax(-1)
        lse = scores.amax(-1) - weights.amax(-1).log()  # cheaper than logsumexp, which repeats every exponential
        return (weights @ v.float()).view(*q.shape[:3], -1), lse.view(q.shape[:3])

    def _plain_backward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        grad_out, q, k, v, out, lse, mask = tensors
        (grad_out, queries, out, lse), k = (_grouped(each, k) for each in (grad_out, q, out, lse[..., None])), k.float()
        scores, tanh = self._scores(queries, k, mask, _LOG2_E)
        weights = scores.sub_(lse, alpha=_LOG2_E).exp2_()  # on a CPU, exp is five times as slow at minus infinity
        grad_scores = (grad_out @ v.float().mT).sub_((grad_out * out).sum(-1, keepdim=True)).mul_(weights)
        grad_scores = _aten.tanh_backward(grad_scores, tanh) if self.cap else grad_scores
        grad_q, grad_k = (each.mul_(self.scale) for each in (grad_scores @ k, grad_scores.mT @ queries))
        return grad_q.view(q.shape), grad_k, weights.mT @ grad_out


@functools.lru_cache(maxsize=8)
def _first_keys(lengths: tuple[int, ...], reach: int, device: torch.device) -> tuple[NDArray[np.int64], Tensor, Tensor]:
    """Returns the first key that each query of a row sees, on the host and on the device, and each query's index."""
    places = np.arange(sum(lengths))
    on_host = np.maximum(np.repeat(np.cumsum(lengths) - lengths, lengths), places - reach + 1)
    return on_host, without_waiting(on_host, device), torch.arange(len(places), device=device)


def _grouped(heads: Tensor, k: Tensor) -> Tensor:
    """Returns the heads in float32, with those that share a key head joined, so that no key need be repeated."""
    return heads.float().reshape(*k.shape[:2], -1, heads.shape[-1])
