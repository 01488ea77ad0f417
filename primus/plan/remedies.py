"""Finds the smallest changes that make room for a run that does not fit."""

import math
from collections.abc import Iterable, Iterator

from primus.config.convert import format_value, updated
from primus.config.schema import Config, Request, RunConfig
from primus.families import parameters
from primus.hardware.host import GIB
from primus.plan.auto import Changes, arrangements
from primus.plan.memory import ROOMY, capacity_gib, largest_batch, memory_of
from primus.plan.tunable import BATCH, CHECKPOINT, LIGHTER
from primus.plugins import backend_of

MAX_GPUS = 16384


def remedies(request: Request, config: RunConfig) -> list[str]:
    """Returns overrides that would leave room, as the user would type them.

    Each single change that is enough is listed. If none is enough on these nodes, several are combined. `request` still
    has its open degrees, which grow with the nodes, and `config` is what it resolved to.
    """
    if memory_of(config).within(ROOMY):
        return []
    leaner: Changes = {CHECKPOINT: "full", LIGHTER: 0, "train.loss": "fused"}
    leaner = {key: value for key, value in leaner.items() if getattr(config.train, key.split(".")[1]) != value}
    uniform = {LIGHTER: 0} if LIGHTER in leaner else {}
    modes = [{CHECKPOINT: mode, **uniform} for mode in ("selective", "full") if CHECKPOINT in leaner or uniform]
    found = [
        _smaller_batch(request, config, {}),
        _first_with_room(request, modes),
        _first_with_room(request, [{"train.loss": "fused"}]),
        _first_with_room(request, _more_nodes(config, {})),
    ]
    if not any(found[:3]) and leaner:
        found.append(_first_with_room(request, [leaner]) or _smaller_batch(request, config, leaner))
    if not any(found):
        smallest = backend_of(config).batch_unit(config)
        leaner |= {BATCH: smallest} if smallest < config.train.local_batch_size else {}
        found.append(_first_with_room(request, _more_nodes(config, leaner)))
    return [" ".join(f"{key}={format_value(value)}" for key, value in each.items()) for each in found if each]


def _first_with_room(request: Request, options: Iterable[Changes]) -> Changes | None:
    for changes in options:
        if not _could_hold_its_state(updated(request.config, changes)):
            continue
        if any(memory_of(config).within(ROOMY) for config in arrangements(request, changes)):
            return changes
    return None


def _could_hold_its_state(config: Config) -> bool:
    """Returns whether the weights and the optimizer's state could fit under any layout, which saves trying them all."""
    least_bytes = parameters(config.model) * (1 if config.lora.rank else 12) / config.world_size
    return least_bytes <= (capacity_gib(config) or math.inf) * GIB


def _smaller_batch(request: Request, config: RunConfig, others: Changes) -> Changes | None:
    largest = min(largest_batch(updated(config, others), ROOMY) or 0, config.train.local_batch_size - 1)
    return _first_with_room(request, (others | {BATCH: size} for size in range(largest, 0, -1)))


def _more_nodes(config: RunConfig, others: Changes) -> Iterator[Changes]:
    counts = sorted({*range(2, 33), *(base * 2**power for base in (2, 3) for power in range(14))})
    most = 1 if config.on_cpu and config.runs_here else MAX_GPUS // config.gpus_per_node
    return (others | {"nodes": nodes} for nodes in counts if config.nodes < nodes <= most)
