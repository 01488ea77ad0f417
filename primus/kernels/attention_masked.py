"""Attention with sinks or capped scores under a mask that is a tensor, as it is when a model generates from a cache."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_MOST_SCORES = 1 << 26


def masked_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None, sinks: Tensor | None, cap: float
) -> Tensor:
    """Attends with tensors of `[batch, heads, tokens, size]`, and holds the scores of only some queries at a time.

    `mask` is True where a query sees a key, or else is added to the scores. It broadcasts to the scores' shape, and
    `sinks` to that of one key's scores.
    """
    scale, shape = scale or q.shape[-1] ** -0.5, q.shape[:3]
    by_query = [q, *(each if each is None else each.expand(*shape, each.shape[-1]) for each in (mask, sinks))]
    size = max(_MOST_SCORES // (shape[0] * shape[1] * k.shape[2]), 1)

    def attend(q: Tensor, mask: Tensor | None, sinks: Tensor | None) -> Tensor:
        scores = (q.reshape(*k.shape[:2], -1, q.shape[-1]) @ k.mT).float().view(*q.shape[:3], -1) * scale
        scores = torch.tanh(scores / cap) * cap if cap else scores
        if mask is not None:  # a padding token may see no key, and minus infinity would make its output NaN
            scores = scores.where(mask, torch.finfo(scores.dtype).min) if mask.dtype == torch.bool else scores + mask
        weights = scores.softmax(-1) if sinks is None else torch.cat([scores, sinks.float()], -1).softmax(-1)[..., :-1]
        return (weights.to(v.dtype).reshape(*k.shape[:2], -1, k.shape[2]) @ v).view(*q.shape[:3], -1)

    if size >= shape[2]:
        return attend(q, *by_query[1:])
    blocks = (
        [each if each is None else each[:, :, at : at + size] for each in by_query] for at in range(0, shape[2], size)
    )
    return torch.cat([checkpoint(attend, *block, use_reentrant=False, preserve_rng_state=False) for block in blocks], 2)
