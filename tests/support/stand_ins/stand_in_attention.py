"""The attention behind the stand-ins: an autograd function that, like theirs, needs its output and log-sum-exp."""

import itertools
from typing import NamedTuple

import torch
from stand_in_launch import launch, on_host

calls = []
keeps = None
"""How a version may differ: "permuted views", "a copy", "an attribute" or "tokens first" (its log-sum-exp)."""


class _Call(NamedTuple):
    """The arithmetic of one call, on tensors of `[batch, tokens, heads, size]`."""

    causal: bool
    scale: float
    left: int
    lengths: list[int]

    def flops(self, q, v, keys, values):
        reaches = [min(each, self.left + 1) if self.left >= 0 else each for each in self.lengths]
        pairs = sum(each * reach - reach**2 / 2 for each, reach in zip(self.lengths, reaches, strict=True))
        scores = len(q) * q.shape[2] * (pairs if self.causal else q.shape[1] * v.shape[1])
        return 2 * scores * (keys * q.shape[-1] + values * v.shape[-1])

    def scores(self, q, k):
        scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), _shared(k, q)) * self.scale
        if not self.causal:
            return scores
        sees = torch.block_diag(*(scores.new_ones(each, each) for each in self.lengths)).tril()
        return scores.masked_fill((sees.triu(-self.left) if self.left >= 0 else sees) == 0, -torch.inf)

    def forward(self, q, k, v):
        scores = self.scores(q, k)
        return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), _shared(v, q)), scores.logsumexp(-1)

    def backward(self, grad_out, q, k, v, out, lse):
        weights, grad_out = (self.scores(q, k) - lse[..., None]).exp(), grad_out.float()
        delta = (grad_out * out).sum(-1).transpose(1, 2)[..., None]
        grad_scores = weights * (torch.einsum("bqhd,bkhd->bhqk", grad_out, _shared(v, q)) - delta) * self.scale
        grad_k, grad_v = (
            torch.einsum("bhqk,bqhd->bkhd", *pair).unflatten(2, (k.shape[2], -1)).sum(3)
            for pair in ((grad_scores, q.float()), (weights, grad_out))
        )
        return torch.einsum("bhqk,bkhd->bqhd", grad_scores, _shared(k, q)), grad_k, grad_v


def _shared(heads, q):
    return heads.float().repeat_interleave(q.shape[2] // heads.shape[2], 2)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, call, offsets):
        assert all(each.stride(-1) == 1 for each in (q, k, v))
        if max(q.shape[-1], v.shape[-1]) > 256:
            raise RuntimeError("CK only supports head dimension at most 256")
        calls.append("forward")
        ctx.call, ctx.keeps = call, keeps
        out, lse = q.new_empty(*q.shape[:3], v.shape[-1]), q.new_empty(len(q), *q.shape[2:0:-1], dtype=torch.float32)
        launch("attention library", call.forward, [q, k, v], [out, lse], flops=call.flops(q, v, 1, 1))
        lse = lse.mT.contiguous().mT if keeps == "tokens first" else lse
        saved = [each.transpose(0, 1) if keeps == "permuted views" else each for each in (q, k, v, out)]
        ctx.lse = lse if keeps == "an attribute" else None
        saved[0] = saved[0].clone() if keeps == "a copy" else saved[0]
        ctx.save_for_backward(*saved, lse, torch.arange(2), offsets)
        return out[..., :], lse

    @staticmethod
    def backward(ctx, grad_out, _):
        calls.append("backward")
        *saved, lse, _, _ = ctx.saved_tensors
        q, k, v, out = (each.transpose(0, 1) if ctx.keeps == "permuted views" else each for each in saved)
        inputs = [grad_out, q, k, v, out, lse if ctx.lse is None else ctx.lse]
        gradients, flops = [each.new_empty(each.shape) for each in (q, k, v)], ctx.call.flops(q, v, 3, 2)
        return *launch("attention library backward", ctx.call.backward, inputs, gradients, flops=flops), None, None


def attend(q, k, v, scale, causal, window_size, offsets=None):
    """Returns the output and the log-sum-exp, which is `[batch, heads, tokens]`."""
    assert window_size[1] in (-1, 0) and not any(window_size[2:])
    lengths = [q.shape[1]] if offsets is None else [b - a for a, b in itertools.pairwise(on_host(offsets).tolist())]
    return _Attention.apply(q, k, v, _Call(causal, scale or q.shape[-1] ** -0.5, window_size[0], lengths), offsets)


def attend_packed(q, k, v, bounds, *options):
    """Takes tensors of `[tokens, heads, size]`, and returns a log-sum-exp of `[heads, tokens]`."""
    offsets, key_offsets, longest, longest_keys = bounds
    assert (offsets.dtype, offsets.device, q.ndim) == (torch.int32, q.device, 3) and key_offsets is offsets
    assert longest == longest_keys >= on_host(offsets).diff().max()
    return tuple(each.squeeze(0) for each in attend(q[None], k[None], v[None], *options, offsets))
