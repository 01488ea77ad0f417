"""Connects a job's ranks to one store, and picks the network interface over which the nodes talk.

Rank 0 listens on a port that the system picks, and leaves its addresses in the run's folder. So two jobs on a
node cannot clash, and an inherited MASTER_ADDR does not matter. A host's name is no guide: Debian resolves it
to 127.0.1.1, and a bridge such as docker0 has the same address on every node.
"""

import contextlib
import datetime
import ipaddress
import json
import os
import socket
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch.distributed as dist

from primus.config.schema import RunConfig
from primus.errors import RunFailure
from primus.io.files import wait_for_file, write_atomically

_LOOPBACK = "127.0.0.1"
_CONNECT_SECONDS = (4, 30)
"""The timeout of each round of connecting. The second is for a server that thousands of ranks call at once."""


def meet(config: RunConfig, address_file: Path, rank: int, timeout: datetime.timedelta) -> dist.Store:
    """Returns the store that all ranks share.

    With several nodes, it also sets GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME, unless the user has set them.
    """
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
    """Returns rank 0's store, and the route to it: rank 0's address and this node's, or None on rank 0's node."""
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
    """Returns this node's IPv4 addresses, each with the name of its interface."""
    stats = psutil.net_if_stats()
    return {
        each.address: name
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family == socket.AF_INET and name in stats and stats[name].isup
    }


def offered_addresses(addresses: Mapping[str, str], environment: Mapping[str, str], *, uses_nccl: bool) -> list[str]:
    """Returns the addresses at which rank 0 may be reached, best first.

    If the user has named interfaces, only their addresses are offered. Otherwise InfiniBand's addresses come first,
    as in RCCL, and then the address of the host's name.
    """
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
    """Returns whether one of RCCL's lists of interfaces or adapters selects that name.

    The entries are prefixes. A leading `^` excludes them, and a leading `=` makes them whole names.
    """
    excludes, listed = pattern.startswith("^"), pattern.removeprefix("^")
    entries = [entry.partition(":")[0] for entry in listed.removeprefix("=").split(",") if entry]
    return (name in entries if listed.startswith("=") else name.startswith(tuple(entries))) != excludes


def reach(addresses: Sequence[str], port: int) -> tuple[str, str] | None:
    """Returns the first of a server's addresses that answers, and the address from which this node reached it."""
    for seconds in _CONNECT_SECONDS:
        pool = ThreadPoolExecutor(len(addresses))
        attempts = [pool.submit(_local_end, address, port, seconds) for address in addresses]
        pool.shutdown(wait=False)
        for address, attempt in zip(addresses, attempts, strict=True):
            if local := attempt.result():
                return address, local
    return None


def _local_end(address: str, port: int, seconds: float) -> str | None:
    with contextlib.suppress(OSError), socket.create_connection((address, port), seconds) as connection:
        return connection.getsockname()[0]
    return None
