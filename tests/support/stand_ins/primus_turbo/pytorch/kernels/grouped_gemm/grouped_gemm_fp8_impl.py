from ...core.low_precision import ScalingGranularity
from ...ops import by_expert_gradients, by_expert_products, calls, operand

# fmt: off


def grouped_gemm_fp8_impl(
    a, b, a_scales, b_scales, group_lens, group_offs, trans_a, trans_b, out_dtype, granularity, num_cu,
    default_backend, maybe_pre_sync=False,
):
    assert not trans_a
    calls.append(("grouped_gemm_fp8", ScalingGranularity(granularity).name))

    def values(a, b, a_scales, b_scales):
        return operand(a, a_scales, granularity, -1), operand(b, b_scales, granularity, -1 if trans_b else -2)

    return by_expert_products(values, [a, b, a_scales, b_scales], group_lens, group_offs, trans_b, out_dtype)


def grouped_gemm_fp8_variable_k_impl(
    a, b, a_scales, b_scales, group_lens, group_offs, trans_a, trans_b, trans_c, out_dtype, granularity, num_cu,
    default_backend, maybe_pre_sync=False,
):
    assert (trans_a, trans_b, trans_c) == (True, False, True)

    def values(a, b, a_scales, b_scales):
        return operand(a, a_scales, granularity, -2), operand(b, b_scales, granularity, -2)

    return by_expert_gradients(values, [a, b, a_scales, b_scales], group_lens, group_offs, out_dtype)
