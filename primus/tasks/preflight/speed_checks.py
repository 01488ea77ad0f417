"""Judges devices, nodes and links against their peers, and says which node is at fault."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from primus.config.schema import RunConfig
from primus.plan.speed import LINK_SHARE
from primus.runs.comparison import readable_bytes
from primus.tasks.collectives.bandwidth import reference_gb_s
from primus.tasks.preflight.checks import Check, Outcome, some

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


def usual(values: Sequence[float]) -> float:
    """The upper quartile, so that the healthy set the standard even where most are slow."""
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
    detail = f"{_spread(list(pairs.values()))} {unit} over {len(links)} pair{'s' * (len(links) > 1)}"
    hw = config.hw
    expected = LINK_SHARE * min(hw.network_gb_s * config.gpus_per_node, hw.link_gb_s or float("inf"))
    if not config.on_cpu and standard < config.preflight.fail_share * expected:
        fix = f"RCCL may be using TCP in place of RDMA. {_NETWORK_FIX} On a slower network, set hw.network_gb_s."
        return Check(name, "warn", f"{detail}; hw.network_gb_s={hw.network_gb_s:g} would give {expected:.3g}", fix)
    return Check(name, "pass", detail)


def pairings(nodes: Sequence[str], partners: int) -> list[list[tuple[str, str]]]:
    """The first rounds of a round-robin tournament: no node is in two pairs at once, and no pair meets twice."""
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
