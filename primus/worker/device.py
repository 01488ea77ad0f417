"""Picks a rank's device, and says whether it is the GPU that the run was planned for."""

import os
import socket
from typing import Any

import torch

from primus.config.schema import RunConfig
from primus.errors import RunFailure
from primus.hardware.detect import MASKS, Gpu
from primus.hardware.host import bind_near
from primus.plugins import task_of


def claim_device(config: RunConfig, local_rank: int) -> torch.device:
    """Makes the rank's GPU torch's current device, and with `kernels.bind_numa` keeps the process near it."""
    if config.on_cpu or task_of(config).examines_gpus:  # such a task looks for its GPU itself, to report a missing one
        return torch.device("cpu")
    if local_rank >= torch.cuda.device_count():
        masks = ", ".join(f"{name}={os.environ[name]}" for name in MASKS if name in os.environ)
        raise RunFailure(
            f"torch {torch.__version__} sees {torch.cuda.device_count()} GPUs, and gpus_per_node is "
            f"{config.gpus_per_node}. Install a {'ROCm' if config.hw.vendor == 'amd' else 'GPU'} build of torch, "
            f"and check the *_VISIBLE_DEVICES variables, which apply one after the other ({masks or 'none is set'})."
        )
    torch.cuda.set_device(local_rank)
    device = torch.device("cuda", local_rank)
    if config.kernels.bind_numa:
        card: Any = torch.cuda.get_device_properties(device)
        bind_near(f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0")
    return device


def gpu_seen_by_torch(index: int) -> Gpu:
    card = torch.cuda.get_device_properties(index)
    arch = card.gcnArchName.partition(":")[0] if torch.version.hip else f"sm{card.major}{card.minor}"
    return Gpu("amd" if torch.version.hip else "nvidia", card.name, arch, card.total_memory / 2**30)


def unlike_the_plan(config: RunConfig, device: torch.device) -> str | None:
    """Returns a warning if the device is not the GPU that `hw` describes.

    Only a rank can tell: a login node cannot see that a cluster's GPUs are partitioned, or of another kind.
    """
    if device.type != "cuda":
        return None
    gpu, hw = gpu_seen_by_torch(device.index), config.hw
    if hw.arch in (None, gpu.arch) and gpu.memory_gib > 0.9 * (hw.memory_gib or 0):
        return None
    return (
        f"{socket.gethostname()} has {gpu.product} ({gpu.arch}, {gpu.memory_gib:.0f} GiB), which is not hw={hw.name}: "
        "the plan, MFU and the hardware's variables are for another GPU. Choose the right hw, or hw=generic."
    )
