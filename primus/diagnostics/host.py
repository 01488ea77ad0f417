"""What a node's operating system says of itself."""

import contextlib
import os
import re
import resource
import socket
from pathlib import Path

from primus.plan.memory import GIB, host_memory_gib


def node_name() -> str:
    """Slurm's name for it, which is the one that `--exclude` takes."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def free_memory_bytes() -> float:
    limits = [host_memory_gib() * GIB]
    if available := re.search(r"MemAvailable:\s*(\d+) kB", _read("/proc/meminfo")):
        limits.append(int(available[1]) * 1024)
    if (granted := os.environ.get("SLURM_MEM_PER_NODE", "")).isdecimal() and int(granted):
        limits.append(int(granted) * 2**20)
    return min(limits)


def numa_balancing() -> bool:
    return _read("/proc/sys/kernel/numa_balancing") not in ("", "0")


def soft_limit(kind: int) -> int | None:
    """None if there is none."""
    limit = resource.getrlimit(kind)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def gpu_driver() -> str:
    return _read("/sys/module/amdgpu/version") or _read("/sys/module/nvidia/version")


def _read(path: str) -> str:
    with contextlib.suppress(OSError):
        return Path(path).read_text(errors="replace").strip()
    return ""
