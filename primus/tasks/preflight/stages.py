"""Runs the stages of a preflight check on each rank, and finds from their timings which node is at fault."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, NamedTuple

from primus.config.schema import RunConfig
from primus.data.rank_group import RankGroup
from primus.errors import counted
from primus.plan.transfers import LINK_SHARE
from primus.reports.comparison import readable_bytes
from primus.tasks.collectives.bandwidth import MIB, busbw_gb_s, reference_gb_s
from primus.tasks.collectives.messages import of_size
from primus.tasks.collectives.timing import Timer, slowest_of_each_iteration
from primus.tasks.preflight import probes
from primus.tasks.preflight.checks import Check, Facts, Outcome, check_setup, conclusion, some

_PROBES = (
    ("matmul", "matmul_tflops", "TFLOP/s", probes.matmul_tflops),
    ("memory copy", "copy_gb_s", "GB/s", probes.copy_gb_s),
)
_ATTEMPTS = 3
_WARMUP, _ITERATIONS = 2, 8
_STAGES = 4
_DEVICE_FIX = "Look for another process, a power cap or overheating there; if there is none, have the node drained."
_FABRIC_FIX = "Check the links between its GPUs (amd-smi xgmi, or nvidia-smi nvlink -s), and NUMA balancing."
_NETWORK_FIX = "Check the adapters and cables (ibstat), and NCCL_IB_HCA and NCCL_SOCKET_IFNAME."


class Speed(NamedTuple):
    label: str
    node: str
    value: float


@dataclass(frozen=True)
class Exchange:
    """An all_reduce over all the ranks of some nodes."""

    nodes: tuple[str, ...]
    bytes: int
    busbw_gb_s: float
    wrong_on: tuple[str, ...] = ()
    """The nodes where a rank received a wrong value."""

    def with_repeat(self, again: "Exchange") -> "Exchange":
        wrong_on = tuple(dict.fromkeys(self.wrong_on + again.wrong_on))
        return Exchange(self.nodes, self.bytes, max(self.busbw_gb_s, again.busbw_gb_s), wrong_on)


def preflight(config: RunConfig, job: RankGroup, timer: Timer, torch_problem: str | None) -> Iterator[dict[str, Any]]:
    """Runs the stages, and yields the results so far after each, since a broken node may not survive the next."""
    job.progress("checking the set-up", 0, _STAGES)
    ranks = job.gather(probes.facts(config, job, timer.device, torch_problem))
    checks, devices = check_setup(config, ranks), [asdict(each) for each in ranks]
    yield conclusion(config, checks, devices)

    usable = [each for each in ranks if not each.torch_problem]
    job.progress("timing each device", 1, _STAGES)
    for name, key, unit, probe in _PROBES:
        speeds = _device_speeds(config, job, usable, partial(probe, timer.device))
        for each, speed in zip(usable, speeds, strict=True):
            devices[each.rank][key] = speed.value
        skipped = Check(name, "skip", "torch can use no GPU")
        checks.append(check_devices(config, name, unit, speeds) if speeds else skipped)
    yield conclusion(config, checks, devices)

    # Where a rank has no GPU, or another RCCL, the others would wait for it until they timed out.
    blocked = any(check.status == "fail" for check in checks if check.name in ("torch", "versions"))
    if blocked or job.size == 1:
        why = "torch and the versions must pass first" if blocked else "there is one rank"
        checks += [Check(name, "skip", why) for name in ("all_reduce", "within nodes", "between nodes")]
        exchanges: list[Exchange] = []
    else:
        inside, links, whole = _exchanges(config, job, timer, ranks)
        checks.append(check_values(inside, links, whole, job.size))
        checks += [check_inside_nodes(config, inside), check_links(config, links)]
        exchanges = list(dict.fromkeys([*inside, *links, whole]))
    job.progress("checked", _STAGES, _STAGES)
    yield conclusion(config, checks, devices) | {"exchanges": list(map(asdict, exchanges))}


def _device_speeds(
    config: RunConfig, job: RankGroup, usable: Sequence[Facts], probe: Callable[[], float]
) -> list[Speed]:
    """Measures each device. One that looks slow is timed again, so that a passing disturbance does not fail it."""
    best = {each.rank: 0.0 for each in usable}
    doubtful = list(usable)
    for _ in range(_ATTEMPTS):
        # GPUs work at once, as in training. Processes on a CPU take turns, or they would time each other.
        turns = {each.rank: each.index if config.on_cpu else 0 for each in doubtful}
        for turn in sorted(set(turns.values())):
            speeds = job.gather(probe() if turns.get(job.rank) == turn else 0.0)
            best = {rank: max(value, speeds[rank]) for rank, value in best.items()}
        standard = usual(list(best.values()) or [0.0])
        doubtful = [each for each in usable if best[each.rank] < config.preflight.slow_share * standard]
    kind = "process" if config.on_cpu else "GPU"
    return [Speed(f"{each.node} {kind} {each.index}", each.node, best[each.rank]) for each in usable]


def _exchanges(
    config: RunConfig, job: RankGroup, timer: Timer, ranks: Sequence[Facts]
) -> tuple[list[Exchange], list[Exchange], Exchange]:
    """Times an all_reduce within each node, between pairs of nodes, and over all nodes."""
    nodes, size = tuple(dict.fromkeys(each.node for each in ranks)), (4 if config.on_cpu else 256) * MIB

    def time_once(teams: Sequence[tuple[str, ...]]) -> list[Exchange]:
        groups = [[each.rank for each in ranks if each.node in team] for team in teams]
        own = next((group for group in groups if job.rank in group), groups[0])
        message = of_size("all_reduce", "float32", size, len(own))
        samples = job.gather(timer.measure(message, groups, _WARMUP, _ITERATIONS))
        found = []
        for team, group in zip(teams, groups, strict=True):
            seen = {rank: sample for rank in group if (sample := samples[rank])}
            seconds = min(slowest_of_each_iteration(list(seen.values())))
            wrong_on = tuple(dict.fromkeys(ranks[rank].node for rank in seen if seen[rank].wrong))
            found.append(Exchange(team, size, busbw_gb_s("all_reduce", len(group), size, seconds), wrong_on))
        return found

    def at_once(teams: Sequence[tuple[str, ...]]) -> list[Exchange]:
        """Times the teams together, and again while one looks slow. A wrong value from any attempt counts."""
        best = time_once(teams)
        for _ in range(_ATTEMPTS - 1):
            speeds = [each.busbw_gb_s for each in best]
            if min(speeds) < config.preflight.slow_share * usual(speeds):
                best = list(map(Exchange.with_repeat, best, time_once(teams)))
        timer.close_groups()
        return best

    job.progress("timing all_reduce within each node", 2, _STAGES)
    inside = at_once([(node,) for node in nodes]) if len(ranks) > len(nodes) else []
    links = []
    for pairs in pairings(nodes, config.preflight.partners):
        own_pair = next((pair for pair in pairs if ranks[job.rank].node in pair), ("nodes",))
        job.progress(f"timing all_reduce between {' and '.join(own_pair)}", 3, _STAGES)
        links += at_once(pairs)
    if done := [each for each in (*inside, *links) if len(each.nodes) == len(nodes)]:
        return inside, links, done[0]
    job.progress("timing all_reduce over every node", 3, _STAGES)
    return inside, links, at_once([nodes])[0]


def usual(values: Sequence[float]) -> float:
    """Returns the upper quartile, so that the healthy devices set the standard even where most are slow."""
    return sorted(values)[len(values) * 3 // 4]


def check_devices(config: RunConfig, name: str, unit: str, speeds: Sequence[Speed]) -> Check:
    if len(speeds) == 1:
        return Check(name, "pass", f"{speeds[0].value:.3g} {unit}, with no peer to compare")
    return _against(config, name, unit, speeds, usual([each.value for each in speeds]), "its peers'", _DEVICE_FIX)


def check_values(inside: Sequence[Exchange], links: Sequence[Exchange], whole: Exchange, ranks: int) -> Check:
    if not (spoiled := [each for each in (*inside, *links, whole) if each.wrong_on]):
        figure = f"{whole.busbw_gb_s:.3g} GB/s busbw at {readable_bytes(whole.bytes)}"
        return Check("all_reduce", "pass", f"right on all {ranks} ranks; {figure}")
    # A wrong sum reaches every rank of its group, so the smallest groups say most about where it came from.
    by_itself = {node for each in inside for node in each.wrong_on}
    receivers = {node for each in spoiled for node in each.wrong_on}
    with_anyone = {node for node in whole.nodes if links and all(each.wrong_on for each in links if node in each.nodes)}
    narrowed = (each for each in (with_anyone, receivers) if 0 < len(each) < len(whole.nodes))
    if suspects := sorted(by_itself or next(narrowed, set())):
        fix = "Do not train there. Have the node drained, and its GPUs and adapters tested."
        return Check("all_reduce", "fail", f"wrong values on {some(suspects)}", fix, tuple(suspects), avoid=True)
    fix = "Do not train there. Check these nodes again together with others, which shows the one at fault."
    return Check("all_reduce", "fail", f"wrong values between {some(sorted(receivers))}", fix)


def check_inside_nodes(config: RunConfig, inside: Sequence[Exchange]) -> Check:
    name = "within nodes"
    if not inside:
        return Check(name, "skip", "each node has one rank")
    speeds = [Speed(each.nodes[0], each.nodes[0], each.busbw_gb_s) for each in inside]
    peers = usual([each.value for each in speeds])
    healthy = reference_gb_s(config.hw, "all_reduce", config.gpus_per_node, 1, inside[0].bytes) or 0
    whose = f"a healthy {config.hw.name} node's" if healthy > peers else "its peers'"
    return _against(config, name, "GB/s busbw", speeds, max(peers, healthy), whose, _FABRIC_FIX)


def check_links(config: RunConfig, links: Sequence[Exchange]) -> Check:
    name, unit = "between nodes", "GB/s busbw"
    if not links:
        return Check(name, "skip", "there is one node")
    # A slow node slows all its links, so each node is judged by its best one.
    best: dict[str, float] = {}
    for link in links:
        best |= {node: max(best.get(node, 0), link.busbw_gb_s) for node in link.nodes}
    # The median, since the few nodes that share a switch may rightly be faster.
    standard = statistics.median_high(best.values())
    speeds = [Speed(f"the best link of {node}", node, value) for node, value in best.items()]
    of_nodes = _against(config, name, unit, speeds, standard, "its peers'", _NETWORK_FIX)
    if of_nodes.status != "pass":
        return of_nodes

    pairs = {" to ".join(link.nodes): link.busbw_gb_s for link in links}
    if slow := {pair: value for pair, value in pairs.items() if value < config.preflight.slow_share * standard}:
        fix = "Each of these nodes is fast with another, so look at the switches between them."
        detail = _shortfalls(slow, unit, standard, "the other links'")
        return Check(name, _grade(config, min(slow.values()) / standard), detail, fix)
    detail = f"{_spread(list(pairs.values()))} {unit} over {counted(len(links), 'pair')}"
    hw = config.hw
    expected = LINK_SHARE * min(hw.network_gb_s * config.gpus_per_node, hw.link_gb_s or float("inf"))
    if not config.on_cpu and standard < config.preflight.fail_share * expected:
        fix = f"RCCL may be using TCP in place of RDMA. {_NETWORK_FIX} On a slower network, set hw.network_gb_s."
        return Check(name, "warn", f"{detail}; hw.network_gb_s={hw.network_gb_s:g} would give {expected:.3g}", fix)
    return Check(name, "pass", detail)


def pairings(nodes: Sequence[str], partners: int) -> list[list[tuple[str, str]]]:
    """Returns the first rounds of a round-robin tournament: no node is in two pairs at once, and no pair repeats."""
    seats: list[str | None] = [*nodes, *[None] * (len(nodes) % 2)]
    rounds = []
    # With an odd number, each round leaves one node out.
    for _ in range(min(partners + len(nodes) % 2, len(seats) - 1) if len(nodes) > 1 else 0):
        facing = zip(seats[: len(seats) // 2], reversed(seats), strict=False)
        rounds.append([(one, other) for one, other in facing if one and other])
        seats.insert(1, seats.pop())
    return rounds


def _against(
    config: RunConfig, name: str, unit: str, speeds: Sequence[Speed], standard: float, whose: str, fix: str
) -> Check:
    """Compares the speeds with `standard`, and returns a check that names any that are slow."""
    slow = [each for each in speeds if each.value < config.preflight.slow_share * standard]
    if not slow:
        return Check(name, "pass", f"{_spread([each.value for each in speeds])} {unit}")
    detail = _shortfalls({each.label: each.value for each in slow}, unit, standard, whose)
    nodes = tuple(sorted({each.node for each in slow}))
    avoid = config.nodes == 1 or len(slow) < len(speeds)
    return Check(name, _grade(config, min(each.value for each in slow) / standard), detail, fix, nodes, avoid)


def _grade(config: RunConfig, share: float) -> Outcome:
    return "fail" if share < config.preflight.fail_share else "warn"


def _shortfalls(slow: Mapping[str, float], unit: str, standard: float, whose: str) -> str:
    worst_first = sorted(slow, key=slow.__getitem__)
    each = [f"{label} at {slow[label]:.3g} ({slow[label] / standard:.1%})" for label in worst_first]
    return f"slow: {some(each)}, against {whose} {standard:.3g} {unit}"


def _spread(values: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(f"{value:.3g}" for value in (min(values), max(values))))
