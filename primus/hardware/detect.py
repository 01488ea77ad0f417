"""Asks the drivers' own tools which GPUs this machine has."""

import functools
import json
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from primus.hardware.host import ask

MASKS = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
TORCH_MASKS = {"amd": ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"), "nvidia": ("CUDA_VISIBLE_DEVICES",)}
"""The masks that torch reads. The first that is set counts, and on AMD it numbers what ROCR_VISIBLE_DEVICES leaves."""
# The APUs in LLVM's table of AMDGPU processors. Older rocminfo and amd-smi do not mark them.
_INTEGRATED = re.compile(r"gfx(90[29c]|1013|103[3567]|1103|115\d)")


@dataclass(frozen=True)
class Gpu:
    vendor: Literal["amd", "nvidia"]
    product: str
    arch: str
    memory_gib: float
    compute_units: int | None = None
    integrated: bool = False
    """Whether the GPU is part of the CPU."""
    index: int = field(default=0, compare=False)
    """The GPU's number in HIP_VISIBLE_DEVICES or CUDA_VISIBLE_DEVICES."""


@functools.cache
def local_gpus() -> tuple[Gpu, ...]:
    """Returns the GPUs that a process started from here may use."""
    return tuple(visible(_unmasked_gpus(), os.environ))


def mask_conflict() -> str | None:
    """Returns a message if the `*_VISIBLE_DEVICES` masks hide GPUs that they were meant to select, or else None."""
    stacked = "ROCR_VISIBLE_DEVICES" in os.environ
    if not os.environ.keys() & set(TORCH_MASKS["amd"]) or (local_gpus() and not stacked):
        return None
    gpus = _unmasked_gpus()
    if not (name := _mask_in_force(gpus, os.environ)):
        return None
    mask = os.environ[name]
    if not any(entry.strip().isdecimal() and int(entry) >= len(gpus) for entry in mask.split(",")):
        return None
    if stacked and gpus[0].vendor == "amd":
        return (
            f"ROCR_VISIBLE_DEVICES={os.environ['ROCR_VISIBLE_DEVICES']} and {name}={mask} apply one after the other: "
            f"the first leaves GPUs numbered 0 to {len(gpus) - 1}, and the second asks for others. Unset {name}."
        )
    if local_gpus():
        return None
    return f"{name}={mask} names none of this machine's GPUs, which are 0 to {len(gpus) - 1}. Change it, or add hw=cpu."


def parse_rocminfo(text: str) -> list[Gpu]:
    gpus = []
    for agent in re.split(r"^\s*Agent \d+\s*$", text, flags=re.MULTILINE)[1:]:
        # The first `Name:` is the agent's; those after it belong to its instruction sets.
        arch, kind = _field("Name", agent), _field("Device Type", agent)
        # The same memory is listed in several pools, so it is the largest and not the sum.
        pools_kib = [int(size) for size in re.findall(r"^\s*Size:\s*(\d{1,15})\S* KB", agent, re.MULTILINE)]
        if kind == "GPU" and arch.startswith("gfx") and any(pools_kib):
            integrated = "APU" in _field("Memory Properties", agent) or bool(_INTEGRATED.fullmatch(arch))
            units = _count(_field("Compute Unit", agent))
            gpus.append(Gpu("amd", _field("Marketing Name", agent), arch, max(pools_kib) / 2**20, units, integrated))
    return gpus


def parse_amd_smi(text: str) -> list[Gpu]:
    """Parses `amd-smi static --asic --vram --json`, which is a list that ROCm 7 puts under `gpu_data`."""
    gpus = []
    try:
        listed = json.loads(text)
        for each in listed["gpu_data"] if isinstance(listed, dict) else listed:
            asic, size = each["asic"], each["vram"]["size"]
            arch, mib = asic["target_graphics_version"], _count(size["value"] if isinstance(size, dict) else size)
            if arch.startswith("gfx") and mib:
                units, integrated = _count(asic.get("num_compute_units")), bool(_INTEGRATED.fullmatch(arch))
                gpus.append(Gpu("amd", str(asic["market_name"]), arch, mib / 1024, units, integrated))
    except (ValueError, LookupError, TypeError, AttributeError):
        return []
    return gpus


def parse_nvidia_smi(text: str) -> list[Gpu]:
    rows = re.findall(r"^(.+), *(\d{1,3})\.(\d), *([1-9]\d{0,14})\s*$", text, re.MULTILINE)
    return [Gpu("nvidia", name.strip(), f"sm{major}{minor}", int(mib) / 1024) for name, major, minor, mib in rows]


def visible(gpus: list[Gpu], environment: Mapping[str, str]) -> list[Gpu]:
    """Applies the masks that the tools ignore."""
    numbered = [replace(gpu, index=index) for index, gpu in enumerate(gpus)]
    name = _mask_in_force(gpus, environment)
    return _selected(numbered, environment[name] if name else None)


def tool_output(tool: str, *arguments: str) -> str | None:
    """Returns what a driver's tool prints. That is empty if it fails or hangs, and None if it is not installed."""
    path = shutil.which(tool) or shutil.which(tool, path=os.environ.get("ROCM_PATH", "/opt/rocm") + "/bin")
    if not path:
        return None
    return done.stdout if (done := ask([path, *arguments], 20)).returncode == 0 else ""


def _unmasked_gpus() -> list[Gpu]:
    """Returns the GPUs before torch's masks apply. `rocminfo` obeys ROCR_VISIBLE_DEVICES, and `amd-smi` does not."""
    amd = parse_rocminfo(tool_output("rocminfo") or "") or _selected(
        parse_amd_smi(tool_output("amd-smi", "static", "--asic", "--vram", "--json") or ""),
        os.environ.get("ROCR_VISIBLE_DEVICES"),
    )
    if not all(gpu.integrated for gpu in amd):
        return amd
    query = ("--query-gpu=name,compute_cap,memory.total", "--format=csv,noheader,nounits")
    return parse_nvidia_smi(tool_output("nvidia-smi", *query) or "") or amd


def _mask_in_force(gpus: Sequence[Gpu], environment: Mapping[str, str]) -> str | None:
    return next((name for name in TORCH_MASKS[gpus[0].vendor] if name in environment), None) if gpus else None


def _selected(gpus: list[Gpu], mask: str | None) -> list[Gpu]:
    if mask is None or not gpus:
        return gpus
    chosen = []
    for entry in map(str.strip, mask.split(",")):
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


def _count(value: object) -> int | None:
    """Returns the number at the start of a value such as `304` or `196592 MB`, or None for `N/A`."""
    match = re.match(r"[1-9][0-9]{0,14}", str(value))
    return int(match[0]) if match else None
