"""Joins the ranks into a process group, and gives them the few collectives that Primus itself needs."""

import datetime
import os
import re
import resource
import socket
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from primus.config.schema import RunConfig
from primus.errors import RunFailure
from primus.hardware.host import open_files_needed, soft_limit
from primus.plugins import task_of
from primus.runs.events import announce
from primus.runs.folder import RunFolder
from primus.worker.device import claim_device, unlike_the_plan
from primus.worker.rendezvous import meet
from primus.worker.watchdog import SLOW_WORK_SECONDS

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """This rank's place among all ranks of the job. Every rank must call each collective method."""

    rank: int
    size: int
    device: torch.device
    attempt: str
    timeout: datetime.timedelta
    control: dist.ProcessGroup
    """A gloo group, so that agreeing on something never waits for a GPU. Its collectives use rings and trees."""

    @cached_property
    def star(self) -> dist.ProcessGroup:
        """A gloo group for what goes straight to or from rank 0, which therefore connects to every rank.

        A checkpoint that is being written uses this group, so wait for the save before you use it.
        """
        return dist.new_group(backend="gloo", timeout=self.timeout)

    def collect(self, value: T) -> list[T]:
        """Returns every rank's value on rank 0, and an empty list on the other ranks."""
        values = [value] * self.size if self.rank == 0 else []
        dist.gather_object(value, values or None, 0, self.star)
        return values

    def scatter(self, values: list[T]) -> T:
        """Returns this rank's entry of rank 0's list."""
        received: list[Any] = [None]
        dist.scatter_object_list(received, values if self.rank == 0 else None, 0, self.star)
        return received[0]

    def gather(self, value: T) -> list[T]:
        """Returns every rank's value, on every rank."""
        values = [value] * self.size
        dist.all_gather_object(values, value, group=self.control)
        return values

    def highest(self, *values: float) -> list[float]:
        """Returns the maximum of each value over the ranks.

        Like `from_each`, it runs on the device: steps call it, and gloo's ring takes as many hops as there are ranks.
        """
        dist.all_reduce(tensor := torch.tensor(values, dtype=torch.float64, device=self.device), dist.ReduceOp.MAX)
        return tensor.tolist()

    def from_each(self, *values: float) -> list[list[float]]:
        """Returns a row of values from each rank."""
        table = torch.zeros(self.size, len(values), device=self.device)
        table[self.rank] = torch.tensor(values)
        dist.all_reduce(table)
        return table.tolist()

    def barrier(self) -> None:
        dist.barrier(self.control)

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def forget_peak_memory(self) -> None:
        """Resets a GPU's peak memory, so that it measures only what comes next."""
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self.device)

    def peak_memory_gib(self) -> float:
        """Returns the most that the allocator has reserved on a GPU, or the process's peak resident memory on a CPU."""
        if self.device.type == "cuda":
            return torch.cuda.max_memory_reserved(self.device) / 2**30
        # On Linux, `ru_maxrss` starts at the peak of the process that started this one.
        if sys.platform == "linux" and (peak := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())):
            return int(peak[1]) / 2**20
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def join_world(config: RunConfig, folder: RunFolder, attempt: str) -> World:
    rank, size = int(os.environ["RANK"]), config.world_size
    device = claim_device(config, int(os.environ["LOCAL_RANK"]))
    # This is past the watchdog's limit, so that the watchdog is the first to report a hang.
    timeout = datetime.timedelta(seconds=max(config.train.timeout_seconds, SLOW_WORK_SECONDS) + 60)
    if task_of(config).mirrors:
        task_of(config).mirror_other_ranks(config, timeout)
        control = dist.new_group()
    else:
        _require_open_files(size)
        # Gloo then connects two ranks when they first talk. A CPU pipeline's sends must not wait for that.
        os.environ.setdefault("TORCH_GLOO_LAZY_INIT", "0" if config.on_cpu and config.parallelism.pp > 1 else "1")
        store = meet(config, folder.attempt_dir(attempt) / "address", rank, timeout)
        backend = "gloo" if device.type == "cpu" else "cpu:gloo,cuda:nccl"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        control = dist.new_group(backend="gloo", timeout=timeout)
    world = World(rank, size, device, attempt, timeout, control)
    _report_placement(config, folder, world)
    return world


def _require_open_files(ranks: int) -> None:
    limit, needed = soft_limit(resource.RLIMIT_NOFILE), open_files_needed(ranks)
    if os.environ["RANK"] == "0" and limit and limit < needed:
        raise RunFailure(
            f"rank 0 of {ranks:,} needs about {needed:,} open files, and {socket.gethostname()}'s hard limit is "
            f"{limit:,}. Raise `ulimit -Hn` where the job is submitted, or have it raised for Slurm's jobs."
        )


def _report_placement(config: RunConfig, folder: RunFolder, world: World) -> None:
    """Tells the user which interfaces connect the nodes, and warns of a GPU that is not the planned one."""
    here = socket.gethostname(), os.environ.get("GLOO_SOCKET_IFNAME"), unlike_the_plan(config, world.device)
    hosts, interfaces, warnings = zip(*world.gather(here), strict=True)
    if world.rank == 0 and config.nodes > 1 and not task_of(config).mirrors:
        names = ", ".join(dict.fromkeys(interfaces))
        announce(folder, f"{len(set(hosts))} nodes are connected over {names}.")
    if world.rank == 0 and (warning := next(filter(None, warnings), None)):
        announce(folder, warning, "warning")
