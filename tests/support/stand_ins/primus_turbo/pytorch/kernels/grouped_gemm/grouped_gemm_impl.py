from ...ops import by_expert_gradients


def grouped_gemm_variable_k_impl(a, b, group_lens, group_offs, trans_a, trans_b, trans_c, num_cu, default_backend):
    assert (trans_a, trans_b, trans_c) == (True, False, True)
    return by_expert_gradients(lambda a, b: (a, b), [a, b], group_lens, group_offs, a.dtype)
