"""Asks a node's operating system about its memory, cores and limits, and binds a rank to the CPUs nearest its GPU."""

import contextlib
import functools
import os
import re
import resource
import socket
import subprocess
import sys
from pathlib import Path

PCI_DEVICES = Path("/sys/bus/pci/devices")
GIB = 2**30
_OTHER_FILES = 200


def ask(
    command: list[str], seconds: float | None = 30, env: dict[str, str] | None = None
) -> "subprocess.CompletedProcess[str]":
    """Runs a program and captures its output. A program that cannot start, or that hangs, counts as having failed."""
    try:
        return subprocess.run(command, input="", capture_output=True, errors="replace", timeout=seconds, env=env)
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(command, 1, "", f"no answer in {seconds} s")
    except OSError as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))


def node_name() -> str:
    """Returns Slurm's name for this node, which is the one that `--exclude` takes, or else its host name."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def free_memory_bytes() -> float:
    limits = [host_memory_gib() * GIB]
    if available := re.search(r"MemAvailable:\s*(\d+) kB", _read("/proc/meminfo")):
        limits.append(int(available[1]) * 1024)
    if (granted := os.environ.get("SLURM_MEM_PER_NODE", "")).isdecimal() and int(granted):
        limits.append(int(granted) * 2**20)
    return min(limits)


def usable_cores(ranks_here: int = 1) -> int:
    """Returns the number of cores that this process may use, if `ranks_here` processes share the node."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(cores, int(os.environ.get("SLURM_CPUS_PER_TASK", 0))) or max(1, cores // ranks_here)


def raise_soft_limits() -> None:
    """Raises the soft limits to the hard ones for open files, processes, and the memory that a network card locks."""
    for kind in (resource.RLIMIT_NOFILE, resource.RLIMIT_NPROC, resource.RLIMIT_MEMLOCK):
        _, hard = resource.getrlimit(kind)
        with contextlib.suppress(ValueError, OSError):  # macOS takes no infinite number of files
            resource.setrlimit(kind, (hard, hard))


def open_files_needed(ranks: int) -> int:
    """Returns how many files rank 0 opens. It has two sockets for each rank, for the rendezvous and for checkpoints."""
    return 2 * ranks + _OTHER_FILES


def numa_balancing() -> bool:
    return _read("/proc/sys/kernel/numa_balancing") not in ("", "0")


def soft_limit(kind: int) -> int | None:
    """Returns the soft limit of a resource, or None if it is unlimited."""
    limit = resource.getrlimit(kind)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def gpu_driver() -> str:
    return _read("/sys/module/amdgpu/version") or _read("/sys/module/nvidia/version")


def _read(path: str) -> str:
    with contextlib.suppress(OSError):
        return Path(path).read_text(errors="replace").strip()
    return ""


def bind_near(pci_address: str, devices: Path = PCI_DEVICES) -> None:
    """Binds this process to the allowed CPUs that are nearest its GPU, and says so in the rank's log."""
    try:
        spans = [each.split("-") for each in (devices / pci_address / "local_cpulist").read_text().split(",")]
        near = {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}
    except (OSError, ValueError):
        near = set()
    if not (cpus := near & os.sched_getaffinity(0)):
        print(f"Not bound: none of this rank's CPUs is known to be near the GPU at {pci_address}.")
        return
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cpus)
    print(f"Bound to the {len(cpus)} CPUs near the GPU at {pci_address}.")


@functools.cache
def host_memory_gib() -> float:
    """Returns the machine's memory, or its container's limit where that is less."""
    limits = map(_read, ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"))
    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *map(int, filter(str.isdigit, limits))]
    return min(sizes) / GIB
