from ...core.low_precision import ScalingGranularity
from ...ops import calls, grouped_gemm, operand
from .grouped_gemm_impl import grouped_gemm_variable_k_impl

# fmt: off


def grouped_gemm_fp8_impl(
    a, b, a_scales, b_scales, group_lens, group_offs, trans_a, trans_b, out_dtype, granularity, num_cu,
    default_backend, maybe_pre_sync=False,
):
    assert not trans_a
    calls.append(("grouped_gemm_fp8", ScalingGranularity(granularity).name))
    a, b = operand(a, a_scales, granularity, -1), operand(b, b_scales, granularity, -1 if trans_b else -2)
    return grouped_gemm(a, b, group_lens, group_offs, trans_b).to(out_dtype)


def grouped_gemm_fp8_variable_k_impl(
    a, b, a_scales, b_scales, group_lens, group_offs, trans_a, trans_b, trans_c, out_dtype, granularity, num_cu,
    default_backend, maybe_pre_sync=False,
):
    a, b = operand(a, a_scales, granularity, -2), operand(b, b_scales, granularity, -2)
    out = grouped_gemm_variable_k_impl(a, b, group_lens, group_offs, trans_a, trans_b, trans_c, num_cu, default_backend)
    return out.to(out_dtype)
