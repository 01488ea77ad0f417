import torch
from stand_in_attention import Attention

from ..core.low_precision import ScalingGranularity, float8_e4m3, float8_e5m2

calls = []
casts = []
swizzles = False
"""Whether a block's scale is read from another's place, as when scales laid out for NVIDIA's GPUs reach ROCm."""


def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, *, return_lse=False):
    assert all(each.stride(0) >= each.stride(1) >= each.stride(2) for each in (q, k, v))
    return Attention.apply(q, k, v, causal, softmax_scale, return_lse)


def quantize_fp8(x, out_dtype, granularity, *, block_size=None, axis=None, scaling_recipe=None):
    assert (x.dtype, x.is_contiguous()) == (torch.bfloat16, True)
    casts.append((tuple(x.shape), out_dtype))
    largest = x.abs().amax(axis, keepdim=True) if granularity == ScalingGranularity.ROWWISE else x.abs().amax()
    scale_inv = largest.float().clamp(min=1e-12) / torch.finfo(out_dtype).max
    return (x.float() / scale_inv).to(out_dtype), scale_inv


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


def by_group(rows, group_lens, group_offs):
    assert (group_lens.dtype, int(group_lens.sum())) == (torch.int64, len(rows))
    if group_offs is not None:
        assert (group_offs.dtype, group_offs.tolist()) == (torch.int64, [0, *group_lens.cumsum(0).tolist()])
    return rows.float().split(group_lens.tolist())


def grouped_gemm(a, b, group_lens, group_offs=None, trans_b=False):
    pairs = zip(by_group(a, group_lens, group_offs), b.float().mT if trans_b else b.float(), strict=True)
    return torch.cat([rows @ weight for rows, weight in pairs]).to(a.dtype)


def grouped_gemm_fp8(a, b, group_lens, group_offs=None, trans_b=True, out_dtype=None, config=None):
    calls.append(("grouped_gemm_fp8", config.granularity.name))
    return grouped_gemm(_rounded(a, config), _rounded(b, config), group_lens, trans_b=trans_b).to(a.dtype)
