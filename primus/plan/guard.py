"""Refuses a run that clearly does not fit in memory, with the smallest changes that would."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from primus.backends import describe_backend
from primus.config.convert import spell, updated
from primus.config.schema import Config, Request, RunConfig
from primus.errors import Refusal
from primus.families import parameters
from primus.hardware.host import GIB
from primus.plan.auto import arrangements
from primus.plan.estimate import Plan
from primus.plan.memory import CLEARLY_OVER, ROOMY, capacity_gib, largest_batch, memory_of

MAX_GPUS = 16384
_BATCH, _CHECKPOINT = "train.local_batch_size", "train.activation_checkpoint"
_LAST_RESORT = "Try parallelism=auto on more GPUs, shorter samples, or a smaller model."

Changes = dict[str, Any]


def guard(plan: Plan) -> list[str]:
    """Returns notes for what it lets through."""
    config, memory, fixes = plan.config, plan.memory, plan.remedies
    if memory.within(ROOMY):
        return []
    device = "rank, whose share of the host's memory is" if config.on_cpu else f"GPU, and hw={config.hw.name} has"
    needs = f"about {memory.total_gib:,.1f} GiB for each {device} {memory.capacity_gib:,.1f}"
    advice = f"It would have room with {'; or '.join(fixes)}." if fixes else _LAST_RESORT
    if memory.within(CLEARLY_OVER):
        return [f"{config.model.name} may run out of memory: it needs {needs}. {advice}"]
    problem = f"{config.model.name} does not fit: it needs {needs}. {advice}"
    if config.plan.enforce and not (config.dry_run or config.rehearse or unplanned_notes(config)):
        raise Refusal(f"{problem} task=plan shows where the memory goes, and plan.enforce=false starts it anyway.")
    return [problem]


def unplanned_notes(config: RunConfig) -> list[str]:
    unplanned = describe_backend(config).UNPLANNED_OPTIONS
    return [
        f"The planner's estimates leave out backend.overrides.{name}, so the run is not refused for its memory."
        for name in config.backend.overrides
        if name.startswith(unplanned)
    ]


def remedies(request: Request, config: RunConfig) -> list[str]:
    """Overrides that would leave room: each single change that is enough, and where none on these nodes is, several.

    `request` still has its open degrees, which grow with the nodes; `config` is what it resolved to.
    """
    if memory_of(config).within(ROOMY):
        return []
    leaner: Changes = {_CHECKPOINT: "full", "train.loss": "fused"}
    leaner = {key: value for key, value in leaner.items() if getattr(config.train, key.split(".")[1]) != value}
    modes = [{_CHECKPOINT: mode} for mode in ("selective", "full")] if _CHECKPOINT in leaner else []
    found = [
        _smaller_batch(request, config, {}),
        _first_with_room(request, modes),
        _first_with_room(request, [{"train.loss": "fused"}]),
        _first_with_room(request, _more_nodes(config, {})),
    ]
    if not any(found[:3]) and leaner:
        found.append(_first_with_room(request, [leaner]) or _smaller_batch(request, config, leaner))
    if not any(found):
        smallest = describe_backend(config).batch_unit(config)
        leaner |= {_BATCH: smallest} if smallest < config.train.local_batch_size else {}
        found.append(_first_with_room(request, _more_nodes(config, leaner)))
    return [" ".join(f"{key}={spell(value)}" for key, value in each.items()) for each in found if each]


def _first_with_room(request: Request, options: Iterable[Changes]) -> Changes | None:
    for changes in options:
        if not _could_hold_its_state(updated(request.config, changes)):
            continue
        if any(memory_of(config).within(ROOMY) for config in arrangements(request, changes)):
            return changes
    return None


def _could_hold_its_state(config: Config) -> bool:
    """Whatever the layout. It saves trying them all."""
    least_bytes = parameters(config.model) * (4 if config.lora.rank else 12) / config.world_size
    return least_bytes <= (capacity_gib(config) or math.inf) * GIB


def _smaller_batch(request: Request, config: RunConfig, others: Changes) -> Changes | None:
    largest = min(largest_batch(updated(config, others), ROOMY) or 0, config.train.local_batch_size - 1)
    return _first_with_room(request, (others | {_BATCH: size} for size in range(largest, 0, -1)))


def _more_nodes(config: RunConfig, others: Changes) -> Iterator[Changes]:
    counts = sorted({*range(2, 33), *(base * 2**power for base in (2, 3) for power in range(14))})
    most = 1 if config.on_cpu and config.runs_here else MAX_GPUS // config.gpus_per_node
    return (others | {"nodes": nodes} for nodes in counts if config.nodes < nodes <= most)
