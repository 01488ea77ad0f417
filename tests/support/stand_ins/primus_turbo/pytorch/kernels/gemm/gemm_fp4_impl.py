import torch
from stand_in_launch import launch

from ...core.backend import BackendType
from ...core.low_precision import ScalingGranularity
from ...ops import calls
from ...ops.quantization import unpacked

# fmt: off


def gemm_fp4_impl(
    a, a_scale_inv, trans_a, b, b_scale_inv, trans_b, out_dtype, trans_c, granularity, default_backend,
    preshuffled=False,
):
    assert (trans_a, trans_b, trans_c, granularity) == (False, True, False, ScalingGranularity.MX_BLOCKWISE.value)
    assert (a.dtype, b.dtype, out_dtype) == (torch.float4_e2m1fn_x2, torch.float4_e2m1fn_x2, torch.bfloat16)
    assert (a_scale_inv.dtype, b_scale_inv.dtype) == (torch.float8_e8m0fnu, torch.float8_e8m0fnu)
    assert (len(a) % 16, len(b) % 16, a.shape[1] % 64, a.shape[1]) == (0, 0, 0, b.shape[1])
    assert not preshuffled or BackendType(default_backend) == BackendType.AITER
    calls.append(("gemm_fp4", BackendType(default_backend).name))

    def compute(a, a_scales, b, b_scales):
        if preshuffled:
            a_scales, b, b_scales = a_scales.flip(0), b.flip(0), b_scales.flip(0)
        return [unpacked(a, a_scales) @ unpacked(b, b_scales).T]

    operands = [each.view(torch.uint8) for each in (a, a_scale_inv, b, b_scale_inv)]
    out = torch.empty(len(a), len(b), dtype=out_dtype, device=a.device)
    return launch("gemm fp4", compute, operands, [out], flops=4 * out.numel() * a.shape[1])[0]
