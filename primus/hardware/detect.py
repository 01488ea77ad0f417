"""Asks the drivers' own tools which GPUs this machine has."""

import functools
import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

_MASKS = {"amd": ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"), "nvidia": ("CUDA_VISIBLE_DEVICES",)}


@dataclass(frozen=True)
class Gpu:
    vendor: Literal["amd", "nvidia"]
    product: str
    arch: str
    memory_gib: float


@functools.cache
def local_gpus() -> tuple[Gpu, ...]:
    """The GPUs that a process started from here may use."""
    gpus = parse_rocminfo(_output("rocminfo")) or parse_nvidia_smi(
        _output("nvidia-smi", "--query-gpu=name,compute_cap,memory.total", "--format=csv,noheader,nounits")
    )
    return tuple(visible(gpus, os.environ))


def parse_rocminfo(text: str) -> list[Gpu]:
    gpus = []
    for agent in re.split(r"^\s*Agent \d+\s*$", text, flags=re.MULTILINE)[1:]:
        # The first `Name:` is the agent's; those after it belong to its instruction sets.
        arch, kind = _field("Name", agent), _field("Device Type", agent)
        # The same memory is listed in several pools, so it is the largest and not the sum.
        pools_kib = [int(size) for size in re.findall(r"^\s*Size:\s*(\d{1,15})\S* KB", agent, re.MULTILINE)]
        if kind == "GPU" and arch.startswith("gfx") and any(pools_kib):
            gpus.append(Gpu("amd", _field("Marketing Name", agent), arch, max(pools_kib) / 2**20))
    return gpus


def parse_nvidia_smi(text: str) -> list[Gpu]:
    rows = re.findall(r"^(.+), *(\d{1,3})\.(\d), *([1-9]\d{0,14})\s*$", text, re.MULTILINE)
    return [Gpu("nvidia", name.strip(), f"sm{major}{minor}", int(mib) / 1024) for name, major, minor, mib in rows]


def visible(gpus: list[Gpu], environment: Mapping[str, str]) -> list[Gpu]:
    """Applies the masks that the tools ignore. `rocminfo` itself obeys ROCR_VISIBLE_DEVICES."""
    masks = [environment[name] for name in _MASKS[gpus[0].vendor] if name in environment] if gpus else []
    if not masks:
        return gpus
    chosen = []
    for entry in map(str.strip, masks[0].split(",")):
        if entry.isdecimal() and int(entry) < len(gpus):
            chosen.append(gpus[int(entry)])
        elif entry.startswith(("GPU-", "MIG-")):
            chosen.append(gpus[0])
        else:
            break  # as the drivers do, at the first entry that names no device
    return chosen


def _field(name: str, agent: str) -> str:
    match = re.search(rf"^[ \t]*{name}:(.*)$", agent, re.MULTILINE)
    return match[1].strip() if match else ""


def _output(tool: str, *arguments: str) -> str:
    """A tool's output, or nothing if it is missing, fails or hangs."""
    path = shutil.which(tool) or shutil.which(tool, path=os.environ.get("ROCM_PATH", "/opt/rocm") + "/bin")
    if not path:
        return ""
    try:
        done = subprocess.run([path, *arguments], capture_output=True, text=True, errors="replace", timeout=20)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout if done.returncode == 0 else ""
