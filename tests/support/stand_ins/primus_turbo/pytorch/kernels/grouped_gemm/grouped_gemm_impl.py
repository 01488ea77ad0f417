import torch

from ...ops import by_group


def grouped_gemm_variable_k_impl(a, b, group_lens, group_offs, trans_a, trans_b, trans_c, num_cu, default_backend):
    assert (trans_a, trans_b) == (True, False)
    pairs = zip(by_group(a, group_lens, group_offs), by_group(b, group_lens, group_offs), strict=True)
    out = torch.stack([left.T @ right for left, right in pairs])
    return (out.mT if trans_c else out).to(a.dtype)
