"""Joins the ranks into a process group, and gives each its device."""

import datetime
import os
import re
import resource
import socket
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from primus.config.schema import RunConfig
from primus.errors import RunFailure
from primus.hardware.detect import MASKS
from primus.hardware.host import bind_near
from primus.plugins import task_of
from primus.runs.events import announce
from primus.runs.folder import RunFolder
from primus.worker.rendezvous import meet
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
        # On Linux, `ru_maxrss` starts at the peak of the process that started this one.
        if sys.platform == "linux" and (own := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())):
            return int(own[1]) / 2**20
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def join_world(config: RunConfig, folder: RunFolder, attempt: str) -> World:
    rank, size = int(os.environ["RANK"]), config.world_size
    device = _device(config, int(os.environ["LOCAL_RANK"]))
    if config.kernels.bind_numa and device.type == "cuda":
        card: Any = torch.cuda.get_device_properties(device)
        bind_near(f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0")
    # Past the watchdog's limit, so that it is the watchdog that reports a hang.
    timeout = datetime.timedelta(seconds=max(config.train.timeout_seconds, SLOW_WORK_SECONDS) + 60)
    store = meet(config, folder.attempt_dir(attempt) / "address", rank, timeout)
    backend = "gloo" if device.type == "cpu" else "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    world = World(rank, size, device, attempt, timeout, dist.new_group(backend="gloo", timeout=timeout))
    _report_placement(config, folder, world)
    return world


def _device(config: RunConfig, local_rank: int) -> torch.device:
    if config.on_cpu or task_of(config).examines_gpus:  # it looks for its GPU itself, to report a missing one
        return torch.device("cpu")
    if local_rank >= torch.cuda.device_count():
        masks = ", ".join(f"{name}={os.environ[name]}" for name in MASKS if name in os.environ)
        raise RunFailure(
            f"torch {torch.__version__} sees {torch.cuda.device_count()} GPUs, and gpus_per_node is "
            f"{config.gpus_per_node}. Install a {'ROCm' if config.hw.vendor == 'amd' else 'GPU'} build of torch, "
            f"and check the *_VISIBLE_DEVICES variables, which apply one after the other ({masks or 'none is set'})."
        )
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def _unlike_the_plan(config: RunConfig, device: torch.device) -> str | None:
    """A login node cannot see that a cluster's GPUs are partitioned, or of another kind."""
    if device.type != "cuda":
        return None
    card, hw = torch.cuda.get_device_properties(device), config.hw
    arch = card.gcnArchName.partition(":")[0] if torch.version.hip else f"sm{card.major}{card.minor}"
    memory_gib = card.total_memory / 2**30
    if hw.arch in (None, arch) and memory_gib > 0.9 * (hw.memory_gib or 0):
        return None
    return (
        f"{socket.gethostname()} has {card.name} ({arch}, {memory_gib:.0f} GiB), which is not hw={hw.name}: "
        "the plan, MFU and the hardware's variables are for another GPU. Choose the right hw, or hw=generic."
    )


def _report_placement(config: RunConfig, folder: RunFolder, world: World) -> None:
    own = socket.gethostname(), os.environ.get("GLOO_SOCKET_IFNAME"), _unlike_the_plan(config, world.device)
    hosts, interfaces, warnings = zip(*world.gather(own), strict=True)
    if world.rank == 0 and config.nodes > 1:
        names = ", ".join(dict.fromkeys(interfaces))
        announce(folder, f"{len(set(hosts))} nodes are connected over {names}.")
    if world.rank == 0 and (warning := next(filter(None, warnings), None)):
        announce(folder, warning, "warning")
