"""Operations on weights and gradients that may be DTensors, or wrapped by torchao."""

import contextlib
import zlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor

_WRAPPERS = ("._orig_mod", "._checkpoint_wrapped_module")


def plain_name(name: str) -> str:
    """Without the parts that torch.compile and activation checkpointing add."""
    for wrapper in _WRAPPERS:
        name = name.replace(wrapper, "")
    return name


def unwrapped(tensor: Tensor) -> Tensor:
    """The same storage without torchao's wrapper, so that a saved weight is a plain tensor."""
    tensor = tensor.detach()
    if isinstance(tensor, DTensor):
        local, mesh, placements = unwrapped(tensor.to_local()), tensor.device_mesh, tensor.placements
        return DTensor.from_local(local, mesh, placements, run_check=False, shape=tensor.shape, stride=tensor.stride())
    return tensor if type(tensor) is Tensor else getattr(tensor, tensor.__tensor_flatten__()[0][0])  # type: ignore[attr-defined]


@torch.no_grad()
def copy_slice(target: Tensor, whole: Tensor) -> None:
    """Fills this rank's shard. Every rank has `whole`, so there is no collective."""
    target = unwrapped(target)
    if isinstance(target, DTensor):
        mine = distribute_tensor(whole.to(target.device), target.device_mesh, target.placements, src_data_rank=None)
        target, whole = target.to_local(), mine.to_local()
    target.copy_(whole)


def gathered(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def total_norm(gradients: list[Tensor]) -> Tensor:
    """The L2 norm over all shards. DTensors must share one mesh."""
    return gathered(torch.nn.utils.get_total_norm(gradients, foreach=True))


@torch.no_grad()
def clip_shards(weights: Iterable[Tensor], max_norm: float, norm: Tensor) -> None:
    """`clip_grads_with_norm_` on each rank's own shards.

    Given DTensors, torch first searches for every tensor's sharding, which on a 3-D mesh takes 0.1 s a tensor.
    """
    gradients = [each.grad for each in weights if each.grad is not None]
    if shards := [each.to_local() if isinstance(each, DTensor) else each for each in gradients]:
        torch._foreach_mul_(shards, (max_norm / (norm + 1e-6)).clamp(max=1.0).to(shards[0].device))


def adam_state(optimizer: torch.optim.Optimizer, weight: Tensor) -> dict[str, Tensor]:
    """The live tensors, made as Adam's own first step would make them if it has taken none."""
    state = optimizer.state[weight]
    if not state:
        state["step"] = torch.zeros((), device=weight.device if optimizer.defaults["fused"] else "cpu")
        state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(weight), torch.zeros_like(weight)
    return {key: unwrapped(value) for key, value in state.items()}


@contextlib.contextmanager
def seeded_for(unit: str, seed: int, device: torch.device) -> Iterator[None]:
    """Gives a part of a model its own seed, so that its initial weights do not depend on the layout."""
    with torch.random.fork_rng(devices=[] if device.type == "cpu" else [device]):
        torch.manual_seed(zlib.crc32(f"{seed} {unit}".encode()))
        yield


def free_gathered(*models: nn.Module) -> None:
    """Reshards after a forward pass that has no backward pass, which FSDP would not do."""
    for module in (module for model in models for module in model.modules()):
        if isinstance(module, FSDPModule):
            module.reshard()
