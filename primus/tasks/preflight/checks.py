"""Judges how the nodes are set up: their GPUs, software, limits and shared folder."""

import shlex
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from primus.config.schema import RunConfig
from primus.hardware.detect import Gpu
from primus.hardware.host import open_files_needed
from primus.hardware.match import could_be, describe
from primus.reports.comparison import readable_bytes
from primus.runs.events import RankError

Outcome = Literal["pass", "warn", "fail", "skip"]
_NAMED_AT_MOST = 8
MIN_OPEN_FILES = 4096
"""A rank holds sockets to its peers in each of its groups, and the usual 1024 runs out on a large job."""
MIN_LOCKED_BYTES = 2**30
_MEMORY_SHARE = 0.95
_IDLE_GIB = 4.0
"""The most that the ranks' own contexts and the driver take of an idle GPU."""
_OF_THE_HOST = ("kernel", "driver")


@dataclass(frozen=True)
class Check:
    """The outcome of one preflight check."""

    name: str
    status: Outcome
    detail: str
    fix: str | None = None
    nodes: tuple[str, ...] = ()
    """The nodes that have the problem."""
    avoid: bool = False
    """Whether a job would be better off without those nodes. It would not, if every node has the same setting."""


def some(names: Sequence[str], separator: str = ", ") -> str:
    """Joins the first few names, and counts the rest."""
    rest = len(names) - _NAMED_AT_MOST
    return separator.join(names[:_NAMED_AT_MOST]) + (f" and {rest} more" if rest > 0 else "")


def by_problem(problems: Mapping[str, str]) -> str:
    """Describes each node's problem, and names the nodes that have the same one together."""
    alike = {text: [node for node in problems if problems[node] == text] for text in dict.fromkeys(problems.values())}
    return some([f"{some(nodes)}: {text}" for text, nodes in alike.items()], "; ")


def exclusion(config: RunConfig, nodes: Sequence[str]) -> str | None:
    """Returns the `launcher.exclude` override, quoted for a shell, that adds these nodes to the excluded ones."""
    if not nodes or config.runs_here:
        return None
    return shlex.quote("launcher.exclude=" + ",".join(filter(None, [config.launcher.exclude, *nodes])))


def broken_nodes(config: RunConfig, document: Mapping[str, Any], errors: Sequence[RankError]) -> list[str]:
    """Returns the nodes where ranks died or hung before the checks were done, or none if that is every node."""
    names = {each["rank"]: each["node"] for each in document.get("devices", [])}
    first = [each for each in errors[:1] if "waited for the other ranks" not in each.message]
    nodes = {names.get(each.rank, each.host) for each in [each for each in errors if each.is_cause] or first}
    return sorted(nodes) if len(nodes) < config.nodes else []


