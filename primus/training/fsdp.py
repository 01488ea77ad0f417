"""FSDP2 for the models of diffusers and transformers, and how it reduces gradients for every backend."""

from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard


def shard(unit: Any, mesh: DeviceMesh, dtype: torch.dtype, **options: Any) -> None:
    """Its weights are gathered in `dtype`, and its gradients summed in float32."""
    # A cast of the inputs would round timesteps and rotary tables too.
    policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    fully_shard(unit, mesh=mesh, mp_policy=policy, **options)
    # Each rank's loss is already its share of the mean.
    unit.set_gradient_divide_factor(1.0)
    reduce_by_plain_sums(unit)


def reduce_by_plain_sums(model: nn.Module) -> None:
    """Has every FSDP unit ask its collective for a sum, and then divide by itself if it must.

    FSDP would otherwise ask RCCL for an average or a premultiplied sum. Gloo lacks the second, so a GPU would reduce
    gradients in a way that no CPU run or rehearsal tries.
    """
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)
