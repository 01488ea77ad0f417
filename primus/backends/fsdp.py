"""FSDP2 for the models of diffusers and transformers."""

from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard


def shard(unit: Any, mesh: DeviceMesh, dtype: torch.dtype, **options: Any) -> None:
    """Its weights are gathered in `dtype`, and its gradients summed in float32."""
    # A cast of the inputs would round timesteps and rotary tables too.
    policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    fully_shard(unit, mesh=mesh, mp_policy=policy, **options)
    # Each rank's loss is already its share of the mean.
    unit.set_gradient_divide_factor(1.0)
    unit.set_force_sum_reduction_for_comms(True)