def conclusion(config: RunConfig, checks: Sequence[Check], devices: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Sums up the checks, and returns the document that `preflight.json` holds."""
    statuses = {check.status for check in checks}
    verdict = next(status for status in ("fail", "warn", "pass") if status in statuses)
    avoid = sorted({node for check in checks if check.avoid for node in check.nodes})
    worst = [each.name + (f" on {some(each.nodes)}" if each.nodes else "") for each in checks if each.status == verdict]
    exclude = exclusion(config, avoid)
    explanation = f"{len(worst)} checks passed" if verdict == "pass" else "; ".join(worst)
    advice = f". Avoid {'it' if len(avoid) == 1 else 'them'} with {exclude}" if exclude else ""
    return {
        "task": "preflight",
        "verdict": verdict,
        "explanation": explanation + advice,
        "bad_nodes": avoid,
        "exclude": exclude,
        "checks": [asdict(check) for check in checks],
        "devices": list(devices),
    }


@dataclass(frozen=True)
class Facts:
    """What one rank has found out about its node."""

    rank: int
    node: str
    index: int
    """The rank's number within its node."""
    gpus: tuple[Gpu, ...]
    """All of the node's GPUs. Only its first rank lists them."""
    used_gib: float
    torch_problem: str | None
    versions: dict[str, str]
    numa_balancing: bool
    open_files: int | None
    locked_bytes: int | None
    has_rdma: bool
    folder_problem: str | None
    tcp_fallback: str | None = None
    """Why RCCL would not use the node's RDMA adapters."""
    rdma_doubt: str | None = None


def check_setup(config: RunConfig, ranks: Sequence[Facts]) -> list[Check]:
    checks = (_gpus, _gpu_memory, _torch, _versions, _numa, _open_files, _locked_memory, _rdma, _folder)
    return [check(config, ranks) for check in checks]


def _trouble(
    name: str, status: Outcome, ranks: Sequence[Facts], problem: Callable[[Facts], str | None], fix: str
) -> Check | None:
    """Returns a check with this status if `problem` finds one on any rank, and otherwise None."""
    problems = {each.node: text for each in reversed(ranks) if (text := problem(each))}
    if not problems:
        return None
    problems = dict(sorted(problems.items()))
    avoid = status == "fail" and len(problems) < len({each.node for each in ranks})
    return Check(name, status, by_problem(problems), fix, tuple(problems), avoid)


def _cards(rank: Facts) -> Sequence[Gpu]:
    """Returns the node's GPUs without an integrated one, unless it has no other."""
    return [gpu for gpu in rank.gpus if not gpu.integrated] or rank.gpus


def _gpus(config: RunConfig, ranks: Sequence[Facts]) -> Check:
    hw, wanted = config.hw, config.gpus_per_node
    if config.on_cpu:
        return Check("GPUs", "skip", "hw=cpu uses none")

    def problem(each: Facts) -> str | None:
        cards = _cards(each)
        right = len(cards) >= wanted and all(could_be(hw, gpu) for gpu in cards)
        return None if right or each.index else f"found {describe(each.gpus)}, not {wanted} x {hw.name}"

    tool = "nvidia-smi" if hw.vendor == "nvidia" else "rocminfo"
    fix = f"Check hw, gpus_per_node and the *_VISIBLE_DEVICES variables. If {tool} lacks a GPU too, reboot the node."
    return _trouble("GPUs", "fail", ranks, problem, fix) or Check("GPUs", "pass", describe(ranks[0].gpus))


def _gpu_memory(config: RunConfig, ranks: Sequence[Facts]) -> Check:
    name, expected = "GPU memory", config.hw.memory_gib or 0
    if not (sizes := [gpu.memory_gib for each in ranks for gpu in _cards(each)]):
        return Check(name, "skip", "there is no GPU")

    def small(each: Facts) -> str | None:
        least = min((gpu.memory_gib for gpu in _cards(each)), default=expected)
        return f"a GPU has {least:.0f} GiB, not {expected:.0f}" if least < _MEMORY_SHARE * expected else None

    def taken(each: Facts) -> str | None:
        return f"{each.used_gib:.0f} GiB of GPU {each.index} is in use" if each.used_gib > _IDLE_GIB else None

    return (
        _trouble(name, "fail", ranks, small, "Undo the GPU's partitioning, or set hw.memory_gib to what it has.")
        or _trouble(name, "warn", ranks, taken, "End the process that holds it; amd-smi or nvidia-smi lists it.")
        or Check(name, "pass", f"{min(sizes):.0f} GiB each, and free")
    )


def _torch(config: RunConfig, ranks: Sequence[Facts]) -> Check:
    build = "CUDA" if config.hw.vendor == "nvidia" else "ROCm"
    fix = (
        f"Install a {build} build of torch for {config.hw.arch or 'this GPU'}, or use a container that has one; "
        "and check the *_VISIBLE_DEVICES variables."
    )
    fine = f"{ranks[0].versions['torch']}, over {'gloo' if config.on_cpu else 'RCCL' if build == 'ROCm' else 'NCCL'}"
    return _trouble("torch", "fail", ranks, lambda each: each.torch_problem, fix) or Check("torch", "pass", fine)


def _versions(config: RunConfig, ranks: Sequence[Facts]) -> Check:
    # A rank that cannot use its GPU has failed already, and cannot say which RCCL it has.
    ranks = [each for each in ranks if not each.torch_problem] or ranks
    names = list(dict.fromkeys(name for each in ranks for name in each.versions))
    # In a tie, the first node's counts as the usual one.
    usual = {name: Counter(each.versions.get(name) for each in ranks).most_common(1)[0][0] for name in names}

    def odd(each: Facts, *, of_host: bool) -> str:
        return ", ".join(
            f"{name} is {each.versions.get(name, 'missing')} (elsewhere {usual[name] or 'missing'})"
            for name in names
            if (name in _OF_THE_HOST) == of_host and each.versions.get(name) != usual[name]
        )

    one_image = "Give every node the same Python environment (launcher.python), or use a container."
    one_driver = "Ask for the same kernel and GPU driver on every node."
    return (
        _trouble("versions", "fail", ranks, lambda each: odd(each, of_host=False), one_image)
        or _trouble("versions", "warn", ranks, lambda each: odd(each, of_host=True), one_driver)
        or Check("versions", "pass", ", ".join(f"{name} {usual[name]}" for name in names if name != "kernel"))
    )


def _numa(config: RunConfig, ranks: Sequence[Facts]) -> Check:
    name, fix = "NUMA balancing", "It stalls GPUs while it moves pages. As root: sysctl -w kernel.numa_balancing=0"
    found = _trouble(name, "warn", ranks, lambda each: "on" if each.numa_balancing else None, fix)
    if found and config.on_cpu:
        return Check(name, "pass", f"{found.detail}, which matters only to GPUs")
    return found or Check(name, "pass", "off")


def _open_files(config: RunConfig, ranks: Sequence[Facts]) -> Check:
    needed = max(MIN_OPEN_FILES, open_files_needed(config.world_size))

    def problem(each: Facts) -> str | None:
        few = each.open_files is not None and each.open_files < needed
        return f"at most {each.open_files}" if few else None

    fix = f"A large job needs {needed} or more. {_raise_limit(config, '-n 65536', 'nofile')}"
    least = min((each.open_files for each in ranks if each.open_files is not None), default=None)
    fine = Check("open files", "pass", "no limit" if least is None else f"up to {least:,}")
    return _trouble("open files", "warn", ranks, problem, fix) or fine


def _locked_memory(config: RunConfig, ranks: Sequence[Facts]) -> Check:
    name = "locked memory"
    least = min((each.locked_bytes for each in ranks if each.locked_bytes is not None), default=None)
    if least is None or least >= MIN_LOCKED_BYTES or config.on_cpu:
        limit = "no limit" if least is None else f"up to {readable_bytes(least)}"
        return Check(name, "pass", f"{limit}; gloo locks none" if config.on_cpu else limit)

    def problem(each: Facts) -> str | None:
        little = each.locked_bytes is not None and each.locked_bytes < MIN_LOCKED_BYTES
        return f"at most {readable_bytes(each.locked_bytes or 0)}" if little else None

    needs_rdma = config.nodes > 1 and any(each.has_rdma and problem(each) for each in ranks)
    fix = f"RDMA between nodes locks its buffers. {_raise_limit(config, '-l unlimited', 'memlock')}"
    found = _trouble(name, "fail" if needs_rdma else "warn", ranks, problem, fix)
    assert found
    return found


def _rdma(config: RunConfig, ranks: Sequence[Facts]) -> Check:
    name = "RDMA"
    if config.on_cpu:
        return Check(name, "skip", "gloo uses TCP")
    if not (equipped := {each.node for each in ranks if each.has_rdma}):
        if config.nodes == 1:
            return Check(name, "skip", "there is no adapter, and one node needs none")
        return Check(name, "warn", "no node has an adapter, so RCCL uses TCP", "Keep a job to one node if it fits.")

    def fallback(each: Facts) -> str | None:
        why = each.tcp_fallback if each.node in equipped else "there is no RDMA adapter"
        return why and f"RCCL would fall back to TCP, since {why}"

    where = "the node" if config.container.name == "none" else "the image"
    fix = (
        f"ibv_devinfo in {where} must list an active port. Install ibverbs-utils there, with the verbs provider that "
        "matches the host's driver (Broadcom's libbnxt_re, Pollara's libionic), and check the NCCL_IB_* variables."
    )
    return (
        _trouble(name, "fail" if config.nodes > 1 else "warn", ranks, fallback, fix)
        or _trouble(name, "warn", ranks, lambda each: each.rdma_doubt, fix)
        or Check(name, "pass", "every node has an active port")
    )


def _raise_limit(config: RunConfig, flags: str, item: str) -> str:
    how = f"Run `ulimit {flags}` first" if config.runs_here else f"Add launcher.setup='ulimit {flags}'"
    return f"{how}; if that is not allowed, ask for a higher {item} limit."


def _folder(config: RunConfig, ranks: Sequence[Facts]) -> Check:
    fix = "Choose a run.dir on a file system that every node mounts and can write, and that has room."
    found = _trouble("run folder", "fail", ranks, lambda each: each.folder_problem, fix)
    return found or Check("run folder", "pass", "every rank can write in it")
