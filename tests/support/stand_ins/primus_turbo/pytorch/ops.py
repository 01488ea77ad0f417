import torch

from .core.low_precision import ScalingGranularity

calls = []
swizzles = False
"""Whether a block's scale is read from another's place, as when scales laid out for NVIDIA's GPUs reach ROCm."""


def _rounded(tensor, config):
    assert tensor.dtype == torch.bfloat16
    width = {ScalingGranularity.TENSORWISE: tensor.numel(), ScalingGranularity.ROWWISE: tensor.shape[-1]}
    blocks = tensor.detach().float().reshape(-1, width.get(config.granularity, config.block_size))
    scales = (blocks.abs().amax(1, keepdim=True).clamp(min=1e-30) / 448).log2().ceil().exp2()
    values = (blocks / scales).to(torch.float8_e4m3fn).float() * (scales.flip(0) if swizzles else scales)
    return tensor + (values.view_as(tensor).bfloat16() - tensor.detach())


def gemm_fp8(a, b, trans_a=False, trans_b=False, out_dtype=None, config=None):
    assert (a.ndim, b.ndim, trans_a, trans_b) == (2, 2, False, True)
    calls.append(("gemm_fp8", config.granularity.name))
    return (_rounded(a, config) @ _rounded(b, config).T).to(out_dtype)


def grouped_gemm(a, b, group_lens, group_offs=None, trans_b=False):
    assert (group_lens.dtype, int(group_lens.sum()), trans_b) == (torch.int64, len(a), True)
    return torch.cat([rows @ weight.T for rows, weight in zip(a.split(group_lens.tolist()), b, strict=True)])


def grouped_gemm_fp8(a, b, group_lens, group_offs=None, trans_b=True, out_dtype=None, config=None):
    calls.append(("grouped_gemm_fp8", config.granularity.name))
    return grouped_gemm(_rounded(a, config), _rounded(b, config), group_lens, trans_b=trans_b)
