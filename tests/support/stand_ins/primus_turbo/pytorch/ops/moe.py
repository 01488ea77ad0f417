"""Turbo's kernels that sort received tokens by expert, and its SwiGLU. Like them, these write only the rows in use."""

import torch
from stand_in_launch import launch, on_host
from torch.nn.functional import silu

# fmt: off


def moe_permute(
    tokens, expert_map, *, num_local_experts, num_topk=0, pad_multiple=0, num_permuted_tokens=-1, scaling_factor=None,
    probs=None, probs_layout="topk", scales_per_token=0, use_fp8=False,
):
    assert (tokens.dtype, probs.dtype, expert_map.shape) == (torch.bfloat16, torch.float32, (len(tokens), num_topk))
    assert (pad_multiple, probs_layout, num_local_experts < 512) == (0, "topk", True)
    choices = on_host(expert_map)
    has_token = (choices >= 0).any(1)
    assert has_token[: int(has_token.sum())].all(), "the kernel stops at the first row without a token"
    counts = choices[choices >= 0].bincount(minlength=num_local_experts)
    order = choices.flatten().argsort(stable=True)[choices.numel() - int(counts.sum()) :]
    assert len(order) <= num_permuted_tokens, "the kernel would drop rows, or the host would wait for their number"
    row_id_map = expert_map.new_empty(len(tokens), 2 * num_local_experts + 1, dtype=torch.int32)
    row_id_map.order = order, num_topk, int(has_token.sum())
    (on_device,) = launch("turbo permute", lambda: [counts], [], [expert_map.new_empty(num_local_experts)])
    rows, weights = _Permute.apply(tokens, probs, row_id_map, num_permuted_tokens)
    return rows, row_id_map, on_device, None, on_device.new_empty(1, dtype=torch.int32), None, weights


def moe_unpermute(
    permuted_tokens, row_id_map, num_dispatched_tokens_tensor, *, restore_shape, num_local_experts, permuted_probs=None,
    probs_topk_stride=0, pad_multiple=0,
):
    assert (permuted_tokens.dtype, permuted_tokens.is_contiguous()) == (torch.bfloat16, True)
    assert (restore_shape[0], 2 * num_local_experts + 1) == row_id_map.shape
    return _Unpermute.apply(permuted_tokens, row_id_map), None


def _to_rows(values, order, length):
    """Copies each token to its experts' rows. `values` has one row for each token, or one number for each choice."""
    places, top_k, tokens = order
    sources, out = places // top_k if values.ndim == 2 else places, values.new_empty(length, *values.shape[1:])
    moved = (len(places) + tokens) * values[0].nbytes
    return launch("turbo permute", lambda values: [values[sources]], [values], [out], moved=moved)[0]


def _to_tokens(values, order, length):
    places, top_k, tokens = order
    targets, used = (places // top_k, tokens) if values.ndim == 2 else (places, tokens * top_k)

    def compute(values):
        return [torch.zeros(used, *values.shape[1:]).index_add_(0, targets, values[: len(places)].float())]

    out, moved = values.new_empty(length, *values.shape[1:]), (len(places) + tokens) * values[0].nbytes
    return launch("turbo unpermute", compute, [values], [out], moved=moved)[0]


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tokens, probs, row_id_map, length):
        ctx.order, ctx.shape = row_id_map.order, probs.shape
        ctx.save_for_backward(row_id_map)
        return _to_rows(tokens, ctx.order, length), _to_rows(probs.flatten(), ctx.order, length)

    @staticmethod
    def backward(ctx, grad_rows, grad_probs):
        grad_probs = _to_tokens(grad_probs, ctx.order, ctx.shape.numel()).view(ctx.shape)
        return _to_tokens(grad_rows, ctx.order, len(ctx.saved_tensors[0])), grad_probs, None, None


class _Unpermute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, row_id_map):
        ctx.order, ctx.length = row_id_map.order, len(rows)
        ctx.save_for_backward(row_id_map)
        return _to_tokens(rows, ctx.order, len(row_id_map))

    @staticmethod
    def backward(ctx, grad):
        assert len(ctx.saved_tensors[0]) == len(grad)
        return _to_rows(grad.contiguous(), ctx.order, ctx.length), None


def swiglu_with_probs(x, probs, row_mask):
    assert (x.is_contiguous(), probs.dtype, probs.shape) == (True, torch.float32, (len(x),))
    assert (row_mask.dtype, row_mask.shape) == (torch.int64, (len(x),))
    return _Swiglu.apply(x, probs, row_mask)


class _Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, probs, row_mask):
        ctx.save_for_backward(x, probs, row_mask)
        ctx.used = used = int(on_host(row_mask).count_nonzero())

        def compute(x, probs):
            gate, up = x[:used].float().chunk(2, 1)
            return [silu(gate) * up * probs[:used, None]]

        out = x.new_empty(len(x), x.shape[1] // 2)
        return launch("turbo swiglu", compute, [x, probs], [out], moved=3 * used * out[0].nbytes)[0]

    @staticmethod
    def backward(ctx, grad):
        (x, probs, _), used = ctx.saved_tensors, ctx.used

        def compute(x, probs, grad):
            (gate, up), grad = x[:used].float().chunk(2, 1), grad[:used].float()
            weighted, slope = grad * probs[:used, None], gate.sigmoid() * (1 + gate * (1 - gate.sigmoid()))
            return torch.cat([weighted * up * slope, weighted * silu(gate)], 1), (grad * silu(gate) * up).sum(1)

        outputs = [torch.empty_like(x), torch.empty_like(probs)]
        return *launch("turbo swiglu", compute, [x, probs, grad], outputs, moved=5 * used * grad[0].nbytes), None
