from ...core.low_precision import ScalingGranularity
from ...ops import calls, operand


def gemm_fp8_impl(a, a_scale_inv, trans_a, b, b_scale_inv, trans_b, out_dtype, trans_c, granularity, default_backend):
    calls.append(("gemm_fp8", ScalingGranularity(granularity).name))
    a = operand(a, a_scale_inv, granularity, -2 if trans_a else -1)
    b = operand(b, b_scale_inv, granularity, -1 if trans_b else -2)
    out = (a.T if trans_a else a) @ (b.T if trans_b else b)
    return (out.T if trans_c else out).to(out_dtype)
