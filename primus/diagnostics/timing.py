"""Sends one message again and again, with the calls that training uses, and times and checks it."""

import datetime
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from primus.diagnostics.buffers import Buffers
from primus.plan.messages import Message


@dataclass(frozen=True)
class Sample:
    """What one rank saw."""

    seconds: list[float]
    wrong: int


class Timer:
    """Every rank makes each call."""

    def __init__(self, device: torch.device, barrier: Callable[[], None], timeout: datetime.timedelta) -> None:
        self.device, self._barrier, self._timeout = device, barrier, timeout
        self._groups: dict[tuple[int, ...], Any] = {}

    def measure(self, message: Message, groups: Sequence[Sequence[int]], warmup: int, iterations: int) -> Sample | None:
        """All the groups send at once. None for a rank that is in none of them."""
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
        """Each holds buffers on the GPU, which would add up over many pairs of nodes."""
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
        """Back to back, as rccl-tests do: ranks leave a barrier further apart than a small message takes."""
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
