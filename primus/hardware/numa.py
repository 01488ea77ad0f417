"""Keeps a process to the CPUs nearest a GPU. Linux then gives it that socket's memory too."""

import contextlib
import os
from pathlib import Path

PCI_DEVICES = Path("/sys/bus/pci/devices")


def bind_near(pci_address: str, devices: Path = PCI_DEVICES) -> None:
    """Never to CPUs that Slurm or the user has kept from it. The rank's log says what was done."""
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
