"""Windows and packed documents on the kernels of FlashAttention, AITER and Primus-Turbo.

As in `external_attention`, only their public functions are called, and the backward pass hands tensors to the
autograd graph of an earlier call. Tensors are `[batch, tokens, heads, size]`, and the log-sum-exp is
`[heads, batch * tokens]`.
"""

import importlib
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from primus.kernels.attention_band import Bounds
from primus.kernels.external_attention import MODULES, Graph, kind_of_call, token_major, warn_of_running_twice

_WITH_LSE: dict[str, dict[str, Any]] = {
    "flash": {"return_attn_probs": True},  # without dropout, it returns no probabilities
    "aiter": {"return_lse": True, "deterministic": False},
    "turbo": {"return_lse": True},
}
_graphs = weakref.WeakKeyDictionary[Bounds, dict[Hashable, tuple[Graph, Tensor] | None]]()
"""For each batch and kind of call, the latest graph, and a tensor without values in its log-sum-exp's layout."""


@dataclass(frozen=True)
class Library:
    name: str
    bounds: Bounds
    window: int
    scale: float
    cap: float
    is_packed: bool

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        qkv = self._inputs(q, k, v)
        if any(each.is_inference() for each in qkv):
            out, lse = self._attend(*qkv)
            out = out.contiguous()
        else:
            graph, out, lse = self._record(qkv)
            out = out.contiguous()
            is_whole = graph.release([*qkv, out, lse, self.bounds.offsets])
            kept = (graph, torch.empty_like(lse, device="meta")) if is_whole else None
            _graphs.setdefault(self.bounds, {})[self._kind(qkv)] = kept
        return out.view(*q.shape[:3], -1), _heads_first(lse).contiguous().view(q.shape[2], q.shape[0] * q.shape[1])

    def backward(self, grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> list[Tensor]:
        qkv = self._inputs(q, k, v)
        if kept := _graphs.get(self.bounds, {}).get(self._kind(qkv)):
            graph, own_lse = kept[0], torch.empty_like(kept[1], device=lse.device)
            graph.restore([*qkv, out, own_lse, self.bounds.offsets])
        else:
            warn_of_running_twice(self.name)
            graph, own_out, own_lse = self._record(qkv)
            own_out.copy_(out.view_as(own_out))  # they differ if there are sinks
        _heads_first(own_lse).copy_(lse.view_as(_heads_first(own_lse)))
        found = graph.backward(grad_out.contiguous().view(*qkv[0].shape[:-1], -1))
        return [gradient.contiguous().view(each.shape) for gradient, each in zip(found, (q, k, v), strict=True)]

    def _inputs(self, *qkv: Tensor) -> list[Tensor]:
        """Returns unpacked samples or equal chunks as a batch, which has faster kernels, and others end to end."""
        lengths = self.bounds.lengths
        if not self.is_packed and len(set(lengths)) == 1:
            return [token_major(each.reshape(-1, lengths[0], *each.shape[2:])) for each in qkv]
        return [token_major(each).flatten(0, 1) for each in qkv]

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        library = importlib.import_module(MODULES[self.name])
        options = {"causal": True, "softmax_scale": self.scale, **_WITH_LSE[self.name]}
        if self.window:  # the keys to the left and right, and for AITER the first keys that stay in view
            options["window_size"] = (self.window - 1, 0, 0) if self.name == "aiter" else (self.window - 1, 0)
        if self.cap:
            options["softcap"] = self.cap
        if q.ndim == 4:
            return library.flash_attn_func(q, k, v, **options)[:2]
        offsets, longest = self.bounds.offsets, max(self.bounds.lengths)
        return library.flash_attn_varlen_func(q, k, v, offsets, offsets, longest, longest, **options)[:2]

    def _record(self, qkv: Sequence[Tensor]) -> tuple[Graph, Tensor, Tensor]:
        """Calls the library, and returns that call's graph, output and log-sum-exp."""
        graph, lse = Graph(), list[Tensor]()

        def attend(*leaves: Tensor) -> Tensor:
            out, own = self._attend(*leaves)
            lse.append(own.detach())
            return out

        return graph, graph.record(attend, qkv), lse.pop()

    def _kind(self, qkv: Sequence[Tensor]) -> Hashable:
        return kind_of_call(qkv, self.name, self.window, self.scale, self.cap)


def _heads_first(lse: Tensor) -> Tensor:
    """Returns a view of a library's `[heads, tokens]` or `[documents, heads, tokens]` that has the heads first."""
    return lse.transpose(0, 1) if lse.ndim == 3 else lse
