import torch
from stand_in_launch import launch, on_host


def grouped_gemm_output_tail_kernel(out, group_offs):
    assert (out.ndim, group_offs.dtype) == (2, torch.int64)
    tail = out[int(on_host(group_offs)[-1]) :]
    launch("turbo tail", lambda: [torch.zeros(tail.shape)], [], [tail])
    return out
