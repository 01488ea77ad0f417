"""Refuses a collectives benchmark or a preflight check that cannot work."""

from collections.abc import Sequence

from primus.config.schema import RunConfig
from primus.errors import Refusal, one_of
from primus.plan.memory import CPU_RUNTIME_GIB, GIB, GPU_RUNTIME_GIB, ROOMY, capacity_gib
from primus.plan.messages import Message, messages_of
from primus.plan.sizes import readable_bytes


def settle_diagnostic(config: RunConfig) -> tuple[RunConfig, list[str]]:
    """Takes a config whose layout is settled. Returns it with notes."""
    if config.task == "collectives":
        return config, _check_collectives(config)
    shares = config.preflight
    if shares.fail_share > shares.slow_share:
        raise Refusal(
            f"preflight.fail_share={shares.fail_share:g} is above preflight.slow_share={shares.slow_share:g}, "
            "so a device would fail before it was called slow. Lower the first, or raise the second."
        )
    return config, []


def too_large(config: RunConfig, messages: Sequence[Message], room: float) -> str | None:
    """Why the messages cannot be timed by a rank that has `room` bytes for buffers, if they cannot."""
    largest = max(messages, key=lambda each: each.buffer_bytes(on_cpu=config.on_cpu))
    needed = largest.buffer_bytes(on_cpu=config.on_cpu)
    if needed <= room:
        return None
    fitting = int(room * largest.bytes / needed).bit_length() - 1
    sizes = f"1K..{readable_bytes(2**fitting).replace(' ', '').removesuffix('iB')}"
    fix = f"Use collectives.sizes={sizes}" if room > 2**20 else "Free some memory, or use fewer ranks"
    return (
        f"The {largest.op} of {readable_bytes(largest.bytes)}{f' ({largest.carries})' * bool(largest.carries)} needs "
        f"{readable_bytes(needed)} on each rank, and there is room for {readable_bytes(max(room, 0))}. {fix}."
    )


def _check_collectives(config: RunConfig) -> list[str]:
    if config.world_size < 2:
        raise Refusal(
            "task=collectives times messages between ranks, and this job has only one. "
            "Use gpus_per_node=2 or more, or launcher=slurm nodes=2."
        )
    settings, messages, notes = config.collectives, messages_of(config), []
    if settings.sizes is None and settings.dtype:
        raise Refusal("collectives.dtype goes with collectives.sizes: the run's messages have their own. Add it.")
    if settings.sizes is None and (unsent := [each for each in messages if not each.calls]):
        notes.append(
            f"This run sends no {one_of(each.op for each in unsent)}, so the size of its busiest message is used."
        )
    if capacity := capacity_gib(config):
        runtime = CPU_RUNTIME_GIB if config.on_cpu else GPU_RUNTIME_GIB
        problem = too_large(config, messages, (capacity * ROOMY - runtime) * GIB)
        if problem and not config.dry_run:
            raise Refusal(problem)
        notes += [problem] if problem else []
    return notes
