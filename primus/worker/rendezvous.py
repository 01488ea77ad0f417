"""How the ranks find rank 0, and the interface that gloo and RCCL then use.

Rank 0 listens on a port that the system picks, and leaves its addresses in the run's folder. So two jobs on a
node cannot clash, and an inherited MASTER_ADDR does not matter.
"""

import datetime
import json
import os
import socket
import time
from pathlib import Path
from typing import Any

import torch.distributed as dist

from primus.config.schema import RunConfig
from primus.errors import RunFailure
from primus.hardware.network import local_addresses, offered_addresses, reach
from primus.runs.files import write_atomically

_LOOPBACK = "127.0.0.1"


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
    store.set(f"reached/{rank}", route[0] if route else "")
    # The ranks of rank 0's node learn from the others which of its addresses they came in by.
    reached = (store.get(f"reached/{other}").decode() for other in range(config.world_size))
    interface = interfaces[route[1] if route else next(filter(None, reached), offered[0])]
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
    deadline = time.monotonic() + timeout.total_seconds()
    # Listing the folder, unlike asking for the file, is not answered from NFS's cache of absent names.
    while address_file not in address_file.parent.glob("*"):
        if time.monotonic() > deadline:
            raise RunFailure(f"Rank 0 left no address in {address_file}. Every node must see the run's folder.")
        time.sleep(0.05)
    return json.loads(address_file.read_bytes())
