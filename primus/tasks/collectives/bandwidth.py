"""Computes a message's bandwidth from its size and time, by rccl-tests' formulas, and judges it."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from primus.config.schema.machine import Hardware
from primus.reports.comparison import readable_bytes
from primus.tasks.collectives.messages import SHARDED

MIB = 2**20
JUDGED_FROM_BYTES = 16 * MIB
"""The smallest message that is judged. A smaller one mostly times the call's start, and not the links."""
_SHARE_OF_ALL_REDUCE = {"all_reduce": 1.0, "all_gather": 0.5, "reduce_scatter": 0.5}


@dataclass(frozen=True)
class Timing:
    """One message, timed here or read from a log."""

    op: str
    dtype: str
    item_bytes: int
    bytes: int
    """The size of the whole buffer."""
    ranks: int
    nodes: int | None
    """The number of nodes that a group spans."""
    seconds: float
    """The median of the slowest rank's times, or the mean if it comes from a log."""
    wrong: int | None
    """The number of values that came out wrong, or None if they were not checked."""
    p95_seconds: float | None = None
    slowest_rank: int | None = None
    slowest_host: str | None = None
    group: str = ""
    carries: str = ""
    calls: int = 0
    overlapped: bool = False


def bus_factor(op: str, ranks: int) -> float:
    """Returns busbw over algbw, which is how much of the buffer passes over each rank's link."""
    if op == "all_reduce":
        return 2 * (ranks - 1) / ranks
    return (ranks - 1) / ranks if op in SHARDED else 1.0


def busbw_gb_s(op: str, ranks: int, size: int, seconds: float) -> float:
    return size / seconds / 1e9 * bus_factor(op, ranks)


def tensor_sizes(op: str, ranks: int, size: int, item_bytes: int) -> dict[str, Any]:
    """Returns the shapes and sizes of the flat tensors that one rank passes and receives."""
    sent, received = size // ranks if op == "all_gather" else size, size // ranks if op == "reduce_scatter" else size
    return {
        "input_shape": [sent // item_bytes],
        "input_bytes": sent,
        "output_shape": [received // item_bytes],
        "output_bytes": received,
    }


def reference_gb_s(hw: Hardware, op: str, ranks: int, nodes: int | None, size: int) -> float | None:
    """Returns the busbw that a healthy node reaches, or None where there is no reference.

    A part of a node has fewer links, and the network between nodes is each site's own, so neither has a reference.
    """
    points = sorted(hw.busbw_reference)
    # A gather or a scatter is one half of an all_reduce, so it moves as much as an all_reduce of half its size.
    mib = size * _SHARE_OF_ALL_REDUCE.get(op, 0) / MIB
    if not points or ranks != hw.gpus or nodes != 1 or mib < max(points[0][0], JUDGED_FROM_BYTES / MIB):
        return None
    for (smaller, low), (larger, high) in itertools.pairwise(points):
        if smaller <= mib < larger:
            return low + (high - low) * math.log(mib / smaller) / math.log(larger / smaller)
    return points[-1][1]


def assess(timings: Sequence[Timing], hw: Hardware | None, slow_share: float) -> dict[str, Any]:
    """Judges the timings, and returns the document that `collectives.json` holds."""
    rows = [_row(each, hw, slow_share) for each in timings]
    verdict, explanation = _verdict(rows, hw, slow_share)
    sent = [each for each in timings if each.calls]
    return {
        "task": "collectives",
        "verdict": verdict,
        "explanation": explanation,
        "peak_busbw_gb_s": max((row["busbw_gb_s"] for row in rows), default=None),
        "communication_seconds": sum(each.calls * each.seconds for each in sent) if sent else None,
        "blocking_seconds": sum(each.calls * each.seconds for each in sent if not each.overlapped) if sent else None,
        "slowest": _slowest(timings),
        "notes": [],
        "rows": rows,
    }


def _row(timing: Timing, hw: Hardware | None, slow_share: float) -> dict[str, Any]:
    op, ranks, size = timing.op, timing.ranks, timing.bytes
    busbw = busbw_gb_s(op, ranks, size, timing.seconds)
    reference = reference_gb_s(hw, op, ranks, timing.nodes, size) if hw else None
    speed = reference and ("slow" if busbw < slow_share * reference else "healthy")
    return {name: value for name, value in asdict(timing).items() if name != "item_bytes"} | {
        **tensor_sizes(op, ranks, size, timing.item_bytes),
        "algbw_gb_s": size / timing.seconds / 1e9,
        "busbw_gb_s": busbw,
        "correct": None if timing.wrong is None else not timing.wrong,
        "reference_gb_s": reference,
        "verdict": "wrong" if timing.wrong else speed,
    }


def _verdict(rows: Sequence[dict[str, Any]], hw: Hardware | None, slow_share: float) -> tuple[str | None, str]:
    def named(row: dict[str, Any]) -> str:
        return f"the {row['op']} of {readable_bytes(row['bytes'])}"

    if wrong := [row for row in rows if row["wrong"]]:
        return "wrong", (
            f"{len(wrong)} of {len(rows)} messages came out wrong, first {named(wrong[0])}. "
            "Do not train on these nodes; task=preflight looks for the one at fault."
        )
    if hw is None or not hw.busbw_reference:
        return None, f"hw={hw.name} has no hw.busbw_reference." if hw else "the GPU is unknown; name it with --hw."
    if not (judged := [row for row in rows if row["reference_gb_s"]]):
        return None, (
            f"the reference of hw={hw.name} is for large all_reduce, all_gather and reduce_scatter messages "
            f"over the {hw.gpus} GPUs of one node."
        )
    worst = min(judged, key=lambda row: row["busbw_gb_s"] / row["reference_gb_s"])
    figures = (
        f"{named(worst)} reached {worst['busbw_gb_s']:.4g} GB/s, "
        f"{worst['busbw_gb_s'] / worst['reference_gb_s']:.0%} of a healthy {hw.name} node's"
    )
    if slow := sum(row["verdict"] == "slow" for row in judged):
        return "slow", (
            f"{slow} of {len(judged)} judged messages are under {slow_share:.0%} of the reference; {figures}. "
            "task=preflight checks the node's settings and devices."
        )
    return "healthy", f"at worst, {figures}."


def _slowest(timings: Sequence[Timing]) -> dict[str, Any] | None:
    counts = Counter((each.slowest_rank, each.slowest_host) for each in timings if each.slowest_rank is not None)
    if not counts:
        return None
    (rank, host), messages = counts.most_common(1)[0]
    return {"rank": rank, "host": host, "messages": messages}
