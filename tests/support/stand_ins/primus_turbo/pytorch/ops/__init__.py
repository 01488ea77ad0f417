import itertools

import torch
from stand_in_attention import attend, attend_packed
from stand_in_launch import launch, on_host

from ...triton.grouped_gemm.grouped_gemm_kernel import grouped_gemm_output_tail_kernel
from ..core.low_precision import ScalingGranularity, float8_e4m3, float8_e5m2
from .moe import moe_permute, moe_unpermute, swiglu_with_probs  # noqa: F401

calls = []
casts = []
swizzles = False
"""Whether a block's scale is read from another's place, as when scales laid out for NVIDIA's GPUs reach ROCm."""


def flash_attn_func(q, k, v, *, softmax_scale=None, causal=False, window_size=(-1, -1), return_lse=False):
    assert all(each.stride(0) >= each.stride(1) >= each.stride(2) for each in (q, k, v))
    found = attend(q, k, v, softmax_scale, causal, window_size)
    return found if return_lse else found[0]


def flash_attn_varlen_func(q, k, v, *bounds, softmax_scale=None, causal=False, window_size=(-1, -1), return_lse=False):
    found = attend_packed(q, k, v, bounds, softmax_scale, causal, window_size)
    return found if return_lse else found[0]


def quantize_fp8(x, out_dtype, granularity, *, block_size=None, axis=None, scaling_recipe=None):
    assert (x.dtype, x.is_contiguous()) == (torch.bfloat16, True)
    casts.append((tuple(x.shape), out_dtype))
    is_rowwise = granularity == ScalingGranularity.ROWWISE

    def compute(x):
        largest = x.abs().amax(axis, keepdim=True) if is_rowwise else x.abs().amax()
        scale_inv = largest.float().clamp(min=1e-12) / torch.finfo(out_dtype).max
        return x.float() / scale_inv, scale_inv

    scales = x.new_empty(
        [1 if each == axis else size for each, size in enumerate(x.shape)] * is_rowwise, dtype=torch.float32
    )
    return launch("turbo cast", compute, [x], [x.new_empty(x.shape, dtype=out_dtype), scales], moved=5 * x.numel())


def dequantize_fp8(x, out_dtype, granularity, *, block_size=None, axis=None, scale_inv, scaling_recipe=None):
    assert scale_inv.shape[axis] == 1
    return (x.float() * scale_inv).to(out_dtype)


def quantize_fp8_with_trans(x, out_dtype, granularity, *, block_size, scaling_recipe, scaling_recipe_for_trans):
    assert (x.dtype, granularity, block_size) == (torch.bfloat16, ScalingGranularity.MX_BLOCKWISE, 32)
    casts.append((tuple(x.shape), out_dtype))
    return *_mx(x, out_dtype, scaling_recipe), *_mx(x.T, out_dtype, scaling_recipe_for_trans)


def _mx(x, dtype, recipe):
    blocks = torch.nn.functional.pad(x.float(), (0, -x.shape[1] % 128)).contiguous().unflatten(1, (-1, 32))
    largest = blocks.abs().amax(2)
    if recipe.use_2d_block:
        largest = largest.unflatten(0, (-1, 32)).amax(1).repeat_interleave(32, 0)
    scales = (largest.clamp(min=1e-30) / 448).log2().ceil().exp2()
    return (blocks / scales[..., None]).flatten(1).to(dtype), scales.to(torch.float8_e8m0fnu)


def operand(values, scales, granularity, summed):
    """Dequantises FP8 values as a kernel would that sums over their dimension `summed`."""
    assert values.dtype in (float8_e4m3, float8_e5m2), f"this GPU cannot multiply {values.dtype}"
    assert values.is_contiguous()
    if granularity == ScalingGranularity.MX_BLOCKWISE.value:
        assert summed == -1
        scales = (scales.float().flip(0) if swizzles else scales.float()).repeat_interleave(32, 1)
    else:
        assert scales.ndim == 0 if granularity == ScalingGranularity.TENSORWISE.value else scales.shape[summed] == 1
    return values.float() * scales


