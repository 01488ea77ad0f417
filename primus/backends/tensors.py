"""Tensors as backends hand them out and take them in, whatever wraps or shards them."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

_WRAPPERS = ("._orig_mod", "._checkpoint_wrapped_module")


def plain_name(name: str) -> str:
    """Without what compilation and checkpointing add."""
    for wrapper in _WRAPPERS:
        name = name.replace(wrapper, "")
    return name


def unwrapped(tensor: Tensor) -> Tensor:
    """The same storage without torchao's wrapper, so that a saved weight is a plain tensor."""
    tensor = tensor.detach()
    if isinstance(tensor, DTensor):
        local = unwrapped(tensor.to_local())
        return DTensor.from_local(
            local,
            tensor.device_mesh,
            tensor.placements,
            run_check=False,
            shape=tensor.shape,
            stride=tensor.stride(),
        )
    return tensor if type(tensor) is Tensor else getattr(tensor, tensor.__tensor_flatten__()[0][0])  # type: ignore[attr-defined]


@torch.no_grad()
def copy_slice(target: Tensor, whole: Tensor) -> None:
    """Every rank has `whole`, so nothing is sent."""
    target = unwrapped(target)
    if isinstance(target, DTensor):
        mine = distribute_tensor(whole.to(target.device), target.device_mesh, target.placements, src_data_rank=None)
        target, whole = target.to_local(), mine.to_local()
    target.copy_(whole)
