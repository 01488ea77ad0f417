"""Joins the ranks into a process group, and gives each its device and network interface.

Rank 0 listens on a port that the system picks, and leaves its addresses in the run's folder. So two jobs on a
node cannot clash, and an inherited MASTER_ADDR does not matter. A host's own name is no guide: Debian resolves it
to 127.0.1.1, and a bridge such as docker0 has the same address on every node.
"""

import contextlib
import datetime
import ipaddress
import json
import os
import re
import resource
import socket
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from primus.config.schema import RunConfig
from primus.errors import RunFailure
from primus.hardware.detect import MASKS, Gpu
from primus.hardware.host import bind_near, open_files_needed, soft_limit
from primus.io.files import wait_for_file, write_atomically
from primus.plugins import task_of
from primus.runs.events import announce
from primus.runs.folder import RunFolder
from primus.worker.mirror import join_mirror
from primus.worker.rank import SLOW_WORK_SECONDS

T = TypeVar("T")
_LOOPBACK = "127.0.0.1"
_CONNECT_SECONDS = (4, 30)
"""A second, patient round is for a server that thousands of ranks call at once."""


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device
    attempt: str
    timeout: datetime.timedelta
    control: dist.ProcessGroup
    """Over gloo, so that agreeing on something never waits for a GPU. Its collectives use rings and trees."""

    @cached_property
    def star(self) -> dist.ProcessGroup:
        """For what goes straight to or from rank 0, which so connects to every rank. A save in flight is using it."""
        return dist.new_group(backend="gloo", timeout=self.timeout)

    def collect(self, value: T) -> list[T]:
        """Every rank's on rank 0, and none on the others."""
        values = [value] * self.size if self.rank == 0 else []
        dist.gather_object(value, values or None, 0, self.star)
        return values

    def scatter(self, values: list[T]) -> T:
        """This rank's, of those that rank 0 gives."""
        own: list[Any] = [None]
        dist.scatter_object_list(own, values if self.rank == 0 else None, 0, self.star)
        return own[0]

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        dist.all_gather_object(values, value, group=self.control)
        return values

    def highest(self, *values: float) -> list[float]:
        """On the device, like `from_each`: steps call them, and gloo's ring takes as many hops as there are ranks."""
        dist.all_reduce(tensor := torch.tensor(values, dtype=torch.float64, device=self.device), dist.ReduceOp.MAX)
        return tensor.tolist()

    def from_each(self, *values: float) -> list[list[float]]:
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
    if task_of(config).mirrors:
        join_mirror(size, timeout, like_gloo=device.type == "cpu")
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


def gpu_seen_by_torch(index: int) -> Gpu:
    card = torch.cuda.get_device_properties(index)
    arch = card.gcnArchName.partition(":")[0] if torch.version.hip else f"sm{card.major}{card.minor}"
    return Gpu("amd" if torch.version.hip else "nvidia", card.name, arch, card.total_memory / 2**30)


def unlike_the_plan(config: RunConfig, device: torch.device) -> str | None:
    """A login node cannot see that a cluster's GPUs are partitioned, or of another kind."""
    if device.type != "cuda":
        return None
    gpu, hw = gpu_seen_by_torch(device.index), config.hw
    if hw.arch in (None, gpu.arch) and gpu.memory_gib > 0.9 * (hw.memory_gib or 0):
        return None
    return (
        f"{socket.gethostname()} has {gpu.product} ({gpu.arch}, {gpu.memory_gib:.0f} GiB), which is not hw={hw.name}: "
        "the plan, MFU and the hardware's variables are for another GPU. Choose the right hw, or hw=generic."
    )


def _report_placement(config: RunConfig, folder: RunFolder, world: World) -> None:
    own = socket.gethostname(), os.environ.get("GLOO_SOCKET_IFNAME"), unlike_the_plan(config, world.device)
    hosts, interfaces, warnings = zip(*world.gather(own), strict=True)
    if world.rank == 0 and config.nodes > 1 and not task_of(config).mirrors:
        names = ", ".join(dict.fromkeys(interfaces))
        announce(folder, f"{len(set(hosts))} nodes are connected over {names}.")
    if world.rank == 0 and (warning := next(filter(None, warnings), None)):
        announce(folder, warning, "warning")


