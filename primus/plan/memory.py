"""Estimates a rank's memory, from the backend's tensors and the overheads, and compares it with the device's."""

import math
from dataclasses import dataclass, replace

from primus.config.convert import updated
from primus.config.schema import Config, RunConfig
from primus.hardware.host import GIB, host_memory_gib
from primus.plan.measurements import basis_of
from primus.plugins import backend_of

FRAGMENTATION = 0.03
"""What an allocator loses to rounding and split blocks, as a fraction of the tensors."""
GPU_RUNTIME_GIB = 1.5
"""The driver's context and the communicators' buffers, which the allocator does not count."""
CPU_RUNTIME_GIB = 0.5
"""The memory of a Python process with torch and an engine loaded."""
ROOMY, CLEARLY_OVER = 0.95, 1.10
"""Between these fractions of the capacity, the estimate's error could decide whether a run fits."""
_MAX_BATCH, _GUESSES = 2**23, 6


@dataclass(frozen=True)
class Memory:
    """The memory of the rank with the highest peak, in GiB."""

    parts: dict[str, float]
    runtime_gib: float
    """The part of `overhead` that does not depend on the tensors."""
    capacity_gib: float | None
    is_measured: bool = False
    """Whether a measurement has corrected the parts."""

    @property
    def total_gib(self) -> float:
        return sum(self.parts.values())

    @property
    def fits(self) -> bool | None:
        return None if self.capacity_gib is None else self.within(1.0)

    def within(self, fraction: float) -> bool:
        """Returns whether the total is within that fraction of the capacity. Any total is within an unknown
        capacity."""
        return self.capacity_gib is None or self.total_gib <= fraction * self.capacity_gib


def memory_of(config: RunConfig) -> Memory:
    """Returns the estimate, corrected by a measurement if there is one."""
    memory = estimated_memory(config)
    if not (factor := _measured_factor(config, memory)):
        return memory
    runtime = memory.total_gib - measurable_gib(config, memory)
    parts = {name: gib * factor for name, gib in memory.parts.items()}
    parts["overhead"] -= runtime * (factor - 1)  # the allocator does not see it, so it was not measured
    return replace(memory, parts=parts, is_measured=True)


def _measured_factor(config: RunConfig, estimate: Memory) -> float | None:
    """Returns the factor by which a measurement corrects the estimate, or None.

    A measurement lowers only the estimate of the job that was measured. It never lowers a pipeline's, whose later
    stages may need more.
    """
    if not (basis := basis_of(config)):
        return None
    peak, planned_then = basis.measurement.peak_memory_gib, basis.measurement.planned_memory_gib
    planned = measurable_gib(config, estimate)
    if not basis.differs_in and (config.parallelism.pp == 1 or peak > planned):
        return peak / planned
    # What the planner missed may be a fixed workspace, so a larger job gets no more of it than was seen.
    return 1 + (peak - planned_then) / max(planned, planned_then) if peak > planned_then else None


def estimated_memory(config: RunConfig) -> Memory:
    tensors = backend_of(config).tensors(config)
    parts = {name: size / GIB for name, size in vars(tensors).items() if name not in ("slack", "pooled")}
    runtime = CPU_RUNTIME_GIB if config.on_cpu else GPU_RUNTIME_GIB
    allocator = (tensors.slack + tensors.pooled + FRAGMENTATION * (tensors.alive + tensors.pooled)) / GIB
    return Memory(parts | {"overhead": allocator + runtime}, runtime, capacity_gib(config))


def measurable_gib(config: RunConfig, memory: Memory) -> float:
    """Returns what a run would report as its peak: reserved memory on a GPU, and resident memory on a CPU."""
    return memory.total_gib - (0 if config.on_cpu else memory.runtime_gib)


def capacity_gib(config: Config) -> float | None:
    """Returns the memory that each rank has, or None if that is unknown.

    On a CPU the ranks share their host's memory, which is known only if the host is this machine.
    """
    if config.hw.memory_gib or not config.on_cpu or not config.runs_here:
        return config.hw.memory_gib
    return host_memory_gib() / (config.world_size // config.nodes)


def largest_batch(config: RunConfig, fraction: float = 1.0) -> int | None:
    """Returns the largest local batch within that fraction of the capacity, or 0 if there is none.

    It returns None if the capacity is unknown, or if memory does not grow with the batch, as in Megatron's pipeline.
    """
    if (capacity := capacity_gib(config)) is None:
        return None
    unit = backend_of(config).batch_unit(config)

    def gib(units: int) -> float:
        return memory_of(updated(config, {"train.local_batch_size": units * unit})).total_gib

    # Memory grows nearly in a line, so the line through the last two sizes mostly names the answer.
    room, most = fraction * capacity, _MAX_BATCH // unit + 1
    fitting, too_many, tried = 0, math.inf, list[tuple[int, float]]()
    while too_many - fitting > 1:
        if fitting >= most:
            return None
        guess = 2 * fitting if too_many == math.inf else (fitting + too_many) // 2
        if 2 <= len(tried) <= _GUESSES and (slope := (tried[-1][1] - tried[-2][1]) / (tried[-1][0] - tried[-2][0])) > 0:
            guess = tried[-1][0] + (room - tried[-1][1]) // slope
        units = int(min(max(guess, fitting + 1), too_many - 1, most))
        tried.append((units, gib(units)))
        fitting, too_many = (units, too_many) if tried[-1][1] <= room else (fitting, units)
    return fitting * unit
