"""The attention behind the stand-ins: an autograd function that, like theirs, needs its output and log-sum-exp."""

import torch

calls = []
keeps = None
"""How a version may differ: "permuted views", "a copy" or "an attribute"."""


def _scores(q, k, causal, scale):
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), _shared(k, q)) * scale
    return scores.masked_fill(torch.ones_like(scores).triu(1) > 0, -torch.inf) if causal else scores


def _shared(heads, q):
    return heads.float().repeat_interleave(q.shape[2] // heads.shape[2], 2)


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, causal, scale, return_lse):
        assert all(each.stride(-1) == 1 for each in (q, k, v))
        if max(q.shape[-1], v.shape[-1]) > 256:
            raise RuntimeError("CK only supports head dimension at most 256")
        calls.append("forward")
        ctx.causal, ctx.scale, ctx.keeps = causal, scale or q.shape[-1] ** -0.5, keeps
        scores = _scores(q, k, causal, ctx.scale)
        lse = scores.logsumexp(-1).contiguous()
        out = torch.empty(*q.shape[:3], v.shape[-1], dtype=q.dtype, device=q.device)
        out.copy_(torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), _shared(v, q)))
        saved = [each.transpose(0, 1) if keeps == "permuted views" else each for each in (q, k, v, out)]
        ctx.lse = lse if keeps == "an attribute" else None
        ctx.save_for_backward(saved[0].clone() if keeps == "a copy" else saved[0], *saved[1:], lse, torch.arange(2))
        return (out[..., :], lse) if return_lse else out[..., :]

    @staticmethod
    def backward(ctx, grad_out, *_):
        calls.append("backward")
        *saved, lse, _ = ctx.saved_tensors
        q, k, v, out = (each.transpose(0, 1) if ctx.keeps == "permuted views" else each for each in saved)
        weights = (_scores(q, k, ctx.causal, ctx.scale) - (lse if ctx.lse is None else ctx.lse)[..., None]).exp()
        grad_out = grad_out.float()
        delta = (grad_out * out).sum(-1).transpose(1, 2)[..., None]
        grad_scores = weights * (torch.einsum("bqhd,bkhd->bhqk", grad_out, _shared(v, q)) - delta) * ctx.scale
        grad_q = torch.einsum("bhqk,bkhd->bqhd", grad_scores, _shared(k, q))
        grad_k, grad_v = (
            torch.einsum("bhqk,bqhd->bkhd", *pair).unflatten(2, (k.shape[2], -1)).sum(3)
            for pair in ((grad_scores, q.float()), (weights, grad_out))
        )
        return grad_q.type_as(q), grad_k.type_as(k), grad_v.type_as(v), None, None, None
