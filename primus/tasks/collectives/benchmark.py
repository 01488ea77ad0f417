"""The collectives benchmark, as each rank runs it."""

import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from primus.backends.costs import ITEM_BYTES
from primus.config.schema import RunConfig
from primus.data import Share
from primus.errors import RunFailure
from primus.hardware import host
from primus.plan.memory import ROOMY
from primus.tasks.collectives.bandwidth import Timing, assess
from primus.tasks.collectives.messages import Message, messages_of, planned_messages, too_large
from primus.tasks.collectives.timing import Sample, Timer, slowest_of_each_iteration

_DOING = "timing collectives"


def benchmark(config: RunConfig, share: Share, timer: Timer) -> Iterator[dict[str, Any]]:
    """The results so far, after each message."""
    settings, messages = config.collectives, messages_of(config)
    hosts = share.gather(host.node_name())
    _check_room(config, messages, hosts, share.gather(_free_bytes(config, timer.device)))
    in_a_step = len(planned_messages(config)) if settings.sizes is None else 0
    timings: list[Timing] = []
    for message in messages:
        share.progress(_DOING, len(timings), len(messages))
        groups = message.groups(share.size)
        sample = timer.measure(message, groups, settings.warmup, settings.iterations)
        assert sample
        if timer.device.type == "cuda":
            torch.cuda.empty_cache()  # RCCL allocates outside torch's cache
        nodes = max(len({hosts[rank] for rank in members}) for members in groups)
        timings.append(timing_of(message, share.gather(sample), hosts, nodes))

        document = assess(timings, config.hw, settings.slow_share)
        if 0 < (timed := sum(bool(each.calls) for each in timings)) < in_a_step:
            document["notes"].append(f"The step's time counts only {timed} of its {in_a_step} kinds of message.")
        if config.on_cpu:
            document["notes"].append("These are gloo's times on a CPU, and say nothing about a GPU.")
        yield document
    share.progress(_DOING, len(messages), len(messages))


def timing_of(message: Message, samples: Sequence[Sample], hosts: Sequence[str], nodes: int) -> Timing:
    """`samples` and `hosts` are by rank."""
    seconds = slowest_of_each_iteration(samples)
    slowest = max(range(len(samples)), key=lambda rank: statistics.median(samples[rank].seconds))
    return Timing(
        op=message.op,
        dtype=message.dtype,
        item_bytes=ITEM_BYTES[message.dtype],
        bytes=message.bytes,
        ranks=message.ranks,
        nodes=nodes,
        seconds=statistics.median(seconds),
        wrong=sum(sample.wrong for sample in samples),
        p95_seconds=float(np.percentile(seconds, 95)),
        slowest_rank=slowest,
        slowest_host=hosts[slowest],
        group=message.group,
        carries=message.carries,
        calls=message.calls,
        overlapped=message.overlapped,
    )


def _free_bytes(config: RunConfig, device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return host.free_memory_bytes() / (config.gpus_per_node)


def _check_room(config: RunConfig, messages: Sequence[Message], hosts: Sequence[str], free: Sequence[float]) -> None:
    """The launcher knew at best what the machine has, and not what is free."""
    if problem := too_large(config, messages, min(free) * ROOMY):
        raise RunFailure(f"{hosts[free.index(min(free))]} has too little free memory. {problem}")
