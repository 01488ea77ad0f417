"""Joins the ranks into a process group, and gives each its device."""

import datetime
import os
import resource
import socket
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from primus.config.schema import RunConfig
from primus.errors import RunFailure
from primus.hardware.numa import bind_near
from primus.runs.files import write_atomically
from primus.runs.folder import RunFolder
from primus.worker.watchdog import SLOW_WORK_SECONDS

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device
    attempt: str
    timeout: datetime.timedelta
    control: dist.ProcessGroup
    """Over gloo, so that agreeing on something never waits for a GPU."""

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        dist.all_gather_object(values, value, group=self.control)
        return values

    def highest(self, *values: float) -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.control)
        return tensor.tolist()

    def barrier(self) -> None:
        dist.barrier(self.control)

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def forget_peak_memory(self) -> None:
        """So that a GPU's peak is that of what comes next."""
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self.device)

    def peak_memory_gib(self) -> float:
        """What the allocator reserved on a GPU; the process's resident memory on a CPU."""
        if self.device.type == "cuda":
            return torch.cuda.max_memory_reserved(self.device) / 2**30
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def join_world(config: RunConfig, folder: RunFolder, attempt: str) -> World:
    rank, size = int(os.environ["RANK"]), config.world_size
    device = _device(config, int(os.environ["LOCAL_RANK"]))
    if config.kernels.bind_numa and device.type == "cuda":
        card: Any = torch.cuda.get_device_properties(device)
        bind_near(f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0")
    # Past the watchdog's limit, so that it is the watchdog that reports a hang.
    timeout = datetime.timedelta(seconds=max(config.train.timeout_seconds, SLOW_WORK_SECONDS) + 60)
    store = _meet(config, folder.attempt_dir(attempt) / "address", rank, timeout)
    backend = "gloo" if device.type == "cpu" else "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    return World(rank, size, device, attempt, timeout, dist.new_group(backend="gloo", timeout=timeout))


def _device(config: RunConfig, local_rank: int) -> torch.device:
    if config.on_cpu or config.task == "preflight":  # it looks for its GPU itself, to report a missing one
        return torch.device("cpu")
    if local_rank >= torch.cuda.device_count():
        raise RunFailure(
            f"torch {torch.__version__} sees {torch.cuda.device_count()} GPUs, and gpus_per_node is "
            f"{config.gpus_per_node}. Install a {'ROCm' if config.hw.vendor == 'amd' else 'GPU'} build of torch, "
            "and check the *_VISIBLE_DEVICES variables."
        )
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def _meet(config: RunConfig, address_file: Path, rank: int, timeout: datetime.timedelta) -> dist.Store:
    """Rank 0 listens on a port that the system picks, and leaves its address in the run's folder.

    So two jobs on a node cannot clash, and an inherited MASTER_ADDR does not matter.
    """
    if rank == 0:
        one_node = config.nodes == 1
        listener = socket.create_server(("127.0.0.1" if one_node else "", 0), backlog=config.world_size)
        host, port = "127.0.0.1" if one_node else socket.gethostname(), listener.getsockname()[1]
        store = dist.TCPStore(
            host,
            port,
            is_master=True,
            timeout=timeout,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        address_file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(address_file, f"{host} {port}")
        return store
    deadline = time.monotonic() + timeout.total_seconds()
    # Listing the folder, unlike asking for the file, is not answered from NFS's cache of absent names.
    while address_file not in address_file.parent.glob("*"):
        if time.monotonic() > deadline:
            raise RunFailure(f"Rank 0 left no address in {address_file}. Every node must see the run's folder.")
        time.sleep(0.05)
    host, found_port = address_file.read_text().split()
    return dist.TCPStore(host, int(found_port), timeout=timeout)
