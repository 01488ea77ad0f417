"""A block in FP8 whose norms, rotary embedding and SwiGLU each end in the cast that the next GEMM needs.

The backward passes are written out, since autograd would store each gradient in BF16 before its cast. They keep the
residual stream, attention's inputs and output, and the output of gate and up, and cast what they need again.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from primus.kernels.fused import HeadNorms, Heads, Positions
from primus.training.fp8.linear import Backward, Forward, Recipe, Saved, has_recipe, operands


def has_head_norms(block: Any) -> bool:
    return getattr(block.attention, "q_norm", None) is not None


def fuses_attention(block: Any) -> bool:
    """Returns whether the block's attention can run here. Latent attention cannot, nor can separate projections."""
    return all(has_recipe(getattr(block.attention, name, None)) for name in ("wqkv", "wo"))


def fuses_feed_forward(block: Any) -> bool:
    """Returns whether the block has a dense feed-forward network that can run here."""
    return not block.moe_enabled and all(has_recipe(getattr(block.feed_forward, name, None)) for name in ("w13", "w2"))


def attend(block: Any, x: Tensor, rope: Tensor, masks: Any, positions: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns the residual stream `x`, and attention's output before its projection.

    Later code must add to the stream that is returned, so that the norm's backward pass can add the two gradients.
    """
    attention, norm = block.attention, block.attention_norm
    groups = attention.wqkv.out_features // sum(attention.widths)
    queries, keys = (width * groups // attention.head_dim for width in attention.widths[:2])
    head_norms: tuple[Any, ...] = None, None, 0.0
    if has_head_norms(block):
        head_norms = attention.q_norm.weight, attention.k_norm.weight, attention.q_norm.eps
    constants = attention.wqkv.recipe, Heads(queries, keys, attention.head_dim, groups), norm.eps
    x, *qkv = _ToHeads.apply(*constants, rope, positions, x, norm.weight, *operands(attention.wqkv), *head_norms)
    options = {"scale": getattr(attention, "scaling", None), "enable_gqa": attention.enable_gqa}
    if attention.attn_type == "flex":
        options["block_mask"] = masks
    output = attention.inner_attention(*(each.transpose(1, 2) for each in qkv), **options)
    return x, output.transpose(1, 2).contiguous().flatten(2)


def transform(block: Any, x: Tensor, attended: Tensor | None = None) -> Tensor:
    """Returns the block's output. Given attention's output, it first projects that and adds it to `x`."""
    network, norm = block.feed_forward, block.ffn_norm
    constants = network.w2.recipe, network.w13.out_features // sum(network.widths), norm.eps
    wo = (None, None) if attended is None else operands(block.attention.wo)
    return _FeedForward.apply(*constants, x, attended, *wo, norm.weight, *operands(network.w13), *operands(network.w2))


@torch.compiler.allow_in_graph
class _ToHeads(torch.autograd.Function):
    """The norm, the joint projection of queries, keys and values, and the rotary embedding."""

    @staticmethod
    def forward(
        ctx: Any,
        recipe: Recipe,
        heads: Heads,
        eps: float,
        rope: Tensor,
        positions: Tensor | None,
        x: Tensor,
        norm_weight: Tensor,
        wqkv: Tensor,
        wqkv_scales: Tensor | None,
        query_norm: Tensor | None,
        key_norm: Tensor | None,
        head_eps: float,
    ) -> tuple[Tensor, ...]:
        operators, norms = recipe.operators, _head_norms(query_norm, key_norm, head_eps)
        qkv, _, rstd, saved = _norm_and_multiply(recipe, Forward(recipe, wqkv, wqkv_scales), x, norm_weight, eps)
        ctx.constants = recipe, heads, head_eps
        unrotated = qkv if norms else None
        ctx.save_for_backward(rope, positions, x, norm_weight, rstd, query_norm, key_norm, unrotated, *saved)
        return x, *operators.rotary(qkv, heads, Positions(rope, positions), norms)

    @staticmethod
    def backward(ctx: Any, residual_grad: Tensor, *head_grads: Any) -> Any:
        recipe, heads, head_eps = ctx.constants
        rope, positions, x, norm_weight, rstd, query_norm, key_norm, qkv, *saved = ctx.saved_tensors
        operators, wqkv, norms = recipe.operators, Backward(recipe, *saved), _head_norms(query_norm, key_norm, head_eps)

        qkv_grad, head_norm_grads = operators.rotary_backward(
            head_grads, heads, Positions(rope, positions), wqkv.gradient_cast, norms, qkv
        )
        of_wqkv = wqkv.own_gradients(qkv_grad, operators.normed(x, norm_weight, rstd, wqkv.input_cast).columns)
        x_grad, norm_grad, _ = operators.norm_backward(
            wqkv.input_gradient(qkv_grad, x), x, norm_weight, rstd, residual_grad=residual_grad
        )
        return *(None,) * 5, x_grad, norm_grad, *of_wqkv, *(head_norm_grads or (None, None)), None


def _head_norms(query: Tensor | None, key: Tensor | None, eps: float) -> HeadNorms | None:
    return None if query is None or key is None else HeadNorms(query, key, eps)


@torch.compiler.allow_in_graph
class _FeedForward(torch.autograd.Function):
    """The norm, the SwiGLU network and its residual sum. It may begin with attention's projection and residual sum."""

    @staticmethod
    def forward(
        ctx: Any,
        recipe: Recipe,
        groups: int,
        eps: float,
        x: Tensor,
        attended: Tensor | None,
        wo: Tensor,
        wo_scales: Tensor | None,
        norm_weight: Tensor,
        w13: Tensor,
        w13_scales: Tensor | None,
        w2: Tensor,
        w2_scales: Tensor | None,
    ) -> Tensor:
        operators, branch = recipe.operators, None
        of_wo: tuple[Tensor | None, ...] = ()
        if attended is not None:
            branch, of_wo = Forward(recipe, wo, wo_scales).multiply(lambda to: operators.cast(attended, to), x)

        gate_up, total, rstd, of_w13 = _norm_and_multiply(
            recipe, Forward(recipe, w13, w13_scales), x, norm_weight, eps, branch
        )
        output, of_w2 = Forward(recipe, w2, w2_scales).multiply(lambda to: operators.swiglu(gate_up, to, groups), x)

        ctx.constants = recipe, groups
        ctx.save_for_backward(total, attended, norm_weight, rstd, gate_up, *of_w2, *of_w13, *of_wo)
        return total + output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> Any:
        recipe, groups = ctx.constants
        total, attended, norm_weight, rstd, gate_up, *saved = ctx.saved_tensors
        size = len(Saved._fields)
        w2, w13, *others = (Backward(recipe, *saved[at : at + size]) for at in range(0, len(saved), size))
        operators, wo = recipe.operators, others[0] if others else None

        gradient = operators.cast(output_grad, w2.gradient_cast)
        gate_up_grad, product = operators.swiglu_backward(
            w2.input_gradient(gradient, total), gate_up, w13.gradient_cast, groups, w2.input_cast
        )
        of_w2 = w2.own_gradients(gradient, product)
        of_w13 = w13.own_gradients(gate_up_grad, operators.normed(total, norm_weight, rstd, w13.input_cast).columns)
        normed_grad = w13.input_gradient(gate_up_grad, total)
        del gradient, gate_up_grad, product
        total_grad, norm_grad, branch_grad = operators.norm_backward(
            normed_grad, total, norm_weight, rstd, wo.gradient_cast if wo else None, output_grad
        )
        of_attention: tuple[Tensor | None, ...] = None, None, None
        if wo:
            of_wo = wo.own_gradients(branch_grad, operators.cast(attended, wo.input_cast).columns)
            of_attention = wo.input_gradient(branch_grad, attended), *of_wo
        return *(None,) * 3, total_grad, *of_attention, norm_grad, *of_w13, *of_w2


def _norm_and_multiply(
    recipe: Recipe, layer: Forward, x: Tensor, weight: Tensor, eps: float, branch: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, Saved]:
    """Applies a layer to the norm of `x + branch`. Returns its output, that sum, its `rstd`, and what it saves."""
    norm = functools.partial(recipe.operators.norm, x, weight, eps, branch=branch)
    normed, total, rstd = norm(layer.input_cast(lambda to: norm(to)[0]))
    output, saved = layer.multiply_cast(normed, x)
    return output, total, rstd, saved
