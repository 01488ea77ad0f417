"""Times collectives and checks their values, as each rank runs them."""

import datetime
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from primus.config.schema import RunConfig
from primus.costs.terms import ITEM_BYTES
from primus.data.rank_group import RankGroup
from primus.errors import RunFailure
from primus.hardware import host
from primus.plan.memory import ROOMY
from primus.tasks.collectives.bandwidth import Timing, assess
from primus.tasks.collectives.messages import Message, messages_of, planned_messages, too_large

_PERIOD = 1021
"""The length of the test pattern. It is prime, so that a shard that lands in another's place looks wrong there."""
_ADDENDS, _LARGEST_ADDEND = 32, 7
"""Their product is under 256, so a sum is exact in bfloat16 and uint8, in whatever order it is taken."""
_CHUNK_PERIODS = 2**14
_OF_THE_MESSAGE = ("op", "dtype", "bytes", "ranks", "group", "carries", "calls", "overlapped")
_DOING = "timing collectives"


@dataclass(frozen=True)
class Sample:
    """The times that one rank measured, and the number of wrong values that it received."""

    seconds: list[float]
    wrong: int


class Buffers:
    """One rank's tensors for a message, filled with a pattern whose right result is known."""

    def __init__(self, message: Message, members: Sequence[int], rank: int, device: torch.device) -> None:
        self._message, self._members, self._place = message, members, members.index(rank)
        dtype = getattr(torch, message.dtype)
        self.input = torch.empty(message.input_elements, dtype=dtype, device=device)
        self.output = self.input if message.in_place else self.input.new_empty(message.output_elements)

    def reset(self) -> None:
        """Fills the input and zeroes the output.

        No right value is 0, so what a call leaves unwritten counts as wrong.
        """
        self.output.zero_()
        whole, rest = _by_period(self.input)
        pattern = self._pattern(self._place).to(self.input)
        whole.copy_(pattern)
        rest.copy_(pattern[: len(rest)])

    def count_wrong(self) -> int:
        """Counts the output's wrong values, after `reset` and one call."""
        place, ranks = self._place, len(self._members)
        shard = self._message.elements // ranks
        match self._message.op:
            case "all_reduce":
                expected = [self._sum()]
            case "reduce_scatter":
                expected = [self._sum().roll(-place * shard)]
            case "all_gather":
                expected = [self._pattern(source) for source in range(ranks)]
            case "all_to_all":
                expected = [self._pattern(source).roll(-place * shard) for source in range(ranks)]
            case "broadcast":
                expected = [self._pattern(0)]
            case _:
                expected = [self._pattern((place - 1) % ranks)]
        parts = zip(self.output.view(len(expected), -1), expected, strict=True)
        return int(sum(_mismatches(part, pattern.to(part)) for part, pattern in parts))

    def _pattern(self, place: int) -> torch.Tensor:
        """Returns one period of what the rank at this place in the group sends."""
        generator = torch.Generator().manual_seed(self._members[place])
        if "reduce" not in self._message.op:
            return torch.randint(1, 256, (_PERIOD,), generator=generator)
        # In a large group the ranks take turns, so that each position has only a few addends.
        turns = -(-len(self._members) // _ADDENDS)
        has_turn = torch.arange(_PERIOD) % turns == place % turns
        return torch.randint(1, _LARGEST_ADDEND + 1, (_PERIOD,), generator=generator) * has_turn

    def _sum(self) -> torch.Tensor:
        return sum(map(self._pattern, range(1, len(self._members))), self._pattern(0))


class Timer:
    """Times messages over groups of ranks. All ranks call each method together."""

    def __init__(self, device: torch.device, barrier: Callable[[], None], timeout: datetime.timedelta) -> None:
        self.device, self._barrier, self._timeout = device, barrier, timeout
        self._groups: dict[tuple[int, ...], Any] = {}

    def measure(self, message: Message, groups: Sequence[Sequence[int]], warmup: int, iterations: int) -> Sample | None:
        """Times the message in all the groups at once. Returns None on a rank that is in none of them."""
        for members in groups:
            if tuple(members) not in self._groups:
                backend = "nccl" if self.device.type == "cuda" else "gloo"
                self._groups[tuple(members)] = dist.new_group(list(members), self._timeout, backend)
        mine = next((members for members in groups if dist.get_rank() in members), None)
        if mine is None:
            self._time(lambda: None, iterations)  # to meet the others at their barriers
            return None

        buffers = Buffers(message, mine, dist.get_rank(), self.device)
        call = _call(message.op, buffers, mine, self._groups[tuple(mine)])

        def checked_call() -> int:
            buffers.reset()
            call()
            return buffers.count_wrong()

        wrong = checked_call()
        for _ in range(warmup - 1):
            call()
        seconds = self._time(call, iterations)
        return Sample(seconds, max(wrong, checked_call()))

    def close_groups(self) -> None:
        """Destroys the process groups, whose buffers on the GPU would add up over many pairs of nodes."""
        while self._groups:
            dist.destroy_process_group(self._groups.popitem()[1])

    def _time(self, call: Callable[[], object], iterations: int) -> list[float]:
        if self.device.type == "cuda":
            return self._time_on_gpu(call, iterations)
        seconds = []
        for _ in range(iterations):
            self._barrier()
            started = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - started)
        return seconds

    def _time_on_gpu(self, call: Callable[[], object], iterations: int) -> list[float]:
        """Times the calls back to back, as rccl-tests does.

        Ranks leave a barrier further apart than a small message takes, so there is none between the calls.
        """
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(iterations + 1)]
        torch.cuda.synchronize(self.device)
        self._barrier()
        for mark in marks:  # the call before the first mark brings the ranks into step
            call()
            mark.record()
        torch.cuda.synchronize(self.device)
        return [before.elapsed_time(after) / 1e3 for before, after in itertools.pairwise(marks)]


