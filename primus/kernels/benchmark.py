"""Times the implementations of one operation against each other, and rules out any that fail or compute wrongly."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from primus.kernels.catalog import LIBRARIES, is_installed
from primus.kernels.comparison import TOLERANCES, Compute, first_line, forward_and_backward, relative_error

_ROUNDS = 5


@dataclass(frozen=True)
class KernelTiming:
    """A kernel's time for a forward and a backward pass, or the reason that it cannot be used."""

    seconds: float | None = None
    problem: str | None = None


def time_kernels(
    names: Sequence[str], load: Callable[[str], Compute], reference: Compute, inputs: Sequence[Tensor]
) -> dict[str, KernelTiming]:
    """Compares each named implementation with `reference`, and times the ones that agree with it.

    `load` returns an implementation by name. Each is called with `inputs`, and differentiated with respect to them all.
    """
    expected = forward_and_backward(reference, inputs)
    return {name: _check_and_time(name, load, inputs, expected) for name in names}


def merge_ranks(by_rank: Sequence[Mapping[str, KernelTiming]]) -> dict[str, KernelTiming]:
    """Combines all ranks' timings. A problem on any rank rules a kernel out, and its time is the slowest rank's."""
    merged = {}
    for name in by_rank[0]:
        timings = [each[name] for each in by_rank]
        failed = [(rank, each.problem) for rank, each in enumerate(timings) if each.problem]
        if not failed:
            merged[name] = KernelTiming(max(each.seconds or 0 for each in timings))
        else:
            rank, problem = failed[0]
            merged[name] = KernelTiming(
                problem=problem if len(failed) == len(timings) else f"{problem}, on rank {rank}"
            )
    return merged


def fastest(timings: Mapping[str, KernelTiming]) -> str | None:
    """Returns the name of the fastest kernel, or None if each has a problem."""
    timed = {name: timing.seconds for name, timing in timings.items() if timing.seconds is not None}
    return min(timed, key=timed.__getitem__, default=None)


def _check_and_time(
    name: str, load: Callable[[str], Compute], inputs: Sequence[Tensor], expected: Sequence[Tensor]
) -> KernelTiming:
    if not is_installed(name):
        return KernelTiming(problem=f"{LIBRARIES[name]} is not installed")
    try:
        run = functools.partial(forward_and_backward, load(name), inputs)
        for place, (got, wanted) in enumerate(zip(run(), expected, strict=True)):
            error = relative_error(got, wanted)
            if not error <= TOLERANCES[wanted.dtype]:
                return KernelTiming(
                    problem=f"its {'gradient' if place else 'output'} is off by {error:.2g} of PyTorch's"
                )
        return KernelTiming(statistics.median(_seconds(run, inputs[0].device) for _ in range(_ROUNDS)))
    except Exception as error:
        return KernelTiming(problem=f"it raised {first_line(error)}")


def _seconds(run: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    started = time.perf_counter()
    run()
    synchronize()
    return time.perf_counter() - started
