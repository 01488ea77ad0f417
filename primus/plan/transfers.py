"""What a step's collectives cost with the kernels that the run is expected to use: time on the links, and copies."""

from collections.abc import Iterable
from typing import NamedTuple

from primus.config.schema import RunConfig
from primus.costs.terms import ITEM_BYTES, Collective, item_bytes
from primus.kernels.catalog import chosen_kernel

LINK_SHARE = 0.7
"""The fraction of a link's peak that a collective reaches. rccl-tests levels off at 319 of 448 GB/s on eight MI300X."""
HOP_SECONDS = 3e-6
"""The latency for each rank that a message passes through, however small the message is."""


class Transfers(NamedTuple):
    """The seconds that a step's collectives take on the links, and the bytes of the copies around them."""

    blocking: float
    overlapped: float
    """The seconds of collectives that run beside the computation, and share the compute units with it."""
    offloaded: float
    """The seconds of all-gathers on the copy engines, which take nothing from the computation."""
    copied_bytes: float


def transfers_of(config: RunConfig, collectives: Iterable[Collective]) -> Transfers:
    gather, reduction = chosen_kernel(config, "all_gather"), chosen_kernel(config, "reduce_scatter")
    blocking = overlapped = offloaded = copied = 0.0
    for each in collectives:
        seconds, kind = each.calls * call_seconds(config, each), (each.group, each.op)
        if kind == ("dp_shard", "all_gather"):
            copied += each.calls * _around_gather(config, each, gather)
        elif each.group == "dp_shard" and each.op != "all_reduce" and each.carries.endswith("gradients"):
            copied += each.calls * each.elements * _around_reduction(config, each, reduction)
        elif each.group == "tp":  # a copy joins or splits the ranks' parts of the sequence
            copied += each.calls * each.bytes * 2
        elif each.group == "ep" and config.kernels.dispatch == "deepep":
            # DeepEP sends a token only once to each rank that has any of its experts.
            top_k = config.model.moe.top_k
            seconds *= each.ranks * (1 - (1 - 1 / each.ranks) ** top_k) / top_k

        if not each.overlapped:
            blocking += seconds
        elif kind == ("dp_shard", "all_gather") and gather == "copy_engines":
            offloaded += seconds
        else:
            overlapped += seconds
    return Transfers(blocking, overlapped, offloaded, copied)


def _around_gather(config: RunConfig, message: Collective, kernel: str) -> float:
    """Returns the bytes that one all-gather of weights copies. FSDP's own copies every weight out of its buffer."""
    of_shard = 3 * message.bytes / message.ranks
    if kernel == "direct":  # a shard in FP8 is cast once a step, and a frozen one never
        return 0 if message.dtype == "uint8" or config.lora.rank else of_shard
    return of_shard + 2 * message.bytes


def _around_reduction(config: RunConfig, message: Collective, kernel: str) -> float:
    """Returns the bytes that one reduction copies for each element of the gradients."""
    item, summed = item_bytes(config), ITEM_BYTES[message.dtype]
    if config.train.defer_reduction == "all" and config.train.grad_accum > 1 and config.parallelism.pp == 1:
        return config.train.grad_accum * (item + 2 * summed)  # each microbatch is added to the whole sum
    if message.op == "all_to_all":  # each rank adds up the parts that arrive
        return item + 8 / message.ranks
    into_a_buffer = 0 if kernel == "direct" and summed == item else item + summed
    return into_a_buffer + (summed + 8) / message.ranks


def call_seconds(config: RunConfig, message: Collective) -> float:
    """Returns the time of one call of a collective."""
    hw, ranks, per_node = config.hw, message.ranks, config.gpus_per_node
    assert hw.link_gb_s
    here = min(ranks, max(1, per_node // message.stride))
    link = hw.link_gb_s * (min(1, (here - 1) / max(1, hw.gpus - 1)) if hw.link_mesh and here > 1 else 1)
    if here == ranks:
        gb_s = link
    elif message.op == "all_to_all":  # what is meant for other nodes leaves by the rank's own adapter
        gb_s = min(link, hw.network_gb_s * (ranks - 1) / (ranks - here))
    else:  # rings divide what leaves a node over the adapters of its ranks
        gb_s = min(link, hw.network_gb_s * (1 if message.op == "send_recv" else here))
    if message.op == "send_recv":
        return HOP_SECONDS + message.bytes / (gb_s * 1e9 * LINK_SHARE)
    rounds = 2 if message.op == "all_reduce" else 1
    return rounds * (ranks - 1) * (HOP_SECONDS + message.bytes / ranks / (gb_s * 1e9 * LINK_SHARE))
