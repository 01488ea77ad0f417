"""Whether RCCL would use a node's RDMA adapters. Where it cannot, it falls back to TCP and says nothing.

The kernel lists the adapters, but RCCL needs a verbs provider that matches the host's driver. In a container
that provider is the image's, so only a verbs program that runs beside the rank can tell.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from primus.hardware.detect import tool_output
from primus.hardware.network import selects

ADAPTERS = Path("/sys/class/infiniband")


@dataclass(frozen=True)
class Rdma:
    has_adapters: bool
    fallback: str | None = None
    """Why RCCL would use TCP in spite of them."""
    doubt: str | None = None


def probe(environment: Mapping[str, str]) -> Rdma:
    return judge(sorted(path.name for path in ADAPTERS.glob("*")), tool_output("ibv_devinfo"), environment)


def judge(adapters: Sequence[str], devinfo: str | None, environment: Mapping[str, str]) -> Rdma:
    """`adapters` are the kernel's, and `devinfo` is what `ibv_devinfo` prints, or None without it."""
    sections = re.findall(r"^hca_id:\s*(\S+)(.*?)(?=^hca_id:|\Z)", devinfo or "", re.MULTILINE | re.DOTALL)
    active = [name for name, ports in sections if "PORT_ACTIVE" in ports]
    if not (adapters or sections):
        return Rdma(has_adapters=False)
    for name, off in (("NCCL_IB_DISABLE", "1"), ("NCCL_NET", "socket")):
        if environment.get(name, "").lower() == off:
            return Rdma(True, doubt=f"{name}={environment[name]} makes RCCL use TCP")
    if devinfo is None:
        return Rdma(True, doubt="ibv_devinfo is not installed, so the verbs provider is unchecked")
    unusable = [name for name in adapters if name not in dict(sections)]
    no_provider = f"the verbs library cannot open {', '.join(unusable)}"
    if not active:
        return Rdma(True, no_provider if unusable else f"no port of {', '.join(dict(sections))} is active")
    if (wanted := environment.get("NCCL_IB_HCA")) and not any(selects(wanted, name) for name in active):
        return Rdma(True, f"NCCL_IB_HCA={wanted} selects none of the working adapters ({', '.join(active)})")
    missed = [name for name in unusable if not wanted or selects(wanted, name)]
    return Rdma(True, doubt=no_provider if missed else None)