def meet(config: RunConfig, address_file: Path, rank: int, timeout: datetime.timedelta) -> dist.Store:
    """Between nodes, it also sets whichever of GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME the user has not."""
    if config.nodes == 1:
        if rank == 0:
            return _listen(config, address_file, [_LOOPBACK], timeout)
        return dist.TCPStore(_LOOPBACK, _read(address_file, timeout)["port"], timeout=timeout)

    interfaces = local_addresses()
    offered = offered_addresses(interfaces, os.environ, uses_nccl=not config.on_cpu)
    if rank == 0:
        store, route = _listen(config, address_file, offered, timeout), None
    else:
        store, route = _connect(_read(address_file, timeout), interfaces, timeout)
    if route:
        store.set("reached", route[0])
    if store.add("arrived", 1) == config.world_size:
        store.set("all arrived", "")
    store.wait(["all arrived"])
    # The ranks of rank 0's node learn from the others which of its addresses they came in by.
    interface = interfaces[route[1] if route else store.compare_set("reached", "", offered[0]).decode()]
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ.get("GLOO_SOCKET_IFNAME") or interface
    os.environ["NCCL_SOCKET_IFNAME"] = os.environ.get("NCCL_SOCKET_IFNAME") or f"={interface}"
    return store


def _listen(config: RunConfig, address_file: Path, addresses: list[str], timeout: datetime.timedelta) -> dist.Store:
    listener = socket.create_server((_LOOPBACK if addresses == [_LOOPBACK] else "", 0), backlog=2 * config.world_size)
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        _LOOPBACK, port, is_master=True, timeout=timeout, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    address_file.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(address_file, json.dumps({"host": socket.gethostname(), "addresses": addresses, "port": port}))
    return store


def _connect(
    server: dict[str, Any], interfaces: dict[str, str], timeout: datetime.timedelta
) -> tuple[dist.Store, tuple[str, str] | None]:
    """With rank 0's address and this node's, unless this is rank 0's node."""
    foreign = [address for address in server["addresses"] if address not in interfaces]
    if not (route := reach(foreign or [_LOOPBACK], server["port"])):
        raise RunFailure(
            f"cannot reach rank 0 on {server['host']}, at port {server['port']} of "
            f"{', '.join(foreign or server['addresses'])}. Check the firewall between the nodes, and that "
            "GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME, if set, name an interface that joins them."
        )
    return dist.TCPStore(route[0], server["port"], timeout=timeout), route if foreign else None


def _read(address_file: Path, timeout: datetime.timedelta) -> dict[str, Any]:
    if not wait_for_file(address_file, timeout.total_seconds()):
        raise RunFailure(f"Rank 0 left no address in {address_file}. Every node must see the run's folder.")
    return json.loads(address_file.read_bytes())


def local_addresses() -> dict[str, str]:
    """The interface of each of this node's IPv4 addresses."""
    stats = psutil.net_if_stats()
    return {
        each.address: name
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family == socket.AF_INET and name in stats and stats[name].isup
    }


def offered_addresses(addresses: Mapping[str, str], environment: Mapping[str, str], *, uses_nccl: bool) -> list[str]:
    """Those on the interfaces that the user named. Otherwise InfiniBand's first, as in RCCL, then the host name's."""
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        if not (pattern := environment.get(variable)):
            continue
        is_gloo = variable.startswith("GLOO")
        if named := [each for each, name in addresses.items() if selects("=" + pattern if is_gloo else pattern, name)]:
            return named
        if is_gloo or uses_nccl:
            raise RunFailure(
                f"{variable}={pattern} names no interface with an IPv4 address on {socket.gethostname()}, which has "
                f"{', '.join(dict.fromkeys(addresses.values()))}. Name one of those, or leave it unset."
            )
    by_name = None
    with contextlib.suppress(OSError):
        by_name = socket.gethostbyname(socket.gethostname())
    is_loopback = {each: ipaddress.ip_address(each).is_loopback for each in addresses}
    return sorted(
        addresses, key=lambda each: (is_loopback[each], not addresses[each].startswith("ib"), each != by_name)
    )


def selects(pattern: str, name: str) -> bool:
    """RCCL's lists of interfaces and adapters hold prefixes. A leading `^` excludes them, and `=` wants whole names."""
    excludes, listed = pattern.startswith("^"), pattern.removeprefix("^")
    entries = [entry.partition(":")[0] for entry in listed.removeprefix("=").split(",") if entry]
    return (name in entries if listed.startswith("=") else name.startswith(tuple(entries))) != excludes


def reach(addresses: Sequence[str], port: int) -> tuple[str, str] | None:
    """The first of a server's addresses that answers, and this node's address on the way there."""
    for seconds in _CONNECT_SECONDS:
        pool = ThreadPoolExecutor(len(addresses))
        attempts = [pool.submit(_own_end, address, port, seconds) for address in addresses]
        pool.shutdown(wait=False)
        for address, attempt in zip(addresses, attempts, strict=True):
            if own := attempt.result():
                return address, own
    return None


def _own_end(address: str, port: int, seconds: float) -> str | None:
    with contextlib.suppress(OSError), socket.create_connection((address, port), seconds) as connection:
        return connection.getsockname()[0]
    return None
