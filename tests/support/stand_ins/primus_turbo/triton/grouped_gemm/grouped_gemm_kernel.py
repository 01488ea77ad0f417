import torch
from stand_in_launch import launch, on_host


def grouped_gemm_output_tail_kernel(out, group_offs):
    assert (out.ndim, group_offs.dtype) == (2, torch.int64)
    tail = out[int(on_host(group_offs)[-1]) :]
    launch("turbo tail", lambda: [torch.zeros(tail.shape)], [], [tail])
    return out


def grouped_gemm_triton_kernel(a, b, group_offs, trans_b=False, *, num_cu=None, work_steal=False):
    from ...pytorch.ops import by_expert_products

    assert (a.dtype, b.dtype) == (torch.bfloat16, torch.bfloat16)
    return by_expert_products(
        lambda a, b: (a, b), [a, b], on_host(group_offs).diff(), group_offs, trans_b, a.dtype, clears=False
    )
