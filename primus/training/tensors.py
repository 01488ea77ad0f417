"""Handles weights and gradients, which may be DTensors or wrapped by torchao, and their safetensors files."""

import contextlib
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from primus.io.files import write_json
from primus.weights.shards import tensor_files

_WRAPPERS = ("._orig_mod", "._checkpoint_wrapped_module", ".base_layer")
FILE_BYTES = 4 * 2**30
_ACCURATE_ELEMENTS = 2**20


def plain_name(name: str) -> str:
    """Returns a weight's name without the parts that torch.compile, activation checkpointing and peft add."""
    for wrapper in _WRAPPERS:
        name = name.replace(wrapper, "")
    return name.replace(".default.", ".") if is_adapter(name) else name


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def trained_weights(module: nn.Module) -> dict[str, nn.Parameter]:
    """Returns the module's parameters that get gradients, by name."""
    return {name: weight for name, weight in module.named_parameters() if weight.requires_grad}


def unwrapped(tensor: Tensor) -> Tensor:
    """Returns the same storage without torchao's wrapper, so that a saved weight is a plain tensor."""
    tensor = tensor.detach()
    if isinstance(tensor, DTensor):
        local, mesh, placements = unwrapped(tensor.to_local()), tensor.device_mesh, tensor.placements
        return DTensor.from_local(local, mesh, placements, run_check=False, shape=tensor.shape, stride=tensor.stride())
    return getattr(tensor, tensor.__tensor_flatten__()[0][0]) if hasattr(tensor, "__tensor_flatten__") else tensor


def local_shard(tensor: Tensor) -> Tensor:
    """Returns this rank's part of a tensor, as a plain tensor in the same storage."""
    tensor = tensor.detach()
    return unwrapped(tensor.to_local() if isinstance(tensor, DTensor) else tensor)


def local_gradient(weight: Tensor) -> Tensor:
    """Returns this rank's part of a weight's gradient, laid out like the weight's shard.

    That may take a collective, since TP without FSDP leaves a replicated weight's gradient as partial sums.
    """
    gradient: Any = weight.grad
    if isinstance(weight, DTensor) and gradient.placements != weight.placements:
        gradient = gradient.redistribute(placements=weight.placements)
    return local_shard(gradient).contiguous()


def shard_and_region(tensor: Tensor) -> tuple[Tensor, tuple[slice, ...]]:
    """Returns this rank's shard of a tensor, and the slices of the whole tensor that it holds."""
    local, starts = local_shard(tensor), [0] * tensor.ndim
    if isinstance(tensor, DTensor):
        starts = list(unwrapped(tensor).__create_chunk_list__()[0].offsets)  # type: ignore[attr-defined]
    return local, tuple(slice(start, start + size) for start, size in zip(starts, local.shape, strict=True))


@torch.no_grad()
def copy_slice(target: Tensor, whole: Tensor) -> None:
    """Fills this rank's shard of `target` from `whole`. Every rank has `whole`, so there is no collective."""
    local, region = shard_and_region(target)
    local.copy_(whole[region] if isinstance(target, DTensor) else whole)


def gathered(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def total_norm(gradients: list[Tensor]) -> Tensor:
    """Returns the L2 norm of the gradients over all their shards. Any DTensors must share one mesh."""
    norm = torch.nn.utils.get_total_norm(list(map(_condensed, gradients)), foreach=True)
    if isinstance(norm, DTensor) and norm.device.type != norm.device_mesh.device_type:
        # The norm of offloaded gradients is on the CPU, where gloo would reduce it. This moves it to the mesh's device.
        norm = DTensor.from_local(norm.to_local(), norm.device_mesh, norm.placements, run_check=False)
    return gathered(norm)


def _condensed(gradient: Tensor) -> Tensor:
    """Returns a tensor with the same norm, which for a large gradient on a CPU has a single element.

    A CPU adds squares up in order, and would so lose up to 0.1% of the norm of an embedding's gradient.
    """
    if gradient.device.type != "cpu" or gradient.numel() <= _ACCURATE_ELEMENTS:
        return gradient
    local = gradient.to_local() if isinstance(gradient, DTensor) else gradient
    norm = local.norm(dim=-1).double().norm().to(local.dtype).view([1] * local.ndim)
    return (
        DTensor.from_local(norm, gradient.device_mesh, gradient.placements) if isinstance(gradient, DTensor) else norm
    )


@torch.no_grad()
def clip_shards(weights: Iterable[Tensor], max_norm: float, norm: Tensor) -> None:
    """Clips the gradients as `clip_grads_with_norm_` does, but on this rank's shards as plain tensors.

    Given DTensors, torch first searches for every tensor's sharding, which on a 3-D mesh takes 0.1 s a tensor.
    """
    gradients = [each.grad for each in weights if each.grad is not None]
    if shards := [each.to_local() if isinstance(each, DTensor) else each for each in gradients]:
        torch._foreach_mul_(shards, (max_norm / (norm + 1e-6)).clamp(max=1.0).to(shards[0].device))


def state_of(optimizer: torch.optim.Optimizer, weight: Tensor) -> dict[str, Tensor]:
    """Returns the optimizer's live tensors for a weight. Before the first step it creates them as Adam would."""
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


def write_weights(named: Iterable[tuple[str, Tensor]], to: Path, stem: str, file_bytes: int = FILE_BYTES) -> None:
    """Writes one safetensors file, or several and their index, under the names that Hugging Face's libraries expect."""
    contents: list[list[str]] = []
    total = 0
    for tensors in _in_files(named, file_bytes):
        save_file(tensors, to / str(len(contents)), metadata={"format": "pt"})
        contents.append(list(tensors))
        total += sum(tensor.nbytes for tensor in tensors.values())
    if len(contents) == 1:
        (to / "0").rename(to / f"{stem}.safetensors")
        return
    file_of: dict[str, str] = {}
    for number, names in enumerate(contents):
        file = (to / str(number)).rename(to / f"{stem}-{number + 1:05}-of-{len(contents):05}.safetensors")
        file_of |= dict.fromkeys(names, file.name)
    write_json(to / f"{stem}.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": file_of})


def _in_files(named: Iterable[tuple[str, Tensor]], file_bytes: int) -> Iterator[dict[str, Tensor]]:
    tensors: dict[str, Tensor] = {}
    size = 0
    for name, tensor in named:
        if tensors and size + tensor.nbytes > file_bytes:
            yield tensors
            tensors.clear()
            size = 0
        tensors[name] = tensor
        size += tensor.nbytes
    yield tensors


def open_weights(folder: Path, stem: str) -> dict[str, Any]:
    """Opens a folder's safetensors files, and returns the file that holds each tensor, by the tensor's name."""
    files = tensor_files(folder, stem)
    opened = {file: safe_open(file, "pt") for file in set(files.values())}
    return {name: opened[file] for name, file in files.items()}
