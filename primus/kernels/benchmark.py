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
    """A kernel's time for a forward and a backward pass, or the reason that it cannot be used.

    A kernel that had no rival left may have neither.
    """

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
            seconds = [each.seconds for each in timings if each.seconds is not None]
            merged[name] = KernelTiming(max(seconds, default=None))
        else:
            rank, problem = failed[0]
            merged[name] = KernelTiming(
                problem=problem if len(failed) == len(timings) else f"{problem}, on rank {rank}"
            )
    return merged


def fastest(timings: Mapping[str, KernelTiming]) -> str | None:
    """Returns the name of the fastest kernel, or None if each has a problem."""
    usable = {name: timing.seconds or 0 for name, timing in timings.items() if timing.problem is None}
    return min(usable, key=usable.__getitem__, default=None)


def missing_library(name: str) -> str | None:
    """Returns the problem of a kernel whose library is not installed, or None if it is."""
    return None if is_installed(name) else f"{LIBRARIES[name]} is not installed"


def median_seconds(run: Callable[[], object], device: torch.device) -> float:
    """Times a function that has run once already, and so has nothing left to compile."""
    return statistics.median(_seconds(run, device) for _ in range(_ROUNDS))


def _check_and_time(
    name: str, load: Callable[[str], Compute], inputs: Sequence[Tensor], expected: Sequence[Tensor]
) -> KernelTiming:
    if problem := missing_library(name):
        return KernelTiming(problem=problem)
    try:
        run = functools.partial(forward_and_backward, load(name), inputs)
        for place, (got, wanted) in enumerate(zip(run(), expected, strict=True)):
            error = relative_error(got, wanted)
            if not error <= TOLERANCES[wanted.dtype]:
                return KernelTiming(
                    problem=f"its {'gradient' if place else 'output'} is off by {error:.2g} of PyTorch's"
                )
        return KernelTiming(median_seconds(run, inputs[0].device))
    except Exception as error:
        return KernelTiming(problem=f"it raised {first_line(error)}")


def _seconds(run: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    started = time.perf_counter()
    run()
    synchronize()
    return time.perf_counter() - started