def slowest_of_each_iteration(samples: Sequence[Sample]) -> list[float]:
    return [max(seconds) for seconds in zip(*(sample.seconds for sample in samples), strict=True)]


def _call(op: str, buffers: Buffers, members: Sequence[int], group: dist.ProcessGroup) -> Callable[[], object]:
    sent, received = buffers.input, buffers.output
    # FSDP's flat-tensor calls, which torch 2.13 renamed.
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
    place = members.index(dist.get_rank())

    def pass_round_the_ring() -> None:
        send = dist.P2POp(dist.isend, sent, members[(place + 1) % len(members)], group)
        receive = dist.P2POp(dist.irecv, received, members[place - 1], group)
        for request in dist.batch_isend_irecv([send, receive]):
            request.wait()

    calls: dict[str, Callable[[], object]] = {
        "all_reduce": lambda: dist.all_reduce(sent, group=group),
        "all_gather": lambda: gather(received, sent, group=group),
        "reduce_scatter": lambda: scatter(received, sent, group=group),
        "all_to_all": lambda: dist.all_to_all_single(received, sent, group=group),
        "broadcast": lambda: dist.broadcast(sent, members[0], group=group),
        "send_recv": pass_round_the_ring,
    }
    return calls[op]


def _by_period(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    whole = len(tensor) // _PERIOD
    return tensor[: whole * _PERIOD].view(whole, _PERIOD), tensor[whole * _PERIOD :]


def _mismatches(tensor: torch.Tensor, pattern: torch.Tensor) -> torch.Tensor:
    """Counts the values that differ from the repeated pattern, in chunks, so that it needs no second buffer."""
    whole, rest = _by_period(tensor)
    counts = ((chunk != pattern).count_nonzero() for chunk in whole.split(_CHUNK_PERIODS))
    return sum(counts, (rest != pattern[: len(rest)]).count_nonzero())


def benchmark(config: RunConfig, job: RankGroup, timer: Timer) -> Iterator[dict[str, Any]]:
    """Times the messages, and yields the results so far after each one."""
    settings, messages = config.collectives, messages_of(config)
    hosts = job.gather(host.node_name())
    _check_room(config, messages, hosts, job.gather(_free_bytes(config, timer.device)))
    in_a_step = len(planned_messages(config)) if settings.sizes is None else 0
    timings: list[Timing] = []
    for message in messages:
        job.progress(_DOING, len(timings), len(messages))
        groups = message.groups(job.size)
        sample = timer.measure(message, groups, settings.warmup, settings.iterations)
        assert sample
        if timer.device.type == "cuda":
            torch.cuda.empty_cache()  # RCCL allocates outside torch's cache
        nodes = max(len({hosts[rank] for rank in members}) for members in groups)
        timings.append(timing_of(message, job.gather(sample), hosts, nodes))

        document = assess(timings, config.hw, settings.slow_share)
        if 0 < (timed := sum(bool(each.calls) for each in timings)) < in_a_step:
            document["notes"].append(f"The step's time counts only {timed} of its {in_a_step} kinds of message.")
        if config.on_cpu:
            document["notes"].append("These are gloo's times on a CPU, and say nothing about a GPU.")
        yield document
    job.progress(_DOING, len(messages), len(messages))


def timing_of(message: Message, samples: Sequence[Sample], hosts: Sequence[str], nodes: int) -> Timing:
    """Combines the ranks' samples into one timing. `samples` and `hosts` are indexed by rank."""
    seconds = slowest_of_each_iteration(samples)
    slowest = max(range(len(samples)), key=lambda rank: statistics.median(samples[rank].seconds))
    return Timing(
        **{name: getattr(message, name) for name in _OF_THE_MESSAGE},
        item_bytes=ITEM_BYTES[message.dtype],
        nodes=nodes,
        seconds=statistics.median(seconds),
        wrong=sum(sample.wrong for sample in samples),
        p95_seconds=float(np.percentile(seconds, 95)),
        slowest_rank=slowest,
        slowest_host=hosts[slowest],
    )


def _free_bytes(config: RunConfig, device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return host.free_memory_bytes() / (config.gpus_per_node)


def _check_room(config: RunConfig, messages: Sequence[Message], hosts: Sequence[str], free: Sequence[float]) -> None:
    """Fails the run if a rank lacks free memory for the buffers. The launcher knew only the machine's total."""
    if problem := too_large(config, messages, min(free) * ROOMY):
        raise RunFailure(f"{hosts[free.index(min(free))]} has too little free memory. {problem}")
