"""Finds the versions of the software that a rank runs on."""

import contextlib
import importlib.metadata
import platform
from collections.abc import Sequence

import torch

from primus.hardware import host


def software_versions(device: torch.device, packages: Sequence[str], *, expects_gpu: bool = False) -> dict[str, str]:
    """Returns the versions of Python, torch, the GPU's libraries and those packages, by name.

    With `expects_gpu`, the driver's version is included even if the rank could not use its GPU.
    """
    versions = {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "hip": torch.version.hip,
        "cuda": torch.version.cuda,
        "kernel": platform.release(),
    }
    if expects_gpu or device.type == "cuda":
        versions["driver"] = host.gpu_driver()
    if device.type == "cuda":
        versions["rccl" if torch.version.hip else "nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    for package in packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {name: version for name, version in versions.items() if version}
