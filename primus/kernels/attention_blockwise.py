"""Causal attention in plain PyTorch, for a block of queries at a time and only the keys that the block sees.

It takes any type, head size, window and cap on any device. Tensors are `[batch, tokens, heads, size]`, and the
log-sum-exp is `[heads, batch * tokens]`. The backward pass computes each block's scores again.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from primus.kernels.attention_band import Bounds

_aten = torch.ops.aten
_FEWEST_QUERIES = 64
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
        (rows, heads, tokens, _), lengths, kind = q.shape, self._lengths, q.device.type
        reach, places = self.window or max(lengths), torch.arange(tokens, device=q.device)
        on_host = np.maximum(np.repeat(np.cumsum(lengths) - lengths, lengths), np.arange(tokens) - reach + 1)
        first = places - self.bounds.places()[1][:tokens].clamp(max=reach - 1)
        # A block computes about `size + reach` scores for each query, of which at most `reach` are needed.
        size = reach // 2 if is_fused else _MOST_SCORES[kind] // (rows * heads * max(reach, _MOST_QUERIES[kind]))
        size = min(max(size // _FEWEST_QUERIES, 1) * _FEWEST_QUERIES, _MOST_QUERIES[kind])
        for start in range(0, tokens, size):
            own, seen = slice(start, start + size), slice(int(on_host[start]), start + size)
            is_hidden = (places[seen] < first[own, None]) | (places[seen] > places[own, None])
            yield own, seen, q.new_zeros(is_hidden.shape).masked_fill_(is_hidden, -torch.inf)

    def _can_fuse(self, k: Tensor, v: Tensor) -> bool:
        """Returns whether the CPU's flash attention can compute a block, which it does faster."""
        return k.is_cpu and not self.cap and k.shape == v.shape

    def _fused(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
        return _aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=mask, scale=self.scale)

    def _fused_backward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        backward = _aten._scaled_dot_product_flash_attention_for_cpu_backward
        return backward(*tensors[:-1], 0.0, False, attn_mask=tensors[-1], scale=self.scale)

    def _scores(self, q: Tensor, k: Tensor) -> Tensor:
        """Returns the capped scores, from queries that are `_grouped`."""
        scores = q * (self.scale / (self.cap or 1)) @ k.mT
        return scores.tanh_().mul_(self.cap) if self.cap else scores

    def _plain(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
        scores = self._scores(_grouped(q, k), k.float()).view(*q.shape[:3], -1).add_(mask)
        weights = scores.softmax(-1)
        lse = scores.amax(-1) - weights.amax(-1).log()  # cheaper than logsumexp, which repeats every exponential
        return (_grouped(weights, k) @ v.float()).view(*q.shape[:3], -1), lse

    def _plain_backward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        grad_out, q, k, v, out, lse, mask = tensors
        (grad_out, queries, out, lse), k = (_grouped(each, k) for each in (grad_out, q, out, lse[..., None])), k.float()
        scores = self._scores(queries, k)
        weights = (scores.view(*q.shape[:3], -1) + mask).view_as(scores).sub_(lse).exp_()
        grad_scores = (grad_out @ v.float().mT).sub_((grad_out * out).sum(-1, keepdim=True)).mul_(weights)
        if self.cap:
            grad_scores = _aten.tanh_backward(grad_scores, scores.div_(self.cap))
        grad_q, grad_k = (each.mul_(self.scale) for each in (grad_scores @ k, grad_scores.mT @ queries))
        return grad_q.view(q.shape), grad_k, weights.mT @ grad_out


def _grouped(heads: Tensor, k: Tensor) -> Tensor:
    """Returns the heads in float32, with those that share a key head joined, so that no key need be repeated."""
    return heads.float().reshape(*k.shape[:2], -1, heads.shape[-1])
