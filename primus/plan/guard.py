"""Refuses a run that clearly does not fit in memory, with the smallest changes that would."""

from collections.abc import Iterator
from typing import Any

from primus.config.compose import Request
from primus.config.convert import spell
from primus.config.schema import RunConfig
from primus.errors import Refusal
from primus.plan.arrange import arrange, changed
from primus.plan.memory import CLEARLY_OVER, ROOMY, Memory, largest_batch, memory_of

MAX_GPUS = 16384
_BATCH, _CHECKPOINT = "train.local_batch_size", "train.activation_checkpoint"

Changes = dict[str, Any]


def guard(config: RunConfig, memory: Memory, fixes: list[str]) -> list[str]:
    """Returns notes for what it lets through."""
    if memory.within(ROOMY):
        return []
    device = "for each rank, and this machine has" if config.on_cpu else f"for each GPU, and hw={config.hw.name} has"
    needs = f"about {memory.total_gib:,.1f} GiB {device} {memory.capacity_gib:,.1f}"
    advice = (
        f"It would fit with {'; or '.join(fixes)}." if fixes else "Try parallelism=auto, or a shorter train.seq_len."
    )
    if memory.within(CLEARLY_OVER):
        advice = advice.replace("It would fit", "It would have room")
        return [f"Memory is close: {config.model.name} needs {needs}. It may run out. {advice}"]
    problem = f"{config.model.name} does not fit: it needs {needs}. {advice}"
    if config.plan.enforce and not (config.dry_run or config.rehearse):
        raise Refusal(f"{problem} task=plan shows where the memory goes, and plan.enforce=false starts it anyway.")
    return [problem]


def remedies(request: Request, config: RunConfig) -> list[str]:
    """Overrides that would leave room: each single change that is enough, or else all of them together.

    `request` still has its open degrees, which grow with the nodes; `config` is what it settled to.
    """
    if memory_of(config).within(ROOMY):
        return []
    leaner: Changes = {_CHECKPOINT: "full", "train.loss": "fused"}
    leaner = {key: value for key, value in leaner.items() if getattr(config.train, key.split(".")[1]) != value}
    modes = [{_CHECKPOINT: mode} for mode in ("selective", "full")] if _CHECKPOINT in leaner else []
    found = [
        _smaller_batch(request, config, {}),
        _first_with_room(request, iter(modes)),
        _first_with_room(request, iter([{"train.loss": "fused"}])),
        _first_with_room(request, _more_nodes(config, {})),
    ]
    if not any(found[:3]) and leaner:
        found.append(_first_with_room(request, iter([leaner])) or _smaller_batch(request, config, leaner))
    if not any(found):
        found.append(_first_with_room(request, _more_nodes(config, leaner | {_BATCH: config.parallelism.pp})))
    return [" ".join(f"{key}={spell(value)}" for key, value in each.items()) for each in found if each]


def _first_with_room(request: Request, options: Iterator[Changes]) -> Changes | None:
    for changes in options:
        config = arrange(Request(request.config, request.given | changes.keys()), changes)
        if config and memory_of(config).within(ROOMY):
            return changes
    return None


def _smaller_batch(request: Request, config: RunConfig, others: Changes) -> Changes | None:
    largest = min(largest_batch(changed(config, others), ROOMY) or 0, config.train.local_batch_size - 1)
    return _first_with_room(request, (others | {_BATCH: size} for size in range(largest, 0, -1)))


def _more_nodes(config: RunConfig, others: Changes) -> Iterator[Changes]:
    counts = sorted({*range(2, 33), *(base * 2**power for base in (2, 3) for power in range(14))})
    most = MAX_GPUS // (config.gpus_per_node or 1)
    return (others | {"nodes": nodes} for nodes in counts if config.nodes < nodes <= most)
