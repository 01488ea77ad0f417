"""Reads what a module of routed experts multiplies by: its weights, and a LoRA's adapters if it has them.

A LoRA's tensors are parameters of that module, with the experts as their first dimension, so that every layout shards
them as it shards the experts.
"""

from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from primus.kernels.expert_projection import Projection

EXPERT_DOWN, EXPERT_UP, SCALE = "lora_A_", "lora_B_", "scale_of_"
"""The prefixes that turn a projection's name into those of its adapter's A and B, and of its scales in FP8."""
JOINED = {"w1": ("gate_up_proj", 0), "w3": ("gate_up_proj", 1), "w2": ("down_proj", None)}
"""The adapter of each of TorchTitan's weights, and that weight's half of B.

transformers joins the gate and the up projection, so peft can read only an adapter in which they share their A.
"""


def projection_of(experts: Any, name: str) -> Projection:
    """Returns this rank's part of the named projection. Under FSDP, call it while the module is gathered."""
    weight, scale = _local(getattr(experts, name)), getattr(experts, SCALE + name, None)
    if scale is None:
        projection = Projection(weight.mT if is_transposed(experts) else weight)
    else:
        projection = Projection(weight, scale=_local(scale))
    adapter, half = JOINED.get(name, (name, None))
    if not hasattr(experts, EXPERT_DOWN + adapter):
        return projection
    down, up = (_local(getattr(experts, prefix + adapter)) for prefix in (EXPERT_DOWN, EXPERT_UP))
    down = down if experts.lora_scale == 1 else down * experts.lora_scale
    return Projection(projection.weight, down, up if half is None else up.chunk(2, 1)[half], projection.scale)


def is_transposed(experts: nn.Module) -> bool:
    """Returns whether the module's weights are `[experts, inputs, outputs]`."""
    return bool(getattr(experts, "is_transposed", False))


def matrices_of(experts: nn.Module) -> dict[str, nn.Parameter]:
    """Returns the weights of the module's projections, in the order in which its class made them."""
    own = experts.named_parameters(recurse=False)
    return {name: each for name, each in own if each.ndim == 3 and not name.startswith((EXPERT_DOWN, EXPERT_UP, SCALE))}


def _local(weight: Tensor) -> Tensor:
    return weight.to_local() if isinstance(weight, DTensor) else weight
