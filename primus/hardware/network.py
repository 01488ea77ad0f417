"""Finds the network interface on which a job's nodes reach one another.

A host's own name is no guide: Debian resolves it to 127.0.1.1, and a bridge such as docker0 has the same
address on every node.
"""

import contextlib
import ipaddress
import socket
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import psutil

from primus.errors import RunFailure

_CONNECT_SECONDS = (4, 30)
"""A second, patient round is for a server that thousands of ranks call at once."""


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
    return sorted(
        addresses,
        key=lambda each: (
            ipaddress.ip_address(each).is_loopback,
            not addresses[each].startswith("ib"),
            each != by_name,
        ),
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
