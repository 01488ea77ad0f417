"""Probes one rank's device, software, network adapters and folder."""

import contextlib
import os
import re
import resource
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from primus.config.schema import RunConfig
from primus.data.rank_group import RankGroup
from primus.hardware import host
from primus.hardware.detect import Gpu, local_gpus, tool_output
from primus.hardware.host import GIB
from primus.plugins import backend_of
from primus.tasks.preflight.checks import Facts
from primus.worker.device import gpu_seen_by_torch
from primus.worker.monitor.versions import software_versions
from primus.worker.rendezvous import selects

_WINDOW_SECONDS, _WINDOWS = 0.05, 3
_VISIBLE_WITHIN_SECONDS = 5
ADAPTERS = Path("/sys/class/infiniband")


def own_device(config: RunConfig) -> tuple[torch.device, str | None]:
    """Returns the rank's device and None, or the CPU and the reason that torch cannot use the GPU."""
    cpu, index = torch.device("cpu"), int(os.environ["LOCAL_RANK"])
    if config.on_cpu:
        return cpu, None
    name, built_for = f"torch {torch.__version__}", _built_for()
    if built_for is None or config.hw.vendor not in (None, built_for):
        return cpu, f"{name} is built for {f'{built_for.upper()} GPUs' if built_for else 'CPUs only'}"
    if not dist.is_nccl_available():
        return cpu, f"{name} is built without RCCL or NCCL"
    if index >= torch.cuda.device_count():
        return cpu, f"{name} sees {torch.cuda.device_count()} GPUs"
    try:
        torch.cuda.set_device(index)
        ones = torch.ones(64, 64, device="cuda")
        total = (ones @ ones).sum().item()
    except RuntimeError as error:  # such as a build with no kernels for this architecture
        return cpu, f"{name} cannot compute on GPU {index}: {str(error).strip().partition(chr(10))[0]}"
    if total != 64**3:
        return cpu, f"{name} multiplies wrongly on GPU {index}"
    return torch.device("cuda", index), None


def facts(config: RunConfig, job: RankGroup, device: torch.device, torch_problem: str | None) -> Facts:
    index, used_gib = int(os.environ["LOCAL_RANK"]), 0.0
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        used_gib = (total - free) / GIB
    verbs = probe_rdma(os.environ)
    return Facts(
        rank=job.rank,
        node=host.node_name(),
        index=index,
        # One rank asks for its node, since the driver's tool is slow.
        gpus=() if config.on_cpu or index else local_gpus() or _gpus_by_torch(),
        used_gib=used_gib,
        torch_problem=torch_problem,
        versions=software_versions(device, backend_of(config).packages, expects_gpu=not config.on_cpu),
        numa_balancing=host.numa_balancing(),
        open_files=host.soft_limit(resource.RLIMIT_NOFILE),
        locked_bytes=host.soft_limit(resource.RLIMIT_MEMLOCK),
        has_rdma=verbs.has_adapters,
        folder_problem=folder_problem(config.folder, job),
        tcp_fallback=verbs.fallback,
        rdma_doubt=verbs.doubt,
    )


def folder_problem(folder: Path, job: RankGroup) -> str | None:
    """Returns what is wrong with the run's folder on this rank, or None.

    Each rank writes a file and looks for rank 0's, since a node may have a folder of its own at the same path.
    """
    token, problem = job.gather(os.urandom(8).hex())[0], None
    mine, first = (folder / f".preflight-{token}-{rank}" for rank in (job.rank, 0))
    try:
        with mine.open("wb") as file:
            file.write(os.urandom(4096))
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        problem = f"cannot write in it ({error.strerror})"
    first_wrote = job.gather(problem)[0] is None
    deadline = time.monotonic() + _VISIBLE_WITHIN_SECONDS
    while first_wrote and not problem and first not in folder.glob(".preflight-*"):
        problem = "does not see what the first node wrote in it" if time.monotonic() > deadline else None
        time.sleep(0.1)
    job.gather(None)
    with contextlib.suppress(OSError):
        mine.unlink()
    return problem


def matmul_tflops(device: torch.device) -> float:
    side, dtype = (8192, torch.bfloat16) if device.type == "cuda" else (384, torch.float32)
    left, right, product = torch.randn(3, side, side, dtype=dtype, device=device)
    return 2 * side**3 * _calls_per_second(lambda: torch.mm(left, right, out=product), device) / 1e12


def copy_gb_s(device: torch.device) -> float:
    """Measures memory bandwidth, as bytes read and written, on buffers too large for the device's cache."""
    size = 2**29 if device.type == "cuda" else 2**26
    source, target = torch.ones(2, size // 4, device=device)
    return 2 * size * _calls_per_second(lambda: target.copy_(source), device) / 1e9


def _calls_per_second(call: Callable[[], object], device: torch.device) -> float:
    """Returns the call's rate in the best of a few windows, since other work only ever makes a device look slower."""

    def window() -> float:
        calls, started = 0, time.perf_counter()
        while (seconds := time.perf_counter() - started) < _WINDOW_SECONDS or not calls:
            call()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            calls += 1
        return calls / seconds

    window()  # the first call picks and loads a kernel
    return max(window() for _ in range(_WINDOWS))


def _built_for() -> str | None:
    return "amd" if torch.version.hip else "nvidia" if torch.version.cuda else None


def _gpus_by_torch() -> tuple[Gpu, ...]:
    """Lists the GPUs through torch, for a container that lacks the driver's tools."""
    with contextlib.suppress(RuntimeError):
        return tuple(map(gpu_seen_by_torch, range(torch.cuda.device_count())))
    return ()


@dataclass(frozen=True)
class Rdma:
    has_adapters: bool
    fallback: str | None = None
    """The reason that RCCL would use TCP although the node has adapters."""
    doubt: str | None = None


def probe_rdma(environment: Mapping[str, str]) -> Rdma:
    """Finds out whether RCCL would use the node's RDMA adapters. Where it cannot, it silently falls back to TCP.

    The kernel lists the adapters, but RCCL needs a verbs provider that matches the host's driver. In a container that
    provider is the image's, so only a verbs program that runs beside the rank can tell.
    """
    return judge_rdma(sorted(path.name for path in ADAPTERS.glob("*")), tool_output("ibv_devinfo"), environment)


def judge_rdma(adapters: Sequence[str], devinfo: str | None, environment: Mapping[str, str]) -> Rdma:
    """Judges the kernel's `adapters` by `devinfo`, which is the output of `ibv_devinfo`, or None if that is missing."""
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
