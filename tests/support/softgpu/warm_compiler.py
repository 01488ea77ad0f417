"""Importing this does what Inductor would do once in every process, so that forked ranks need not."""

import torch
import torch._inductor.codegen.cuda_combined_scheduling
import torch._inductor.compile_fx
import torch._inductor.runtime.triton_heuristics
from torch._inductor.codecache import torch_key
from torch._inductor.fx_passes import joint_graph, post_grad, pre_grad

torch_key()
pre_grad.lazy_init()
joint_graph.lazy_init(torch.device("cuda", 0))
post_grad.lazy_init()