def _rounded(tensor, config):
    assert tensor.dtype == torch.bfloat16
    width = {ScalingGranularity.TENSORWISE: tensor.numel(), ScalingGranularity.ROWWISE: tensor.shape[-1]}
    blocks = tensor.detach().float().reshape(-1, width.get(config.granularity, config.block_size))
    scales = (blocks.abs().amax(1, keepdim=True).clamp(min=1e-30) / 448).log2().ceil().exp2()
    values = (blocks / scales).to(torch.float8_e4m3fn).float() * (scales.flip(0) if swizzles else scales)
    return tensor.float() + (values.view_as(tensor) - tensor.detach())


def gemm_fp8(a, b, trans_a=False, trans_b=False, out_dtype=None, config=None):
    assert (a.ndim, b.ndim, trans_a, trans_b) == (2, 2, False, True)
    calls.append(("gemm_fp8", config.granularity.name))
    return (_rounded(a, config) @ _rounded(b, config).T).to(out_dtype)


def gemm_fp4(a, b, trans_a=False, trans_b=False, out_dtype=None, config=None):
    """Checks the call, and rounds nothing."""
    assert (a.is_contiguous(), len(a) % 16, trans_a, trans_b) == (True, 0, False, True)
    return (a.float() @ b.float().T).to(out_dtype)


def _sizes(rows, group_lens, group_offs):
    """Returns the groups' sizes, which a kernel reads on the device. They may leave rows over."""
    sizes = on_host(group_lens).tolist()
    assert (group_lens.dtype, sum(sizes) <= len(rows)) == (torch.int64, True)
    if group_offs is not None:
        assert (group_offs.dtype, on_host(group_offs).tolist()) == (torch.int64, [0, *itertools.accumulate(sizes)])
    return sizes


def _products(a, b, sizes):
    return torch.cat([rows @ each for rows, each in zip(a[: sum(sizes)].float().split(sizes), b.float(), strict=True)])


def _grouped_name(a):
    return "gemm fp8" if a.itemsize == 1 else "gemm bfloat16"


def by_expert_products(values, operands, group_lens, group_offs, trans_b, dtype, clears=True):
    """Multiplies the two matrices that `values` makes of the operands. It may clear any rows left over."""
    (a, b, *_), sizes = operands, _sizes(operands[0], group_lens, group_offs)

    def compute(*operands):
        a, b = values(*operands)
        return [_products(a, b.mT if trans_b else b, sizes)]

    out = a.new_empty(len(a), b.shape[1 if trans_b else 2], dtype=dtype)
    launch(_grouped_name(a), compute, operands, [out], flops=2 * sum(sizes) * b[0].numel(), moved=0)
    return grouped_gemm_output_tail_kernel(out, torch.tensor([sum(sizes)], device="cpu")) if clears else out


def by_expert_gradients(values, operands, group_lens, group_offs, dtype):
    (a, b, *_), sizes = operands, _sizes(operands[0], group_lens, group_offs)

    def compute(*operands):
        lefts, rights = (each[: sum(sizes)].float().split(sizes) for each in values(*operands))
        return [torch.stack([right.T @ left for left, right in zip(lefts, rights, strict=True)])]

    out = a.new_empty(len(sizes), b.shape[1], a.shape[1], dtype=dtype)
    return launch(_grouped_name(a), compute, operands, [out], flops=2 * sum(sizes) * out[0].numel(), moved=0)[0]


def grouped_gemm(a, b, group_lens, group_offs=None, trans_b=False):
    if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad):
        products = _products(a, b.mT if trans_b else b, _sizes(a, group_lens, group_offs))
        return torch.nn.functional.pad(products, (0, 0, 0, len(a) - len(products))).to(a.dtype)
    return by_expert_products(lambda a, b: (a, b), [a, b], group_lens, group_offs, trans_b, a.dtype)


def grouped_gemm_fp8(a, b, group_lens, group_offs=None, trans_b=True, out_dtype=None, config=None):
    calls.append(("grouped_gemm_fp8", config.granularity.name))
    return grouped_gemm(_rounded(a, config), _rounded(b, config), group_lens, trans_b=trans_b).to(a.dtype)
