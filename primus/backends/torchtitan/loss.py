"""Puts the fused loss in place of the output layer's forward pass.

It has to run inside that module: FSDP holds the weight whole only for the length of its forward.
"""

from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Shard

from primus.kernels.fused_loss import VocabShard, linear_cross_entropy


def fuse_loss(model: Any, *, compiled: bool) -> None:
    """The model then takes `labels=` and returns the summed loss. A pipeline's earlier stages drop them."""
    pending: list[Tensor] = []

    def take_labels(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        pending[:] = [kwargs["labels"]]
        return args, {name: value for name, value in kwargs.items() if name != "labels"}

    model.register_forward_pre_hook(take_labels, with_kwargs=True)
    if (output := model.output) is not None:
        output.forward = lambda hidden: _loss(hidden, output.weight, pending[0], compiled)


def total(loss: Tensor, _labels: Tensor) -> Tensor:
    """What is left for TorchTitan's loss function to do: adding up the tensor-parallel ranks' shares."""
    return (loss.full_tensor() if isinstance(loss, DTensor) else loss).sum()


def _loss(hidden: Tensor, weight: Tensor, labels: Tensor, compiled: bool) -> Tensor:
    if not isinstance(weight, DTensor):
        return linear_cross_entropy(hidden, weight, labels, compiled=compiled).unsqueeze(0).clone()
    assert isinstance(hidden, DTensor)
    mesh = weight.device_mesh
    shard = VocabShard(-(-weight.shape[0] // mesh.size()) * mesh.get_local_rank(), mesh.get_group())
    local = hidden.to_local(grad_placements=[Partial()])
    share = linear_cross_entropy(local, weight.to_local(), labels, shard=shard, compiled=compiled)
    # Sharded on its last dimension like the logits it replaces, as the layer's TP hook expects.
    return DTensor.from_local(share.unsqueeze(0), mesh, [Shard(0)], run_check=False)
