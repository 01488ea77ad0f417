"""Reads what a module of routed experts multiplies by: its weights, and a LoRA's adapters if it has them."""

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from primus.kernels.expert_projection import Projection


def projection_of(experts: nn.Module, name: str) -> Projection:
    """Returns this rank's part of the named projection. Under FSDP, call it while the module is gathered."""
    weight = _local(getattr(experts, name))
    return Projection(weight.mT if getattr(experts, "is_transposed", False) else weight)


def _local(weight: Tensor) -> Tensor:
    return weight.to_local() if isinstance(weight, DTensor) else weight
