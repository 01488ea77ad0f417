"""Refuses a collectives benchmark or a preflight check that cannot work."""

from primus.config.schema import RunConfig
from primus.errors import Refusal, one_of
from primus.hardware.host import GIB
from primus.plan.memory import CPU_RUNTIME_GIB, GPU_RUNTIME_GIB, ROOMY, capacity_gib
from primus.tasks.collectives.messages import messages_of, too_large


def resolve_diagnostic(config: RunConfig) -> tuple[RunConfig, list[str]]:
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
